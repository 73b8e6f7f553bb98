"""Interleaved timing, which cancels drift in the machine's speed."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping

_MIN_ROUND_COUNT = 3
_SLICE_SECONDS = 0.03


def time_interleaved(
    calls: Mapping[str, Callable[[], object]], seconds: float = 1
) -> dict[str, float]:
    """Returns each call's median seconds, after a warm-up, over round-robin time slices."""
    for call in calls.values():
        call()
    samples: dict[str, list[float]] = {name: [] for name in calls}
    round_count, deadline = 0, time.perf_counter() + seconds
    while round_count < _MIN_ROUND_COUNT or time.perf_counter() < deadline:
        round_count += 1
        for name, call in calls.items():
            slice_end = time.perf_counter() + _SLICE_SECONDS
            samples[name].append(timeit.timeit(call, number=1))
            while time.perf_counter() < slice_end:
                samples[name].append(timeit.timeit(call, number=1))
    return {name: statistics.median(times) for name, times in samples.items()}
