"""M4: branches from regions of the input."""

import itertools
from collections.abc import Iterator

import keras
from keras import KerasTensor

from ordpool_keras.models.guidebp import GuideBPModel
from ordpool_keras.models.multibranch.blocks import Blocks, create_image_input

FILTERS = (32, 64, 128)


def quadtree_columns(
    input_shape: tuple[int, ...] = (32, 32, 3),
    num_classes: int = 10,
    width: float = 1.0,
    pooling: str = "standard",
) -> GuideBPModel:
    """23 small networks on the regions of a quad tree: the GuideBP paper's M4.

    Branches 0 to 2 see the whole image with 3×3, 5×5 and 7×7 kernels. Branches 3 to 6 see the
    quarters and 7 to 22 the sixteenths, in row-major order, with 3×3 kernels. A column is three
    stages of convolution and 2×2 pooling (two for a sixteenth), then one hidden dense layer.

    Args:
        input_shape: `(height, width, channels)`.
        num_classes: The number of classes.
        width: Multiplies every channel count; 1.0 is full size.
        pooling: `"standard"` (max), `"ordinal"`, `"max"`, `"average"` or `"location"`.

    Example:
        ```python
        model = opk.models.quadtree_columns((32, 32, 1), 10, width=0.25, pooling="ordinal")
        ```
    """
    blocks, images = Blocks(width, pooling), create_image_input(input_shape, num_classes)
    if min(input_shape[:2]) < 4:
        raise ValueError(f"`input_shape` must be at least 4×4. Received: {input_shape=}")
    columns = [_apply_column(blocks, images, FILTERS, kernel_size) for kernel_size in (3, 5, 7)]
    columns += [_apply_column(blocks, quarter, FILTERS) for quarter in _crop_regions(images, 2)]
    columns += [
        _apply_column(blocks, sixteenth, FILTERS[:2]) for sixteenth in _crop_regions(images, 4)
    ]
    branches = [keras.layers.Dense(num_classes)(column) for column in columns]
    return GuideBPModel(images, branches, name="quadtree_columns")


def _crop_regions(images: KerasTensor, per_side: int) -> Iterator[KerasTensor]:
    margins = [
        [(i * side // per_side, side - (i + 1) * side // per_side) for i in range(per_side)]
        for side in images.shape[1:3]
    ]
    return (keras.layers.Cropping2D(cropping)(images) for cropping in itertools.product(*margins))


def _apply_column(
    blocks: Blocks, x: KerasTensor, stages: tuple[int, ...], kernel_size: int = 3
) -> KerasTensor:
    for filters in stages:
        x = blocks.apply_pooling(blocks.apply_conv(x, filters, kernel_size))
    return blocks.apply_dense(x, 256)
