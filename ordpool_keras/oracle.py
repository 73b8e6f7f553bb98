"""The reference implementation, in float64 NumPy. Shares no code with the library."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np


class Expected(NamedTuple):
    outputs: np.ndarray
    input_grad: np.ndarray
    weight_grad: np.ndarray


def ordinal_pool(
    inputs: np.ndarray,
    weights: np.ndarray,
    output_grad: np.ndarray | None = None,
    *,
    pool_size: Sequence[int] = (),
    strides: Sequence[int] = (),
    padding: str | Sequence[tuple[int, int]] = "valid",
    data_format: str = "channels_last",
    mask: np.ndarray | None = None,
    relu: bool = False,
) -> Expected:
    """Pools one window at a time; globally if `pool_size` is empty. `output_grad` defaults to 1."""
    channel_axis = 1 if data_format == "channels_first" else -1
    x = np.moveaxis(np.asarray(inputs, np.float64), channel_axis, -1)
    x = np.maximum(x, 0) if relu else x
    w = np.broadcast_to(np.asarray(weights, np.float64), (x.shape[-1], weights.shape[1]))
    if pool_size:
        paddings: Sequence[Any] = (
            [padding] * len(pool_size) if isinstance(padding, str) else padding
        )
        ranges = [
            _get_window_ranges(*axis)
            for axis in zip(x.shape[1:-1], pool_size, strides, paddings, strict=True)
        ]
    else:
        ranges = [[range(size)] for size in x.shape[1:-1]]
    y = np.zeros((len(x), *map(len, ranges), x.shape[-1]))
    dy = np.ones_like(y)
    if output_grad is not None:
        dy = np.moveaxis(np.asarray(output_grad, np.float64), channel_axis, -1).reshape(y.shape)
    dx, dw = np.zeros_like(x), np.zeros(w.shape)
    channels = np.arange(x.shape[-1])

    for output_index in np.ndindex(y.shape[:-1]):
        window = [axis[index] for axis, index in zip(ranges, output_index[1:], strict=True)]
        # Reversed twice, so that the first axis varies fastest.
        positions = [
            (output_index[0], *reverse[::-1]) for reverse in itertools.product(*window[::-1])
        ]
        positions = [position for position in positions if mask is None or mask[position]]
        if not positions:
            continue
        index = np.transpose(positions)
        values = x[tuple(index)]
        order = np.argsort(-values, axis=0, kind="stable")
        ranked = np.take_along_axis(values, order, axis=0)
        resampled = _resample(w.T, len(positions))
        y[output_index] = (resampled * ranked).sum(axis=0)
        dx[(*index[:, order], channels)] += resampled * dy[output_index]
        dw += _resample(ranked * dy[output_index], w.shape[1]).T * (w.shape[1] / len(positions))

    y = np.moveaxis(y, -1, channel_axis) if pool_size else y.reshape(len(x), x.shape[-1])
    dx = np.where(x > 0, dx, 0) if relu else dx
    dw = dw if len(weights) == len(dw) else dw.sum(axis=0, keepdims=True)
    return Expected(y, np.moveaxis(dx, -1, channel_axis), dw)


def top_k_means(
    inputs: np.ndarray,
    output_grad: np.ndarray | None = None,
    *,
    k: Sequence[float] | None = None,
    data_format: str = "channels_last",
    mask: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `(batch, len(k), channels)` means and the gradient of `inputs`."""
    channel_axis = 1 if data_format == "channels_first" else -1
    x = np.moveaxis(np.asarray(inputs, np.float64), channel_axis, -1)
    y, dx = np.zeros((len(x), 4 if k is None else len(k), x.shape[-1])), np.zeros_like(x)
    dy = np.ones_like(y) if output_grad is None else np.asarray(output_grad, np.float64)
    is_valid = np.ones(x.shape[:-1], bool) if mask is None else np.asarray(mask, bool)
    for sample in range(len(x)):
        index = np.nonzero(is_valid[sample].T)[::-1]  # The first axis varies fastest.
        values = x[sample][index]
        if not (n := len(values)):
            continue
        order = np.argsort(-values, axis=0, kind="stable")
        ranked, by_rank = np.take_along_axis(values, order, axis=0), np.zeros_like(values)
        for column, entry in enumerate(k or [round(n ** (thirds / 3)) for thirds in range(4)]):
            count = max(1, float(Fraction(str(abs(entry))) * n))
            count = min(abs(entry), n) if isinstance(entry, int) else count
            coefficients = np.clip(count - np.arange(n), 0, 1)[:: 1 if entry > 0 else -1] / count
            y[sample, column] = coefficients[coefficients > 0] @ ranked[coefficients > 0]
            by_rank += np.outer(coefficients, dy[sample, column])
        y[sample, :, np.isnan(values).any(axis=0)] = np.nan
        dx[sample][(*(axis[order] for axis in index), np.arange(x.shape[-1]))] = by_rank
    return y, np.moveaxis(dx, -1, channel_axis)


def k_max_pool(
    inputs: np.ndarray,
    output_grad: np.ndarray | None = None,
    *,
    k: int,
    preserve_order: bool = False,
    mask: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `(batch, abs(k), channels)` values and the gradient of channels-last `inputs`."""
    x = np.asarray(inputs, np.float64)
    y, dx = np.zeros((len(x), abs(k), x.shape[2])), np.zeros_like(x)
    dy = np.ones_like(y) if output_grad is None else np.asarray(output_grad, np.float64)
    is_valid = np.ones(x.shape[:2], bool) if mask is None else np.asarray(mask, bool)
    for sample, channel in np.ndindex(len(x), x.shape[2]):
        sequence, steps = x[sample, :, channel], np.flatnonzero(is_valid[sample])
        ranked = steps[np.argsort(-sequence[steps], kind="stable")]
        selected = ranked[:: 1 if k > 0 else -1][: abs(k)]
        selected = np.sort(selected) if preserve_order else selected
        has_nan = np.isnan(sequence[steps]).any()
        y[sample, : len(selected), channel] = np.nan if has_nan else sequence[selected]
        dx[sample, selected, channel] = dy[sample, : len(selected), channel]
    return y, dx


def _get_window_ranges(
    size: int, window: int, stride: int, padding: str | tuple[int, int]
) -> list[range]:
    before, after = (0, 0) if isinstance(padding, str) else padding
    starts = range(0, size if padding == "same" else before + size + after - window + 1, stride)
    if padding == "same" and starts:
        before = max(starts[-1] + window - size, 0) // 2
    return [range(max(s - before, 0), min(s - before + window, size)) for s in starts]


def _resample(rows: np.ndarray, count: int) -> np.ndarray:
    """Returns Q((i + 1) / count) - Q(i / count), where Q interpolates `cumsum(rows)`."""
    if count == len(rows):
        return rows
    knots, points = np.linspace(0, 1, len(rows) + 1), np.linspace(0, 1, count + 1)
    sums = np.cumsum(np.pad(rows, ((1, 0), (0, 0))), axis=0)
    return np.diff([np.interp(points, knots, column) for column in sums.T], axis=1).T
