"""`ordpool bench`: times each kind of window against max pooling, on this machine's CPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ordpool_keras.diagnostics.baseline import describe_backend
from ordpool_keras.diagnostics.memory import measure_extra_bytes
from ordpool_keras.diagnostics.table import format_milliseconds, print_header, print_row
from ordpool_keras.diagnostics.timing import time_interleaved
from ordpool_keras.diagnostics.workloads import Workload, select_workloads
from ordpool_keras.native import kernel_status

HEADINGS = ("Window and input", "Time", "Copy", "Baseline", "Its time", "Ratio", "Extra memory")
_WINDOW_2, _WINDOW_3 = Workload((32, 56, 56, 64), 2), Workload((32, 28, 28, 64), 3, 1, "same")
# Another layout, dtype or channel count is timed against its reference workload.
_REFERENCE_WORKLOADS = {
    variant: reference
    for reference in (_WINDOW_2, _WINDOW_3)
    for variant in (
        replace(reference, data_format="channels_first"),
        replace(reference, dtype="float16"),
        replace(reference, dtype="bfloat16"),
        replace(reference, shape=(*reference.shape[:-1], 67)),
    )
}
_GLOBAL_SHAPES = [(64, 7, 7, 2048), (32, 512, 768), (1, 200_000, 64)]
WORKLOADS = [
    Workload((800, 28, 28, 24), 2),
    _WINDOW_2,
    Workload((1, 1024, 1024, 16), 2),
    Workload((32, 224, 224, 3), 2),
    *(Workload((64, 2000, 64), size) for size in (2, 3)),
    Workload((8, 32, 32, 32, 32), 2),
    Workload((800, 28, 28, 24), 2, relu=True),
    replace(_WINDOW_2, relu=True),
    Workload((16, 113, 113, 64), 3, 2, "same", relu=True),
    Workload((16, 113, 113, 64), 3, 2, "same"),
    Workload((32, 224, 224, 3), 3, 2, "same"),
    _WINDOW_3,
    Workload((20, 35, 35, 288), 3, 1, "same"),
    Workload((64, 14, 14, 512), 3, 1, "same"),
    Workload((8, 112, 112, 32), 3, 1),
    Workload((8, 28, 28, 64), 5, 1, "same"),
    Workload((8, 56, 56, 64), 7, 2, "same"),
    Workload((8, 20, 20, 128), 9, 1, "same"),
    *(Workload(shape, top_k=True) for shape in _GLOBAL_SHAPES),
    Workload((32, 512, 768), top_k=True, masked=0.5),
    *(Workload(shape, num_ranks=16) for shape in _GLOBAL_SHAPES),
    Workload((64, 7, 7, 512)),
    Workload((16, 40, 40, 64)),
    *_REFERENCE_WORKLOADS,
]


def measure_workload(workload: Workload, time_calls: Callable = time_interleaved) -> dict[str, Any]:
    """Returns times in seconds, and the kernel's extra memory as a fraction of the input size."""
    reference, library = _REFERENCE_WORKLOADS.get(workload), kernel_status().library
    steps = {str(reference): reference.create_step()} if reference else workload.create_max_steps()
    steps |= {"actual": workload.create_step(), "copy": workload.create_copy_step()}
    seconds = time_calls(steps)
    memory = measure_extra_bytes(library, workload) / workload.input_bytes if library else None
    values = {"actual": seconds.pop("actual"), "copy": seconds.pop("copy")}
    return values | {"baselines": seconds, "memory": memory}


def format_rows(
    workload: object, actual: float, copy: float, baselines: dict[str, float], memory: float | None
) -> Iterator[list[str]]:
    """Yields the cells under `HEADINGS` for each baseline of a `measure_workload` result."""
    for name, seconds in baselines.items():
        times = [format_milliseconds(time) for time in (actual, copy, seconds)]
        memory_cell = "" if memory is None else f"{memory:.1%}"
        yield [str(workload), *times[:2], name, times[2], f"{actual / seconds:.2f}", memory_cell]


def run(only: str = "") -> None:
    workloads = select_workloads(WORKLOADS, only)
    print(f"Kernel: {kernel_status()}")
    print(f"Baseline: Keras' max pooling on {describe_backend()}")
    print("Forward + backward, median ms.\n")
    print_header(*HEADINGS)
    for workload in workloads:
        for cells in format_rows(workload, **measure_workload(workload)):
            print_row(*cells)
