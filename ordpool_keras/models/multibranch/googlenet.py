"""M2: branches from different depths of one network."""

import keras
from keras import KerasTensor

from ordpool_keras.models.guidebp import GuideBPModel
from ordpool_keras.models.multibranch.blocks import Blocks, create_image_input

# Filters of each inception block: 1×1; reduction and 3×3; reduction and 5×5; after pooling.
INCEPTION_FILTERS = (
    (64, 96, 128, 16, 32, 32),
    (128, 128, 192, 32, 96, 64),
    (192, 96, 208, 16, 48, 64),
    (160, 112, 224, 24, 64, 64),
    (128, 128, 256, 24, 64, 64),
    (112, 144, 288, 32, 64, 64),
    (256, 160, 320, 32, 128, 128),
    (256, 160, 320, 32, 128, 128),
    (384, 192, 384, 48, 128, 128),
)
POOL_BEFORE = (1, 3, 8)
HEAD_AFTER = (3, 5)


def googlenet_auxiliary(
    input_shape: tuple[int, ...] = (32, 32, 3),
    num_classes: int = 10,
    width: float = 1.0,
    pooling: str = "standard",
) -> GuideBPModel:
    """GoogLeNet with its auxiliary classifiers kept as branches: the GuideBP paper's M2.

    The branches are the heads after the third and fifth inception blocks, then the main output.
    The stem halves the image once instead of three times, to suit 32×32 input.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: The number of classes.
        width: Multiplies every channel count; 1.0 is full size.
        pooling: `"standard"` for GoogLeNet's mix of max and average pooling, or `"ordinal"`,
            `"max"`, `"average"` or `"location"` for every pooling layer.

    Example:
        ```python
        model = opk.models.googlenet_auxiliary((32, 32, 3), 10, width=0.25, pooling="ordinal")
        ```
    """
    blocks, images = Blocks(width, pooling), create_image_input(input_shape, num_classes)
    x = blocks.apply_conv(blocks.apply_conv(blocks.apply_conv(images, 64, 3), 64, 1), 192, 3)
    heads = []
    for number, filters in enumerate(INCEPTION_FILTERS, start=1):
        if number in POOL_BEFORE:
            x = blocks.apply_pooling(x, 3, 2)
        x = _apply_inception(blocks, x, filters)
        if number in HEAD_AFTER:
            head = blocks.apply_conv(blocks.apply_pooling(x, 3, 2, standard="average"), 128, 1)
            heads.append(keras.layers.Dropout(0.7)(blocks.apply_dense(head, 1024)))
    heads.append(keras.layers.Dropout(0.4)(blocks.apply_global_pooling(x)))
    branches = [keras.layers.Dense(num_classes)(head) for head in heads]
    return GuideBPModel(images, branches, name="googlenet_auxiliary")


def _apply_inception(blocks: Blocks, x: KerasTensor, filters: tuple[int, ...]) -> KerasTensor:
    filters1, reduce3, filters3, reduce5, filters5, pool_filters = filters
    paths = [
        blocks.apply_conv(x, filters1, 1),
        blocks.apply_conv(blocks.apply_conv(x, reduce3, 1), filters3, 3),
        blocks.apply_conv(blocks.apply_conv(x, reduce5, 1), filters5, 5),
        blocks.apply_conv(blocks.apply_pooling(x, 3, 1), pool_filters, 1),
    ]
    return keras.layers.Concatenate()(paths)
