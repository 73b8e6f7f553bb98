"""Resamples `K` weights for windows that hold another number of valid values.

`counts` is a tensor or, so that little is left to trace and to fold, a NumPy array.
"""

from typing import Any

import numpy as np
from keras import ops

from ordpool_keras.portable.arithmetic import get_array_module, make_range_like, take
from ordpool_keras.portable.counting import divmod_product
from ordpool_keras.sizes import are_known
from ordpool_keras.tensors import Tensor


def resample_weights(weights: Tensor, counts: Any, length: Any) -> Tensor:
    """From `(channels, K)` weights and `(m,)` counts, `(m, length, channels)` weights by rank.

    Ranks from the count onwards get zero.
    """
    counts = get_array_module(counts).expand_dims(counts, 1)
    cells = ops.expand_dims(ops.transpose(weights), 0)
    return _rebin(cells, 0, int(weights.shape[1]), counts, length, counts)


def resample_gradient(rank_grads: Tensor, counts: Any, ranks: int) -> Tensor:
    """The transpose of `resample_weights`: from `(m, length, channels)` to `(channels, ranks)`."""
    samples, length, _ = ops.shape(rank_grads)
    array_ops = get_array_module(counts)
    starts = array_ops.expand_dims(make_range_like(counts, samples) * (length + 1), 1)
    counts = array_ops.expand_dims(counts, 1)
    return ops.transpose(ops.sum(_rebin(rank_grads, starts, counts, ranks, ranks, counts), axis=0))


def _rebin(
    cells: Tensor, starts: Any, source: Any, target: Any, length: Any, counts: Any
) -> Tensor:
    """`Resample` of core/resample.h for every row and target cell. `starts` says where rows begin.

    The two partly covered cells are added apart from the running sum, whose rounding error would
    otherwise swamp the small weights of a large window.
    """
    array_ops = get_array_module(counts)
    edges = array_ops.expand_dims(make_range_like(counts, length + 1), 0)
    edges, counts = array_ops.minimum(edges, target), array_ops.maximum(counts, 1)
    target = target if are_known(target) else counts
    cell, offset = divmod_product(edges, source, target)
    first, last = cell[:, :-1], cell[:, 1:]
    spans_cells = first < last
    head = array_ops.where(spans_cells, target, offset[:, 1:]) - offset[:, :-1]
    tail = array_ops.where(spans_cells, offset[:, 1:], 0)
    cells = ops.pad(cells, [(0, 0), (0, 1), (0, 0)])
    rows, width, channels = ops.shape(cells)

    def gather(values: Tensor, index: Any) -> Tensor:
        return take(ops.reshape(values, (rows * width, channels)), starts + index, 0)

    def get_fraction(overlap: Any) -> Tensor:
        return ops.expand_dims(ops.cast(overlap, cells.dtype) / ops.cast(counts, cells.dtype), 2)

    rebinned = gather(cells, first) * get_fraction(head) + gather(cells, last) * get_fraction(tail)
    if array_ops is np and (last - first < 2).all():
        return rebinned
    sums = ops.cumsum(cells, axis=1)
    between = gather(sums, array_ops.maximum(last - 1, first)) - gather(sums, first)
    return rebinned + between * get_fraction(target)
