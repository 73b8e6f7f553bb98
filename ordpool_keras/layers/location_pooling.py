"""The ordinal pooling paper's baseline: as many weights, but no sort."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras

from ordpool_keras.geometry import Kind
from ordpool_keras.layers.base_sliding import SlidingPooling


@keras.saving.register_keras_serializable(package="ordpool_keras")
class LocationPooling2D(SlidingPooling):
    """A learned weighted sum by position in the window, starting as average pooling.

    Takes the arguments of `OrdinalPooling2D`, with `weights_initializer="average"` as the default.
    The columns of `rank_weights` are the positions (0, 0), (1, 0), ..., (0, 1), ... With `"same"`
    padding, a border window with `n` of its `K` positions inside the image is scaled by `K / n`.
    """

    rank = 2

    def __init__(
        self,
        pool_size: int | Sequence[int] = 2,
        strides: int | Sequence[int] | None = None,
        padding: str = "valid",
        data_format: str | None = None,
        weights_initializer: Any = "average",
        weights_regularizer: Any = None,
        weights_constraint: Any = None,
        share_channels: bool = False,
        normalization: str | None = None,
        pre_activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        options = (
            weights_initializer,
            weights_regularizer,
            weights_constraint,
            share_channels,
            normalization,
        )
        super().__init__(
            pool_size, strides, padding, data_format, *options, pre_activation, **kwargs
        )
        self.windows = dataclasses.replace(self.windows, kind=Kind.LOCATION)
