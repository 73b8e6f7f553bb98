"""M3: branches from regions of the feature maps."""

import keras
from keras import KerasTensor

from ordpool_keras.models.guidebp import GuideBPModel
from ordpool_keras.models.multibranch.blocks import Blocks, create_image_input

# Darknet-19's stages as (filters, convolutions), with 2×2 pooling between them.
STAGES = ((32, 1), (64, 1), (128, 3), (256, 3), (512, 5), (1024, 5))
GRID_SIZE = 4


def darknet_grid(
    input_shape: tuple[int, ...] = (32, 32, 3),
    num_classes: int = 10,
    width: float = 1.0,
    pooling: str = "standard",
) -> GuideBPModel:
    """Darknet-19 with one branch for each cell of a 4×4 grid: the GuideBP paper's M3.

    The last three stages give class maps of 4×4, 2×2 and 1×1, which are upsampled to 4×4
    (nearest neighbour) and added. The 16 branches are in row-major order. Images whose sides
    are not from 25 to 32 pixels are resized to 32×32 first, which the grid needs.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: The number of classes.
        width: Multiplies every channel count; 1.0 is full size.
        pooling: `"standard"` (max), `"ordinal"`, `"max"`, `"average"` or `"location"`.

    Example:
        ```python
        model = opk.models.darknet_grid((28, 28, 1), 10, width=0.25)
        ```
    """
    blocks, images = Blocks(width, pooling), create_image_input(input_shape, num_classes)
    fits_grid = all(25 <= side <= 32 for side in input_shape[:2])
    x = images if fits_grid else keras.layers.Resizing(32, 32)(images)
    class_maps = []
    for stage, (filters, depth) in enumerate(STAGES):
        x = _apply_stage(blocks, blocks.apply_pooling(x) if stage else x, filters, depth)
        if x.shape[1] <= GRID_SIZE:
            class_map = keras.layers.Conv2D(num_classes, 1)(x)
            class_maps.append(keras.layers.UpSampling2D(GRID_SIZE // x.shape[1])(class_map))
    cells = keras.layers.Reshape((GRID_SIZE**2, num_classes))(keras.layers.Add()(class_maps))
    return GuideBPModel(images, cells, name="darknet_grid")


def _apply_stage(blocks: Blocks, x: KerasTensor, filters: int, depth: int) -> KerasTensor:
    x = blocks.apply_conv(x, filters, 3, negative_slope=0.1)
    for _ in range(depth // 2):
        x = blocks.apply_conv(x, filters // 2, 1, negative_slope=0.1)
        x = blocks.apply_conv(x, filters, 3, negative_slope=0.1)
    return x
