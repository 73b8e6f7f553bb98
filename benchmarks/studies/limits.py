"""Growth with size, memory over a long run, and indexing past 2**31 elements (needs 15 GB)."""

import resource
from dataclasses import replace

import keras
import numpy as np
from keras import ops

import ordpool_keras as opk
from benchmarks.runner import Study, create_grid, create_timer
from benchmarks.studies.pooling import create_selections
from ordpool_keras.diagnostics.steps import create_gradient_step
from ordpool_keras.diagnostics.workloads import Workload

BATCH_WORKLOADS = [Workload((50, 56, 56, 64), 2), Workload((50, 56, 56, 64), 3, 1, "same")]
BATCH_WORKLOADS.append(Workload((100, 32, 32, 64)))
SEQUENCE_SHAPES = [(32, 100, 64), (32, 1000, 64), (4, 10_000, 64), (1, 100_000, 8)]
GROWTH_CASES = create_grid(workload=BATCH_WORKLOADS, axis=[0])
GROWTH_CASES += create_grid(workload=create_selections(*SEQUENCE_SHAPES), axis=[1])


def create_growth_steps(workload, axis):
    shape = tuple(size * 10 if i == axis else size for i, size in enumerate(workload.shape))
    return {"small": workload.create_step(), "large": replace(workload, shape=shape).create_step()}


def format_growth(runs):
    table = {"Window and input": runs.workload}
    table["Ten times the"] = runs.axis.map({0: "batch", 1: "positions"})
    return table | {"Time": (runs.large / runs.small).map("{:.1f}×".format)}


def measure_peak_memory(context, step_counts):
    """Returns the peak resident MiB after each of `step_counts` steps with changing shapes."""
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Dense(16)])
    model.add(opk.layers.OrdinalPooling2D(3, 2, "same"))
    model.add(opk.layers.GlobalOrdinalPooling2D(8))
    model.compile("adam", "mse")
    rng, peaks = np.random.default_rng(0), []
    for step in range(1, max(step_counts) + 1):
        x = rng.random((*rng.integers(1, [9, 40, 40]), 3), "float32")
        model.train_on_batch(x, np.zeros((len(x), 16), "float32"))
        if step in step_counts:
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    return {"peaks": peaks}


def format_peak_memory(runs):
    return {"Training steps": runs.step_counts[0], "Peak memory, MiB": runs.peaks[0]}


def check_large_tensor(context, data_format, batch_size):
    """All samples are equal, so each must have the output and gradient of a batch of one."""

    def pool(operands, _):
        return opk.ops.ordinal_pool(*operands, [[4.0, 3, 2, 1]], 2, data_format=data_format)

    def compute_samples(x):
        tensors = keras.tree.flatten(create_gradient_step(pool, [x])())
        return [ops.convert_to_numpy(y[i]) for y in tensors for i in (0, len(y) // 2, -1)]

    x = Workload((1, 128, 128, 16), 2, dtype="float16", data_format=data_format).create_inputs()
    actual = compute_samples(ops.broadcast_to(x, (batch_size, *x.shape[1:])))
    np.testing.assert_equal(actual, compute_samples(x))
    return {"element_count": batch_size * 2**18}


LARGE_CASES = create_grid(data_format=["channels_last", "channels_first"], batch_size=[2**13 + 2])
MEMORY_CASES = [{"step_counts": (1000, 10_000)}]
STUDIES = [
    Study("limits.growth", GROWTH_CASES, create_timer(create_growth_steps), format_growth),
    Study("limits.memory", MEMORY_CASES, measure_peak_memory, format_peak_memory),
    Study("limits.large_tensor", LARGE_CASES, check_large_tensor),
]
