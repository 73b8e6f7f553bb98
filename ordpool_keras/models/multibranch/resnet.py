"""M1: branches from several instances of one network."""

import keras
from keras import KerasTensor

from ordpool_keras.models.guidebp import GuideBPModel
from ordpool_keras.models.multibranch.blocks import Blocks, create_image_input


def resnet_ensemble(
    input_shape: tuple[int, ...] = (32, 32, 3),
    num_classes: int = 10,
    width: float = 1.0,
    pooling: str = "standard",
) -> GuideBPModel:
    """Three ResNet-18s that share only their input: the GuideBP paper's M1.

    Each has the usual stem for 32×32 images, one 3×3 convolution, and so pools only at its end.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: The number of classes.
        width: Multiplies every channel count; 1.0 is full size.
        pooling: `"standard"` for global average pooling, or `"ordinal"`, `"max"`, `"average"`
            or `"location"` over the whole last feature map.

    Example:
        ```python
        model = opk.models.resnet_ensemble((32, 32, 3), 10, width=0.25)
        model.compile(opk.optimizers.AdaBound(), metrics=["accuracy"])
        ```
    """
    blocks, images = Blocks(width, pooling), create_image_input(input_shape, num_classes)
    branches = [keras.layers.Dense(num_classes)(_apply_resnet18(blocks, images)) for _ in range(3)]
    return GuideBPModel(images, branches, name="resnet_ensemble")


def _apply_resnet18(blocks: Blocks, images: KerasTensor) -> KerasTensor:
    x = blocks.apply_conv(images, 64, 3)
    for filters, strides in ((64, 1), (128, 2), (256, 2), (512, 2)):
        x = _apply_residual_block(blocks, x, filters, strides)
        x = _apply_residual_block(blocks, x, filters, 1)
    return blocks.apply_global_pooling(x)


def _apply_residual_block(
    blocks: Blocks, x: KerasTensor, filters: int, strides: int
) -> KerasTensor:
    residual = blocks.apply_conv_norm(blocks.apply_conv(x, filters, 3, strides), filters, 3)
    shortcut = x if strides == 1 else blocks.apply_conv_norm(x, filters, 1, strides)
    return keras.layers.ReLU()(keras.layers.Add()([shortcut, residual]))
