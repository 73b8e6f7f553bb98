"""Times forward plus backward on a GPU: the kernel, its bandwidth bound and two baselines."""

import functools
import math
import timeit
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras

from ordpool_keras import portable
from ordpool_keras.diagnostics.steps import Step
from ordpool_keras.diagnostics.table import format_milliseconds, print_header, print_row
from ordpool_keras.diagnostics.timing import time_interleaved
from ordpool_keras.diagnostics.workloads import Workload

# Eight times an H100's L2 cache.
MAX_INPUT_BYTES = 400 * 2**20
# Workloads with a batch of one, and the fraction of the input size at which built-in ops still fit.
_SIZE_FRACTIONS = {
    Workload((1, 112, 112, 64), 2): 1,
    Workload((1, 112, 112, 64), 2, relu=True): 1,
    Workload((1, 28, 28, 24), 2): 1,
    Workload((1, 56, 56, 128), 2, data_format="channels_first"): 1,
    Workload((1, 224, 224, 3), 2): 1,
    Workload((1, 112, 112, 64), 3, 2, "same"): 1,
    Workload((1, 28, 28, 256), 3, 1, "same"): 1 / 4,
    Workload((1, 56, 56, 128), 5, 2, "same"): 1 / 4,
    Workload((1, 7, 7, 512)): 1 / 2,
    Workload((1, 32, 32, 64)): 1 / 2,
    Workload((1, 128, 128, 32)): 1 / 2,
    Workload((1, 7, 7, 2048), top_k=True): 1 / 2,
    Workload((1, 512, 768), top_k=True): 1 / 2,
    Workload((1, 50_000, 512), top_k=True): 1 / 8,
    Workload((1, 512, 768), num_ranks=16): 1 / 2,
    Workload((1, 50_000, 512), num_ranks=16): 1 / 8,
}
WORKLOADS = [
    replace(workload, dtype=dtype)
    for workload in _SIZE_FRACTIONS
    for dtype in ("float32", "float16")
]
HEADINGS = ("Window and input", "Bound", "Kernel", "Max pooling", "Built-in ops")


def scale_batch(workload: Workload, memory_bytes: int) -> Workload:
    """Returns one of `WORKLOADS` with a batch size that suits a GPU with `memory_bytes`."""
    fraction = _SIZE_FRACTIONS[replace(workload, dtype="float32")]
    input_bytes = min(MAX_INPUT_BYTES, memory_bytes // 160) * fraction
    batch_size = math.ceil(input_bytes / workload.input_bytes)
    return replace(workload, shape=(batch_size, *workload.shape[1:]))


def uses_xla() -> bool:
    """As Keras' `fit` does where there is a GPU."""
    return keras.backend.backend() != "torch"


def print_benchmark(memory_bytes: int, copy_bytes_per_second: float) -> None:
    print("Forward + backward in ms. The bound is the minimum traffic at copy bandwidth.\n")
    print_header(*HEADINGS)
    for unscaled in WORKLOADS:
        workload = scale_batch(unscaled, memory_bytes)
        max_steps = workload.create_max_steps(uses_xla())
        builtin_steps = {"portable": workload.create_pool_step(portable.pool, uses_xla())}
        values = measure_workload(workload, copy_bytes_per_second, max_steps, builtin_steps)
        print_row(*format_row(values))


def measure_workload(
    workload: Workload,
    copy_bytes_per_second: float,
    max_steps: dict[str, Step],
    builtin_steps: dict[str, Step],
) -> dict[str, Any]:
    """Returns the seconds of the bound, of the kernel and of each baseline."""
    steps = {"kernel": workload.create_step(uses_xla())} | max_steps | builtin_steps
    seconds = _time_in_bursts(steps)
    return {
        "scaled_workload": str(workload),
        "bound": workload.min_traffic_bytes / copy_bytes_per_second,
        "kernel": seconds["kernel"],
        "max_pooling": {name: seconds[name] for name in max_steps},
        "builtin_ops": {name: seconds[name] for name in builtin_steps},
    }


def format_row(values: Mapping[str, Any]) -> list[str]:
    """Returns the cells under `HEADINGS`, with the fastest baseline of each kind."""
    cells = [format_milliseconds(values[key]) for key in ("bound", "kernel")]
    for seconds in (values["max_pooling"], values["builtin_ops"]):
        fastest = min(seconds, key=seconds.get)
        cells.append(f"{format_milliseconds(seconds[fastest])} ({fastest})")
    return [values["scaled_workload"], *cells]


def _time_in_bursts(steps: Mapping[str, Step]) -> dict[str, float]:
    """Queues about 20 ms of steps without waiting, as training does, to hide their dispatch."""
    repeats = {
        name: math.ceil(0.02 / min(timeit.repeat(step, repeat=2, number=1)))
        for name, step in steps.items()
    }
    bursts = {name: functools.partial(step, repeats[name]) for name, step in steps.items()}
    return {name: time / repeats[name] for name, time in time_interleaved(bursts, 0).items()}
