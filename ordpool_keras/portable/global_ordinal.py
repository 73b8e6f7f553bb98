"""Global ordinal pooling."""

from typing import Any

import numpy as np
from keras import ops

from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Gradients, Operands
from ordpool_keras.portable import intervals, ranking
from ordpool_keras.portable.arithmetic import fill_masked, reshape_batch, take_by_channel
from ordpool_keras.portable.comparators import MAX_STACK_SIZE, prefers_stack_network, sort_stack
from ordpool_keras.portable.resampling import resample_gradient, resample_weights
from ordpool_keras.sizes import Size, are_known, to_operand
from ordpool_keras.tensors import Tensor


def forward(windows: Windows, operands: Operands) -> Tensor:
    x, weights, mask = operands.inputs, operands.weights, operands.mask
    values, valid = ranking.flatten_positions(x, mask)
    _, length, channels = ops.shape(values)
    counts = _get_counts(weights, length, valid)
    if valid is None and prefers_stack_network(length):
        ranked = reshape_batch(sort_stack(values, length), x, length, channels)
        return ops.sum(ranked * _get_rank_weights(weights, counts, length), axis=1)
    values = fill_masked(values, valid)
    keys = ranking.get_sort_keys(values, valid)
    ranked = ranking.select_largest(keys, length)
    if intervals.prefers_intervals(values, length if valid is None else counts):
        ranked = ranking.append_extremes(ranked, keys)
        pooled = intervals.weigh_ranks(ranked, ops.expand_dims(counts, 1), weights)
    else:
        ranked = fill_masked(ranked, ranking.get_valid_ranks(valid, length))
        pooled = ops.sum(ranked * _get_rank_weights(weights, counts, length), 1, keepdims=True)
    return ranking.restore_nan(pooled, values)[:, 0]


def backward(windows: Windows, operands: Operands, dy: Tensor) -> Gradients:
    x, weights, mask = operands.inputs, operands.weights, operands.mask
    values, valid = ranking.to_tie_order(x, mask)
    length, dy = ops.shape(values)[1], ops.expand_dims(dy, 1)
    positions = ranking.find_top_positions(values, valid, length)
    counts, valid_ranks = (
        _get_counts(weights, length, valid),
        ranking.get_valid_ranks(valid, length),
    )
    by_rank = fill_masked(dy * _get_rank_weights(weights, counts, length), valid_ranks)
    dx = ranking.from_tie_order(ranking.scatter_ranks(by_rank, positions, values), x)
    rank_grads = fill_masked(dy * take_by_channel(values, positions), valid_ranks)
    if counts is None:
        return Gradients(dx, ops.transpose(ops.sum(rank_grads, axis=0)))
    rank_grads = ops.sum(rank_grads, axis=0, keepdims=True) if valid is None else rank_grads
    assert weights is not None
    return Gradients(dx, resample_gradient(rank_grads, counts, int(weights.shape[1])))


def _get_counts(weights: Tensor, length: Size, valid: Tensor | None) -> Any:
    """Returns the number of valid values in each sample, or in all. None if it equals `K`."""
    if valid is not None:
        return ops.reshape(ranking.count_valid(valid), (-1,))
    if are_known(length) and length == weights.shape[1]:
        return None
    is_short = are_known(length) and length <= MAX_STACK_SIZE
    return (np if is_short else ops).ones((1,), "int32") * to_operand(length)


def _get_rank_weights(weights: Tensor, counts: Any, length: Size) -> Tensor:
    return ops.transpose(weights) if counts is None else resample_weights(weights, counts, length)
