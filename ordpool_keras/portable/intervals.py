"""Means over intervals of ranks whose bounds are known only at run time, in a form for int8.

The int8 converter gives every float tensor a fixed range, measured on the calibration inputs. A
count, its reciprocal or a sum leaves that range at another length. Here counts stay in int32, and
the division by a count is that of a `mean` op over a grid on which the interval repeats. Each float
tensor then holds values, means of values, or coefficients from 0 to 2.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from ordpool_keras.portable.arithmetic import (
    append_zero_row,
    make_range,
    reshape_batch,
    take,
    take_rows,
)
from ordpool_keras.portable.counting import divmod_product
from ordpool_keras.portable.execution import is_graph
from ordpool_keras.sizes import Size, are_known, max_size
from ordpool_keras.tensors import Tensor

ONE = 2**22  # Coefficients are integer multiples of 1 / ONE.
# The sum within a `mean` op then holds 256 of the largest floats. The int8 converter widens any
# range below 1e-6, so a smaller factor would cost precision.
_OVERFLOW_GUARD = 2.0**-8
# With this maximum, the coefficient 1 is exactly 127 int8 steps.
_MAX_COEFFICIENT = ONE * 255 // 127


class Intervals(NamedTuple):
    """`count` whole ranks from `start`, and a part of the rank on either side of them.

    Each field is int32, `(batch or 1, intervals)`. `head` and `tail` are the coefficients of those
    two ranks in the mean. An interval without any rank has the mean 0.
    """

    start: Tensor
    count: Tensor
    head: Tensor
    tail: Tensor


def prefers_intervals(values: Tensor, size: Size) -> bool:
    """Whether `size` is unknown in a graph that may be converted to int8."""
    is_float32 = keras.backend.standardize_dtype(values.dtype) == "float32"
    return is_graph() and is_float32 and not are_known(size)


def to_coefficient(numerator: Tensor, denominator: Size) -> Tensor:
    return divmod_product(numerator, ONE, max_size(denominator, 1))[0]


def weigh_ranks(ranked: Tensor, size: Tensor, weights: Tensor) -> Tensor:
    """Pools the first `size` ranks with `(channels, K)` weights, to `(batch, 3, channels)`.

    Instead of resampling the weights, this resamples the values to `K` means. `ranked` is as for
    `average_intervals`, and `size` is `(batch or 1, 1)`. Row 0 of the result is the output, and the
    others are the pooled extremes.
    """
    weight_count = weights.shape[1]
    # A rank has the width `weight_count`, and an interval the width `size`.
    edges = np.arange(weight_count + 1, dtype="int32")[None]
    rank, offset = divmod_product(size, edges, weight_count)
    first, last = rank[:, :-1], rank[:, 1:]
    spans_ranks = first < last
    head = ops.where(spans_ranks, weight_count, offset[:, 1:]) - offset[:, :-1]
    tail = ops.where(spans_ranks, offset[:, 1:], 0)
    coefficients = ops.unstack(to_coefficient(ops.stack([head, tail]), size))
    intervals = Intervals(first + 1, ops.maximum(last - first - 1, 0), *coefficients)
    means = average_intervals(ranked, intervals, (ops.shape(ranked)[1] - 2) // weight_count)
    # The extremes are weighted too, as two constant sequences, to fix the int8 range of the sum.
    rows = [range(weight_count), [weight_count] * weight_count, [weight_count + 1] * weight_count]
    return ops.sum(take(means, np.array(rows, "int32"), 1) * ops.transpose(weights), axis=2)


def average_intervals(ranked: Tensor, intervals: Intervals, max_count: Size) -> Tensor:
    """Returns `(batch, intervals + 2, channels)` means of `(batch, ranks + 2, channels)` values.

    Both end with the rows of `ranking.append_extremes`. `max_count` bounds `intervals.count`.
    """
    start, count, head, tail = intervals
    _, zero_row, channels = ops.shape(ranked)
    interval_count, grid_size = count.shape[1], max_size(max_count, 1)
    rows = append_zero_row(ranked * _OVERFLOW_GUARD)

    # The whole ranks repeat as often as fits, which fills more than half of the grid.
    period = ops.maximum(count, 1)
    filled = grid_size - grid_size % period
    slots = make_range(grid_size)
    indices = ops.expand_dims(start, 2) + slots % ops.expand_dims(period, 2)
    indices = ops.where(
        slots < ops.expand_dims(filled * ops.minimum(count, 1), 2), indices, zero_row
    )
    grid = take_rows(rows, reshape_batch(indices, count, interval_count * grid_size))
    whole_means = ops.mean(reshape_batch(grid, rows, interval_count, grid_size, channels), axis=2)
    whole = divmod_product(ONE - head - tail, grid_size, filled)[0]

    # Three terms for each interval. Two more intervals, of one extreme each, fix the int8 ranges.
    zeros = ops.zeros_like(count[:, :1])

    def append_columns(columns: Tensor, first: Size, second: Size) -> list[Tensor]:
        return [columns, zeros + first, zeros + second]

    indices = [
        *append_columns(ops.where(head > 0, start - 1, zero_row), zero_row - 2, zero_row - 1),
        *append_columns(ops.where(tail > 0, start + count, zero_row), zero_row, zero_row),
    ]
    coefficients = [
        *append_columns(head, ONE, ONE),
        *append_columns(tail, _MAX_COEFFICIENT, 0),
        *append_columns(whole, 0, 0),
    ]
    terms = [take_rows(rows, ops.concatenate(indices, axis=1)), whole_means]
    terms = ops.pad(ops.concatenate(terms, axis=1), [(0, 0), (0, 2), (0, 0)])
    # Each product in two halves, which cannot reuse the buffer of `terms`: see `double_values`.
    factors = ops.cast(ops.concatenate(coefficients * 2, axis=1), "float32")
    factors = reshape_batch(
        factors / (2 * ONE * _OVERFLOW_GUARD), count, 2, 3 * (interval_count + 2), 1
    )
    products = ops.expand_dims(terms, 1) * factors
    return ops.sum(reshape_batch(products, rows, 6, interval_count + 2, channels), axis=1)
