"""Sorting networks of `maximum` and `minimum`, in descending order. They keep every NaN."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from ordpool_keras.portable.arithmetic import double_values, take
from ordpool_keras.portable.execution import is_graph, trace_once
from ordpool_keras.sizes import are_known
from ordpool_keras.tensors import Tensor

MAX_STACK_SIZE = 4096
# The int8 converter walks every path through ops that keep their input's scale, so its time doubles
# with each layer of comparators. After this many, halving or doubling the values ends the walk.
_MAX_DEPTH = 12

# The shortest network for nine values sorts the columns of a 3×3 table, its rows, and then these.
_THREE = [(0, 1), (1, 2), (0, 1)]
_COLUMNS = [(3 * i + column, 3 * j + column) for column in range(3) for i, j in _THREE]
_ROWS = [(3 * row + i, 3 * row + j) for row in range(3) for i, j in _THREE]
_DIAGONALS = [(1, 3), (2, 6), (5, 7), (4, 6), (2, 4), (2, 3), (5, 6)]


def prefers_stack_network(count: Any) -> bool:
    """Whether to use `sort_stack`. It beats `top_k` in a graph, and converts to int8."""
    return is_graph() and are_known(count) and 0 < count <= MAX_STACK_SIZE


@trace_once
def sort_list(values: Sequence[Tensor]) -> list[Tensor]:
    """Sorts across tensors. This moves the least memory, in two ops for each comparator."""
    count = len(values)
    return _apply_comparators(
        _COLUMNS + _ROWS + _DIAGONALS if count == 9 else iter_merge_exchange(count), values
    )


@trace_once
def sort_three_by_three(rows: Sequence[Tensor]) -> list[Tensor]:
    """`sort_list` in fewer ops, for three tensors that each hold three end to end on axis 1."""
    values = [
        value for row in _apply_comparators(_THREE, rows) for value in ops.split(row, 3, axis=1)
    ]
    return _apply_comparators(_ROWS + _DIAGONALS, values)


@trace_once
def sort_stack(stack: Tensor, count: int) -> Tensor:
    """Sorts the `count` values along axis 1 of 3 by merge exchange, a whole layer in each op."""

    def slice_axis(values: Tensor, start: int, stop: int) -> list[Tensor]:
        return [values[:, start:stop]] if start < stop else []

    def join(*parts: Tensor) -> Tensor:
        return ops.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

    wires = indices = np.arange(count, dtype="int32")
    bits, depth, is_halved = _list_bit_values(count), 0, False
    for stage, bit in enumerate(bits):
        if depth + stage >= _MAX_DEPTH:
            stack, depth, is_halved = (
                double_values(stack) if is_halved else stack * 0.5,
                0,
                not is_halved,
            )
        depth += stage + 1
        without_bit, with_bit = wires[wires & bit == 0], wires[wires & bit != 0]
        paired, unpaired = np.split(indices[without_bit], [len(with_bit)])
        high, low = _compare_exchange(take(stack, paired, 1), take(stack, indices[with_bit], 1))
        # Each further layer compares low[i] with high[i + shift]. The shifts fall, so it takes the
        # last layer's results and some values that no layer has touched since the first.
        highs = [take(stack, unpaired, 1)] if len(unpaired) else []
        lows: list[Tensor] = []
        first_high, last_low = len(with_bit), 0
        for shift in bits[1 : stage + 1]:
            stop = len(without_bit) - shift
            larger, smaller = _compare_exchange(
                join(*lows, *slice_axis(low, last_low, stop)),
                join(*slice_axis(high, shift, first_high), *highs),
            )
            lows, highs, first_high, last_low = [larger], [smaller], shift, stop
        stack = join(
            *slice_axis(high, 0, first_high),
            *highs,
            *lows,
            *slice_axis(low, last_low, len(with_bit)),
        )
        indices = np.argsort(np.concatenate([without_bit, with_bit])).astype("int32")
    return take(double_values(stack) if is_halved else stack, indices, 1)


def iter_merge_exchange(count: int) -> Iterator[tuple[int, int]]:
    """The comparators of Batcher's sorting network for `count` values."""
    bits = _list_bit_values(count)
    for stage, bit in enumerate(bits):
        for start, gap in [(0, bit), *((bit, higher - bit) for higher in bits[:stage])]:
            yield from ((i, i + gap) for i in range(count - gap) if i & bit == start)


def _list_bit_values(count: int) -> list[int]:
    return [1 << bit for bit in reversed(range((count - 1).bit_length()))]


def _apply_comparators(
    comparators: Iterable[tuple[int, int]], values: Sequence[Tensor]
) -> list[Tensor]:
    values = list(values)
    for i, j in comparators:
        values[i], values[j] = _compare_exchange(values[i], values[j])
    return values


def _compare_exchange(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # With this operand order a NaN survives also where maximum and minimum ignore one side.
    return ops.maximum(b, a), ops.minimum(a, b)
