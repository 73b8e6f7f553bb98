"""The blocks that the four networks share."""

import dataclasses
import math

import keras
from keras import KerasTensor

from ordpool_keras.models.pooling_choice import POOLINGS, create_pooling_layer

BLOCK_POOLINGS = ("standard", *POOLINGS)


def create_image_input(input_shape: tuple[int, ...], num_classes: int) -> KerasTensor:
    """Validates the arguments that all builders have, and returns the input."""
    if len(input_shape) != 3 or not all(size and size > 0 for size in input_shape):
        raise ValueError(
            f"`input_shape` must be a fixed (height, width, channels). Received: {input_shape=}"
        )
    if num_classes < 2:
        raise ValueError(f"`num_classes` must be at least 2. Received: {num_classes=}")
    if keras.config.image_data_format() != "channels_last":
        raise ValueError(
            "The multi-branch networks require the 'channels_last' image data format. "
            f"Received: image_data_format={keras.config.image_data_format()!r}"
        )
    return keras.Input(input_shape, name="images")


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Applies layers at one width and with one kind of pooling."""

    width: float
    pooling: str

    def __post_init__(self) -> None:
        if not 0 < self.width < math.inf:
            raise ValueError(f"`width` must be a positive number. Received: width={self.width}")
        if self.pooling not in BLOCK_POOLINGS:
            raise ValueError(
                f"`pooling` must be one of {BLOCK_POOLINGS}. Received: pooling={self.pooling!r}"
            )

    def scale_channels(self, full_count: int) -> int:
        return max(1, round(full_count * self.width))

    def apply_conv_norm(
        self, x: KerasTensor, filters: int, size: int, strides: int = 1
    ) -> KerasTensor:
        filters = self.scale_channels(filters)
        x = keras.layers.Conv2D(filters, size, strides, "same", use_bias=False)(x)
        return _apply_batch_norm(x)

    def apply_conv(
        self, x: KerasTensor, filters: int, size: int, strides: int = 1, negative_slope: float = 0.0
    ) -> KerasTensor:
        x = self.apply_conv_norm(x, filters, size, strides)
        return keras.layers.ReLU(negative_slope=negative_slope)(x)

    def apply_dense(self, x: KerasTensor, units: int) -> KerasTensor:
        dense = keras.layers.Dense(self.scale_channels(units), use_bias=False)
        x = dense(keras.layers.Flatten()(x))
        return keras.layers.ReLU()(_apply_batch_norm(x))

    def apply_pooling(
        self, x: KerasTensor, size: int = 2, strides: int = 2, standard: str = "max"
    ) -> KerasTensor:
        """Pools with "same" padding, so that no input is too small."""
        return create_pooling_layer(self._resolve_pooling(standard), size, strides, "same")(x)

    def apply_global_pooling(self, x: KerasTensor) -> KerasTensor:
        if self._resolve_pooling("average") == "average":
            return keras.layers.GlobalAveragePooling2D()(x)
        return keras.layers.Flatten()(create_pooling_layer(self.pooling, tuple(x.shape[1:3]))(x))

    def _resolve_pooling(self, standard: str) -> str:
        return standard if self.pooling == "standard" else self.pooling


def _apply_batch_norm(x: KerasTensor) -> KerasTensor:
    # Keras' momentum of 0.99 leaves the statistics stale for the first thousand steps.
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)
