"""Measures the memory that the CPU kernel allocates besides its operands and results."""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from keras import ops

from ordpool_keras.diagnostics.workloads import Workload
from ordpool_keras.native import c_api

_ALIGNMENT = 64


def measure_extra_bytes(library_path: Path, workload: Workload) -> int:
    """Returns the residual's size plus the peak scratch memory of both passes on all cores."""
    library, spec = c_api.Library(library_path), workload.windows.spec
    blocks: dict[int, np.ndarray] = {}
    size_deltas = [0]

    def allocate(context: None, size: int) -> int:
        block = np.empty(size + _ALIGNMENT, np.uint8)
        address = -(-block.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        blocks[address] = block
        size_deltas.append(size)
        return address

    def release(context: None, address: int, size: int) -> None:
        del blocks[address]
        size_deltas.append(-size)

    @c_api.ParallelFor
    def parallel_for(context: None, count: int, task: Callable[[int], None], argument: int) -> None:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(task, [argument] * count))

    x = ops.convert_to_numpy(workload.create_inputs())
    y = np.zeros([size or 0 for size in workload.windows.compute_output_shape(x.shape)], x.dtype)
    arrays = {"input": x, "input_grad": np.empty_like(x), "output": y, "output_grad": y}
    for weights in map(ops.convert_to_numpy, workload.create_weights()):
        arrays |= {"weights": weights, "weight_grad": np.empty_like(weights)}
    if workload.masked:
        arrays["mask"] = ops.convert_to_numpy(workload.create_mask())
    buffers = c_api.Buffers.from_arrays(**arrays)
    size = library.get_residual_bytes(spec, buffers, c_api.Device.CPU)
    buffers.residual = c_api.Tensor.create("uint8", [size], allocate(None, size))
    runtime = c_api.Runtime(
        device=c_api.Device.CPU,
        threads=os.cpu_count(),
        parallel_for=parallel_for,
        allocate=c_api.Allocate(allocate),
        release=c_api.Release(release),
    )
    library.run_forward(spec, buffers, runtime)
    library.run_backward(spec, buffers, runtime)
    return max(itertools.accumulate(size_deltas))
