"""The learned global poolings that rank pooling is compared with: GeM and attention."""

import math
from typing import Any

import keras
from keras import ops

from ordpool_keras.tensors import Shape, Tensor


class _GlobalBaselinePooling(keras.layers.Layer):
    """Pools over all spatial axes, for any rank. Subclasses pool `(batch, positions, channels)`."""

    def __init__(
        self, keepdims: bool = False, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.keepdims = keepdims
        self.data_format = data_format or keras.config.image_data_format()
        self.channel_axis = 1 if self.data_format == "channels_first" else -1
        self.supports_masking = True

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        values = ops.cast(inputs, self.variable_dtype)
        if self.channel_axis == 1:
            values = ops.moveaxis(values, 1, -1)
        if mask is not None:
            mask = ops.expand_dims(mask, tuple(range(len(mask.shape), len(values.shape))))
            mask = ops.broadcast_to(ops.cast(mask, "bool"), (*ops.shape(values)[:-1], 1))
            values, mask = ops.where(mask, values, 0.0), _flatten_positions(mask)
        pooled = ops.cast(self._pool(_flatten_positions(values), mask), self.compute_dtype)
        if self.keepdims:
            return ops.reshape(pooled, (-1, *self.compute_output_shape(inputs.shape)[1:]))
        return pooled

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        sizes: list[int | None] = [1] * (len(input_shape) - 2) if self.keepdims else []
        sizes.insert(0 if self.channel_axis == 1 else len(sizes), input_shape[self.channel_axis])
        return (input_shape[0], *sizes)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"keepdims": self.keepdims, "data_format": self.data_format}

    def _pool(self, values: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalGeMPooling(_GlobalBaselinePooling):
    """Generalized mean (Radenović et al.), with a learned power per channel that starts at 3.

    Args:
        signed: GeM treats negative values as 0. With `signed=True`, their own generalized mean is
            subtracted, so that a power of 1 still gives the average.
        **kwargs: `keepdims`, `data_format` and the base layer's arguments.
    """

    def __init__(self, signed: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.signed = signed

    def build(self, input_shape: Shape) -> None:
        self.power = self.add_weight(
            shape=(input_shape[self.channel_axis],),
            initializer=keras.initializers.Constant(3),
            autocast=False,
            name="power",
        )

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"signed": self.signed}

    def _pool(self, values: Tensor, mask: Tensor | None) -> Tensor:
        pooled = self._pool_positive(values, mask)
        return pooled - self._pool_positive(-values, mask) if self.signed else pooled

    def _pool_positive(self, values: Tensor, mask: Tensor | None) -> Tensor:
        power = ops.maximum(self.power, 1.0)
        # Dividing by the maximum prevents overflow.
        maximum = ops.stop_gradient(ops.maximum(ops.max(values, axis=1), 1e-6))
        powers = ops.exp(ops.log(ops.maximum(values, 1e-6) / maximum[:, None]) * power)
        if mask is None:
            mean = ops.mean(powers, axis=1)
        else:
            weights = ops.cast(mask, powers.dtype)
            mean = ops.sum(powers * weights, axis=1) / ops.maximum(ops.sum(weights, axis=1), 1.0)
        return maximum * ops.maximum(mean, 1e-12) ** (1 / power)


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalAttentionPooling(_GlobalBaselinePooling):
    """Attention pooling (Ilse et al.): a tanh layer scores the positions for a softmax."""

    def build(self, input_shape: Shape) -> None:
        channels = input_shape[self.channel_axis]
        self.hidden_kernel, self.score_kernel = (
            self.add_weight(shape=(channels, units), autocast=False, name=name)
            for name, units in (("hidden_kernel", channels), ("score_kernel", 1))
        )

    def _pool(self, values: Tensor, mask: Tensor | None) -> Tensor:
        scores = ops.matmul(ops.tanh(ops.matmul(values, self.hidden_kernel)), self.score_kernel)
        if mask is not None:
            scores = ops.where(mask, scores, -1e9)
        return ops.sum(ops.softmax(scores, axis=1) * values, axis=1)


def _flatten_positions(x: Tensor) -> Tensor:
    _, *sizes, channels = ops.shape(x)
    return x if len(sizes) == 1 else ops.reshape(x, (-1, math.prod(sizes), channels))
