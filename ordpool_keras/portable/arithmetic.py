"""Elementary operations, each in a form that every converter translates correctly."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from ordpool_keras.portable.execution import is_graph
from ordpool_keras.sizes import Size, are_known, to_operand
from ordpool_keras.tensors import Tensor


def add_all(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, terms)


def double_values(x: Tensor) -> Tensor:
    """Returns `2 * x`, in a form that does not widen the int8 range of `x`.

    LiteRT computes a product in the buffer of an operand that has no other consumer, and int8
    calibration then includes the product in that operand's range. The same holds for `x * -1`.
    """
    return x + x


def get_array_module(integers: Any) -> Any:
    """Returns NumPy for integers that are known while tracing, and otherwise `keras.ops`."""
    return np if isinstance(integers, np.ndarray) else ops


def make_range(stop: Size) -> Tensor:
    if keras.backend.backend() == "jax":  # jax2onnx loses the size of an `arange`.
        import jax

        return jax.lax.iota("int32", stop)
    return ops.arange(stop, dtype="int32")


def make_range_like(integers: Any, stop: Size) -> Any:
    """`make_range`, as a NumPy array if `integers` is one."""
    return np.arange(stop, dtype="int32") if isinstance(integers, np.ndarray) else make_range(stop)


def reshape_batch(x: Tensor, like: Tensor, *sizes: Size) -> Tensor:
    """Reshapes to the batch size of `like` and `sizes`, with a constant shape where possible."""
    is_implied = like.shape[0] is None and are_known(*sizes) and 0 not in sizes
    shape = (-1 if is_implied else ops.shape(like)[0], *sizes)
    # jax2onnx translates a product of unknown sizes only in the method.
    return x.reshape(shape) if keras.backend.backend() == "jax" else ops.reshape(x, shape)


def take(x: Tensor, indices: Any, axis: int) -> Tensor:
    """`ops.take` for indices within bounds, without the ops that handle other indices."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return tf.gather(x, indices, axis=axis)
    indices = ops.convert_to_tensor(indices)
    if keras.backend.backend() == "torch":  # Keras adds a `squeeze` that is invalid in ONNX.
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return x.index_select(axis, indices.reshape(-1).long()).reshape(shape)
    return ops.take(x, indices, axis)


def take_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Gathers along axis 1 of `(batch, length, channels)`, by `(batch or 1, count)` indices."""
    if are_known(indices.shape[0]) and indices.shape[0] == 1:
        return take(values, indices[0], 1)
    batch, length, channels = ops.shape(values)
    starts = ops.expand_dims(make_range(batch) * to_operand(length), 1)
    return take(ops.reshape(values, (math.prod((batch, length)), channels)), starts + indices, 0)


def take_by_channel(values: Tensor, indices: Tensor) -> Tensor:
    """`take_rows` by `(batch, count, channels)` indices."""
    if (
        keras.backend.backend() == "torch"
    ):  # Keras' `take_along_dim` has no export with unknown sizes.
        return values.gather(1, indices.long())
    return ops.take_along_axis(values, indices, axis=1)


def append_zero_row(values: Tensor) -> Tensor:
    return ops.pad(values, [(0, 0), (0, 1), (0, 0)])


def fill_masked(values: Tensor, valid: Tensor | None, fill: Tensor | None = None) -> Tensor:
    """Replaces the rows of `(batch, length, channels)` values where `valid` is false.

    `valid` is `(batch or 1, length)`. `fill` is `(batch, 1, channels)`, or None for zeros.
    """
    if valid is None:
        return values
    if not is_graph():
        fill = ops.zeros_like(values) if fill is None else fill  # 0.0 would break `torch.compile`.
        return ops.where(ops.expand_dims(valid, 2), values, fill)
    # tf2onnx translates `where` to products with 0 and 1, which do not remove an infinity or NaN.
    rows = append_zero_row(values) if fill is None else ops.concatenate([values, fill], axis=1)
    length = ops.shape(values)[1]
    return take_rows(rows, ops.where(valid, make_range(length), length))


def replace_nan(probe: Tensor, replacement: Tensor | float, values: Tensor) -> Tensor:
    """Returns `replacement` where `probe` is NaN, and `values` elsewhere."""
    # tf2onnx keeps the `where` for this condition.
    return ops.where(ops.not_equal(probe, probe), replacement, values)
