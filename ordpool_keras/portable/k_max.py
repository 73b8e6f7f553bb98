"""k-max pooling: each channel's largest or smallest values, by rank or by position."""

from keras import ops

from ordpool_keras.geometry import Kind, Windows
from ordpool_keras.operands import Gradients, Operands
from ordpool_keras.portable import ranking
from ordpool_keras.portable.arithmetic import fill_masked, make_range, take_by_channel
from ordpool_keras.portable.execution import is_graph
from ordpool_keras.sizes import are_known, to_operand
from ordpool_keras.tensors import Tensor
from ordpool_keras.top_counts import TopCount


def forward(windows: Windows, operands: Operands) -> Tensor:
    x, mask = operands.inputs, operands.mask
    (count,) = windows.counts
    values, valid = _pad_sequences(fill_masked(x, mask), mask, count.numerator)
    if windows.kind is Kind.K_MAX_IN_ORDER:
        keys, is_negated = values, False
        top = take_by_channel(values, _find_ordered_positions(values, valid, count))
    else:
        keys, is_negated = ranking.get_sort_keys(values, valid, count.smallest), count.smallest
        top = ranking.select_largest(keys, count.numerator)
    top = ranking.append_extremes(top, keys) if is_graph() else top
    top = ranking.restore_nan(-top if is_negated else top, values)
    return fill_masked(top[:, : count.numerator], ranking.get_valid_ranks(valid, count.numerator))


def backward(windows: Windows, operands: Operands, dy: Tensor) -> Gradients:
    x, mask = operands.inputs, operands.mask
    (count,) = windows.counts
    values, valid = _pad_sequences(x, mask, count.numerator)
    if windows.kind is Kind.K_MAX_IN_ORDER:
        positions = _find_ordered_positions(values, valid, count)
    else:
        positions = ranking.find_top_positions(values, valid, count.numerator, count.smallest)
    dy = fill_masked(dy, ranking.get_valid_ranks(valid, count.numerator))
    return Gradients(ranking.scatter_ranks(dy, positions, values)[:, : ops.shape(x)[1]], None)


def _pad_sequences(x: Tensor, mask: Tensor | None, k: int) -> tuple[Tensor, Tensor | None]:
    """Returns the values and the valid positions, padded to at least `k` steps."""
    batch, length, _ = ops.shape(x)
    if are_known(length) and length >= k:
        return x, mask
    flags = ops.ones((batch, length), "int32") if mask is None else ops.cast(mask, "int32")
    return ops.pad(x, [(0, 0), (0, k), (0, 0)]), ops.pad(flags, [(0, 0), (0, k)]) > 0


def _find_ordered_positions(values: Tensor, valid: Tensor | None, count: TopCount) -> Tensor:
    """Returns the selected positions in ascending order. Masked positions fill the last outputs.

    Ties are resolved by counting, because `top_k` is not stable in every runtime.
    """
    k, length = count.numerator, ops.shape(values)[1]
    keys = ranking.get_sort_keys(ops.stop_gradient(values), valid, count.smallest)
    threshold = ranking.select_largest(keys, k)[:, k - 1 :]
    above, tied = ops.cast(keys > threshold, "int32"), ops.cast(ops.equal(keys, threshold), "int32")
    tied = tied if valid is None else tied * ops.expand_dims(ops.cast(valid, "int32"), 2)
    cumulative = ops.cumsum(tied, axis=1)
    # Of equal values, the last is the smallest.
    tie_index = ops.sum(tied, 1, keepdims=True) - cumulative if count.smallest else cumulative - 1
    # OpenVINO miscomputes `k - sum(above)`, so no constant operates directly on an integer sum.
    rank = tie_index + ops.sum(above, 1, keepdims=True)
    selected = above + tied * ops.cast(rank < k, "int32")
    priority = ops.transpose(selected, (0, 2, 1)) * to_operand(length)
    positions = ranking.compute_top_k(priority - make_range(length), k)[1]
    return ops.transpose(ops.cast(positions, "int32"), (0, 2, 1))
