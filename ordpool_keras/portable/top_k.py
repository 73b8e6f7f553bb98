"""Means of each channel's largest or smallest values."""

import enum
import functools
from collections.abc import Sequence

from keras import ops

from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Gradients, Operands
from ordpool_keras.portable import intervals, ranking
from ordpool_keras.portable.arithmetic import (
    add_all,
    double_values,
    fill_masked,
    make_range,
    reshape_batch,
    take_rows,
)
from ordpool_keras.portable.comparators import prefers_stack_network, sort_stack
from ordpool_keras.portable.counting import Selection, resolve_count
from ordpool_keras.portable.execution import bound_size
from ordpool_keras.sizes import Size, are_known, is_symbolic, max_size, min_size, to_operand
from ordpool_keras.tensors import Tensor
from ordpool_keras.top_counts import Rule, TopCount

# Up to this length, a sorting network in a graph is faster than `top_k`.
_MAX_NETWORK_SIZE = 256


class _Part(enum.Enum):
    """The values that a mean selects."""

    ALL = enum.auto()
    LARGEST = enum.auto()
    SMALLEST = enum.auto()


def forward(windows: Windows, operands: Operands) -> Tensor:
    x, mask = operands.inputs, operands.mask
    values, valid = ranking.flatten_positions(x, mask)
    values, length = fill_masked(values, valid), ops.shape(values)[1]
    size = to_operand(length) if valid is None else ranking.count_valid(valid)
    uses_intervals = intervals.prefers_intervals(values, size)
    average = _average_intervals if uses_intervals else _average_halves
    means: dict[TopCount, Tensor] = {}
    for part, counts in _group_by_part(windows.counts, length).items():
        means |= zip(counts, average(values, valid, size, part, counts), strict=True)
    pooled = ops.stack([means[count] for count in windows.counts], axis=1)
    if uses_intervals:
        return ranking.restore_nan(ranking.append_extremes(pooled, values), values)[:, :-2]
    return double_values(ranking.restore_nan(pooled, values))


def backward(windows: Windows, operands: Operands, dy: Tensor) -> Gradients:
    x, mask = operands.inputs, operands.mask
    values, valid = ranking.to_tie_order(x, mask)
    length = ops.shape(values)[1]
    size = to_operand(length) if valid is None else ranking.count_valid(valid)
    # Not as part of the slices below: Grappler drops a new axis from a slice of a stack.
    dy, terms = ops.expand_dims(dy, 2), []
    for part, counts in _group_by_part(windows.counts, length).items():
        rank_count = 1 if part is _Part.ALL else _count_ranks(counts, length)
        coefficients = {
            count: _get_coefficients(resolve_count(count, size), rank_count, x.dtype)
            for count in counts
        }
        by_rank = add_all(
            ops.where(coefficients[count] > 0, dy[:, index] * coefficients[count], 0)
            for index, count in enumerate(windows.counts)
            if count in coefficients
        )
        if part is _Part.ALL:
            terms.append(ops.broadcast_to(by_rank, ops.shape(values)))
        else:
            positions = ranking.find_top_positions(
                values, valid, rank_count, part is _Part.SMALLEST
            )
            terms.append(ranking.scatter_ranks(by_rank, positions, values))
    return Gradients(ranking.from_tie_order(fill_masked(add_all(terms), valid), x), None)


def _average_halves(
    values: Tensor, valid: Tensor | None, size: Size, part: _Part, counts: Sequence[TopCount]
) -> list[Tensor]:
    """Returns half of each `(batch, channels)` mean.

    Converters remove a product with 1. The int8 range of a maximum would then pass to `values`.
    """
    _, length, channels = ops.shape(values)
    if part is _Part.ALL:
        divisor = ops.expand_dims(ops.cast(max_size(size, 1), values.dtype) * 2, -1)
        return [ops.sum(values / divisor, axis=1)] * len(counts)
    rank_count, smallest = _count_ranks(counts, length), part is _Part.SMALLEST
    if valid is None and prefers_stack_network(length) and length <= _MAX_NETWORK_SIZE:
        ranked = reshape_batch(sort_stack(values, length), values, length, channels)
        top, factor = (ranked[:, ::-1] if smallest else ranked), 0.5
    else:
        top = ranking.select_largest(ranking.get_sort_keys(values, valid, smallest), rank_count)
        factor = -0.5 if smallest else 0.5
    halves = []
    for selection in (resolve_count(count, size) for count in counts):
        # Ranks beyond the count are excluded, because zero times an infinity is NaN.
        if are_known(size):
            selected = top[:, : selection.rank_count]
        else:
            ranks = ops.expand_dims(make_range(rank_count), 0)
            selected = fill_masked(top, ranks < selection.rank_count)
        coefficients = _get_coefficients(selection, ops.shape(selected)[1], values.dtype) * factor
        halves.append(ops.sum(selected * coefficients, axis=1))
    return halves


