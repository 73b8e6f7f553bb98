"""The backend's own sort, along axis 1 of `(batch, length, channels)` values.

`valid` is None or a `(batch, length)` mask of the positions that are ranked.
"""

import math

import keras
from keras import ops

from ordpool_keras.portable.arithmetic import (
    fill_masked,
    make_range,
    replace_nan,
    reshape_batch,
    take_rows,
)
from ordpool_keras.portable.execution import is_graph
from ordpool_keras.sizes import Size, to_operand
from ordpool_keras.tensors import Tensor


def flatten_positions(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns `values` and `valid` for `(batch, ..., channels)` inputs, in memory order."""
    _, *sizes, channels = ops.shape(x)
    length = math.prod(sizes)
    valid = None if mask is None else reshape_batch(mask, x, length)
    return reshape_batch(x, x, length, channels), valid


def to_tie_order(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`flatten_positions`, with the first spatial axis varying fastest."""
    axes = _get_tie_order_axes(x)
    mask = None if mask is None else ops.transpose(mask, axes[:-1])
    return flatten_positions(ops.transpose(x, axes), mask)


def from_tie_order(values: Tensor, x: Tensor) -> Tensor:
    """The inverse of `to_tie_order(x, None)`."""
    _, *sizes, channels = ops.shape(x)
    return ops.transpose(reshape_batch(values, x, *sizes[::-1], channels), _get_tie_order_axes(x))


def count_valid(valid: Tensor) -> Tensor:
    return ops.sum(ops.cast(valid, "int32"), axis=1, keepdims=True)


def get_valid_ranks(valid: Tensor | None, rank_count: Size) -> Tensor | None:
    """Returns the mask of those of the first `rank_count` ranks that hold a valid value."""
    return None if valid is None else make_range(rank_count) < count_valid(valid)


def get_sort_keys(values: Tensor, valid: Tensor | None, smallest: bool = False) -> Tensor:
    """Returns keys for a descending sort: without NaN, and minimal at masked positions."""
    keys = replace_nan(values, 0.0, values)
    keys = -keys if smallest else keys
    if valid is None:
        return keys
    # The LiteRT converter makes a constant -inf finite, and int8 has no scale for it.
    return fill_masked(keys, valid, ops.min(keys, 1, keepdims=True) if is_graph() else -math.inf)


def select_largest(keys: Tensor, count: Size) -> Tensor:
    """Returns the `count` largest keys in descending order."""
    return ops.transpose(compute_top_k(ops.transpose(keys, (0, 2, 1)), count)[0], (0, 2, 1))


def compute_top_k(keys: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """`ops.top_k`, with equal keys in any order."""
    if keras.backend.backend() == "torch":  # Keras uses a stable sort, which ONNX export rejects.
        return keys.topk(count)
    return ops.top_k(keys, count)


def find_extremes(values: Tensor) -> Tensor:
    return ops.concatenate([reduce(values, 1, keepdims=True) for reduce in (ops.min, ops.max)], 1)


def append_extremes(selected: Tensor, values: Tensor) -> Tensor:
    """Appends two rows, the minimum and maximum of `values`, to rows that were selected from them.

    The int8 converter derives a tensor's range from the calibration inputs, and passes the range of
    a concatenation or `where` back to its operands. With these rows it is the range of `values`.
    """
    return ops.concatenate([selected, find_extremes(values)], axis=1)


def restore_nan(pooled: Tensor, values: Tensor) -> Tensor:
    """Sets `(batch, count, channels)` results to NaN in each channel whose `values` hold one."""
    # NaN if any value is, and otherwise at most 1. A test for NaN would not convert to int8.
    probe = ops.tanh(ops.sum(ops.abs(values), axis=1, keepdims=True))
    return ops.where(probe < 2.0, pooled, probe)


def order_valid_first(valid: Tensor) -> Tensor:
    """Returns the valid positions in ascending order, and then the masked ones."""
    length = ops.shape(valid)[1]
    priority = ops.cast(valid, "int32") * to_operand(length) - make_range(length)
    return ops.cast(compute_top_k(priority, length)[1], "int32")


def find_top_positions(
    values: Tensor, valid: Tensor | None, count: Size, smallest: bool = False
) -> Tensor:
    """Returns the positions of the first `count` ranks, or of the last in reverse.

    Of equal values the first ranks highest. Masked positions follow all valid ones.
    """
    if smallest:
        flipped = None if valid is None else ops.flip(valid, 1)
        last = to_operand(ops.shape(values)[1]) - 1
        return last - find_top_positions(-ops.flip(values, 1), flipped, count)
    keys = get_sort_keys(ops.stop_gradient(values), valid)
    keys = ops.where(ops.equal(keys, 0), 0, keys)  # XLA ranks 0.0 above -0.0.
    if valid is not None:  # Otherwise a masked position could win a tie with a valid minimum.
        order = order_valid_first(valid)
        keys = take_rows(keys, order)
    keys = ops.transpose(keys, (0, 2, 1))
    if keras.backend.backend() == "torch":  # `top_k` is not stable in Keras 3.13.
        positions = ops.argsort(-keys, axis=-1)[..., :count]
    else:
        positions = ops.top_k(keys, count)[1]
    if valid is not None:
        positions = ops.take_along_axis(ops.expand_dims(order, 1), positions, axis=2)
    return ops.transpose(positions, (0, 2, 1))


def scatter_ranks(by_rank: Tensor, positions: Tensor, like: Tensor) -> Tensor:
    """Returns zeros in the shape of `like`, with `by_rank` at `positions`."""
    # Three indices for each value, because a flat index would overflow int32 on a large batch.
    batch, _, channels = shape = ops.shape(positions)
    sample = ops.reshape(make_range(batch), (batch, 1, 1))
    channel = make_range(channels)
    indices = ops.stack([ops.broadcast_to(i, shape) for i in (sample, positions, channel)], axis=-1)
    indices, by_rank = ops.reshape(indices, (-1, 3)), ops.reshape(by_rank, (-1,))
    return ops.scatter_update(ops.zeros_like(like), indices, by_rank)


def _get_tie_order_axes(x: Tensor) -> tuple[int, ...]:
    channel_axis = len(x.shape) - 1
    return (0, *range(channel_axis - 1, 0, -1), channel_axis)
