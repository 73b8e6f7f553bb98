"""Rank pooling in built-in ops: the portable path, and the two usual hand-written forms.

The hand-written forms take channels last and no mask, and use automatic differentiation. They pad
with zeros and ignore the rule for ties, which only makes them faster.
"""

import itertools
import math

import keras
from keras import ops

from ordpool_keras import portable
from ordpool_keras.diagnostics.steps import Step
from ordpool_keras.diagnostics.workloads import Workload
from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Operands
from ordpool_keras.portable.comparators import iter_merge_exchange
from ordpool_keras.tensors import Tensor

# This backend's values of `jit_compile`, each with the suffix of a baseline's name.
MODES = {"tensorflow": {False: "", True: ", XLA"}, "jax": {True: ", XLA"}}.get(
    keras.backend.backend(), {False: ""}
)


def create_builtin_steps(workload: Workload, max_compiled_network_size: int = 9) -> dict[str, Step]:
    """Returns each baseline that supports `workload`. XLA compiles large networks slowly."""
    is_plain = not (workload.windows.channels_first or workload.masked or workload.relu)
    size = math.prod(workload.windows.pool_size or workload.shape[1:-1])
    steps = {}
    for jit_compile, mode in MODES.items():
        pools = {"portable": portable.pool}
        if is_plain:
            pools["top_k"] = pool_top_k_means if workload.top_k else pool_with_top_k
        max_network_size = max_compiled_network_size if jit_compile else 49
        if is_plain and size <= max_network_size and not (workload.top_k or workload.num_ranks):
            pools["network"] = pool_with_network
        steps |= {
            name + mode: workload.create_pool_step(pool, jit_compile)
            for name, pool in pools.items()
        }
    return steps


def pool_with_top_k(windows: Windows, operands: Operands) -> Tensor:
    """The formulation of the paper's code: stack the window's slices and sort them."""
    x, weights = operands.inputs, ops.cast(operands.weights, operands.inputs.dtype)
    values = _flatten(x) if windows.is_global else ops.stack(_slice_windows(windows, x), -1)
    size, count = values.shape[-1], weights.shape[1]
    if count != size:
        weights = ops.take(weights, ops.arange(size) * count // size, axis=1) * (count / size)
    return ops.sum(ops.top_k(values, size)[0] * weights, axis=-1)


def pool_top_k_means(windows: Windows, operands: Operands) -> Tensor:
    """Computes the four default means from one `top_k` of minimal length."""
    planes = _flatten(operands.inputs)
    counts = [round(planes.shape[-1] ** (thirds / 3)) for thirds in range(3)]
    largest, _ = ops.top_k(planes, counts[-1])
    groups = [*(largest[..., :count] for count in counts), planes]
    return ops.stack([ops.mean(group, axis=-1) for group in groups], axis=1)


def pool_with_network(windows: Windows, operands: Operands) -> Tensor:
    x, weights = operands.inputs, ops.cast(operands.weights, operands.inputs.dtype)
    values = ops.unstack(_flatten(x), axis=2) if windows.is_global else _slice_windows(windows, x)
    for i, j in iter_merge_exchange(len(values)):
        values[i], values[j] = ops.maximum(values[i], values[j]), ops.minimum(values[i], values[j])
    return sum(value * weights[:, rank] for rank, value in enumerate(values))


def _flatten(x: Tensor) -> Tensor:
    return ops.swapaxes(ops.reshape(x, (x.shape[0], -1, x.shape[-1])), 1, 2)


def _slice_windows(windows: Windows, x: Tensor) -> list[Tensor]:
    """Returns one tensor of the output's shape for each position in the window."""
    padding, slices = [], []
    for axis, (window, stride) in enumerate(zip(windows.pool_size, windows.strides, strict=True)):
        size = x.shape[1 + axis]
        last = (windows.count_windows(axis, size) - 1) * stride
        padding_size = max(last + window - size, 0)
        padding.append((padding_size // 2, padding_size - padding_size // 2))
        slices.append([slice(first, first + last + 1, stride) for first in range(window)])
    if any(map(sum, padding)):
        x = ops.pad(x, [(0, 0), *padding, (0, 0)])
    return [x[:, *index] for index in itertools.product(*slices)]