def _average_intervals(
    values: Tensor, valid: Tensor | None, size: Tensor, part: _Part, counts: Sequence[TopCount]
) -> list[Tensor]:
    """Returns each `(batch, channels)` mean, in the form of `intervals.py`."""
    length, size = ops.shape(values)[1], ops.reshape(size, (-1, 1))
    if part is _Part.ALL:
        rank_count = length
        top = values if valid is None else take_rows(values, ranking.order_valid_first(valid))
    else:
        rank_count = _count_ranks(counts, length)
        keys = ranking.get_sort_keys(values, valid, part is _Part.SMALLEST)
        top = ranking.select_largest(keys, rank_count)
        top = -top if part is _Part.SMALLEST else top
    top = ranking.append_extremes(top, values)
    selections = [resolve_count(count, size) for count in counts]
    whole = ops.concatenate([selection.whole for selection in selections], axis=1)
    tails = [_get_tail(*pair, size) for pair in zip(counts, selections, strict=True)]
    zeros = ops.zeros_like(whole)
    bounds = intervals.Intervals(zeros, whole, zeros, ops.concatenate(tails, axis=1))
    means = intervals.average_intervals(top, bounds, rank_count)
    return [means[:, index] for index in range(len(counts))]


def _get_tail(count: TopCount, selection: Selection, size: Tensor) -> Tensor:
    """Returns the coefficient of the partly selected rank, `remainder / (size * numerator)`."""
    if are_known(selection.remainder):
        return ops.zeros_like(size)
    numerator = max(count.numerator, 1)
    # In two parts, because `size * numerator` may overflow.
    tail = intervals.to_coefficient(selection.remainder // numerator, size)
    tail += intervals.to_coefficient(selection.remainder % numerator, numerator) // max_size(
        size, 1
    )
    return ops.maximum(tail, ops.minimum(selection.remainder, 1))


def _group_by_part(counts: Sequence[TopCount], length: Size) -> dict[_Part, list[TopCount]]:
    groups: dict[_Part, list[TopCount]] = {}
    for count in dict.fromkeys(counts):
        if count.rule is Rule.FIXED:
            selects_all = are_known(length) and count.numerator >= length
        else:
            selects_all = count.numerator == count.denominator
        part = _Part.ALL if selects_all else _Part.SMALLEST if count.smallest else _Part.LARGEST
        groups.setdefault(part, []).append(count)
    return groups


def _count_ranks(counts: Sequence[TopCount], length: Size) -> Size:
    """Returns an upper bound on the ranks that `counts` select, for use in a shape."""
    if is_symbolic(length):
        are_fixed = all(count.rule is Rule.FIXED for count in counts)
        return min_size(length, max(count.numerator for count in counts)) if are_fixed else length
    rank_counts = (resolve_count(count, to_operand(length)).rank_count for count in counts)
    return bound_size(functools.reduce(max_size, rank_counts), length)


def _get_coefficients(selection: Selection, rank_count: Size, dtype: str) -> Tensor:
    """Returns the `(batch or 1, rank_count, 1)` coefficients of the first ranks in a mean."""
    whole, remainder, denominator = selection
    ranks = ops.expand_dims(make_range(rank_count), 0)
    fraction = ops.cast(remainder, dtype) / denominator
    overlaps = ops.cast(ranks < whole, dtype) + ops.cast(ops.equal(ranks, whole), dtype) * fraction
    return ops.expand_dims(overlaps / (ops.cast(max_size(whole, 1), dtype) + fraction), 2)
