"""Forward + backward of one pooling layer on the CPU, against max pooling and built-in ops."""

import timeit
from dataclasses import dataclass, replace

import keras
import numpy as np
from keras import ops

import ordpool_keras as opk
from benchmarks.baselines import MODES, create_builtin_steps
from benchmarks.report import format_ratios
from benchmarks.runner import Study, create_grid, create_timer
from ordpool_keras.diagnostics import bench
from ordpool_keras.diagnostics.steps import create_gradient_step
from ordpool_keras.diagnostics.table import format_milliseconds
from ordpool_keras.diagnostics.workloads import Workload

SELECTIONS = {"Top-k": {"top_k": True}, "16 ranks": {"num_ranks": 16}}
GLOBAL_WORKLOADS = [
    # Inputs of squeeze-and-excite blocks in EfficientNetB0, and the last map of a small network.
    *map(Workload, [(8, 112, 112, 32), (1, 112, 112, 32), (8, 56, 56, 144), (16, 28, 28, 240)]),
    *map(Workload, [(32, 14, 14, 672), (32, 7, 7, 1152), (1, 7, 7, 2048), (100, 8, 8, 32)]),
    *map(Workload, [(32, 128, 384), (8, 4096, 256), (1, 50_000, 512), (12, 3000, 100)]),
    *map(Workload, [(256, 49, 2), (64, 1000, 2), (1, 1_000_000, 2), (1, 1_000_000, 16)]),
    *(Workload(shape, masked=0.1) for shape in [(32, 128, 384), (8, 4096, 256)]),
    *(
        Workload(shape, data_format="channels_first")
        for shape in [(64, 7, 7, 512), (8, 56, 56, 96), (8, 4096, 64)]
    ),
    Workload((8, 56, 56, 96), dtype="bfloat16"),
]
FULL_SORT_SHAPES = [(8, 1000, 64), (32, 32, 32, 64), (8, 56, 56, 96), (8, 112, 112, 32)]
# None of these is a row of `ordpool bench`.
BUILTIN_WORKLOADS = [
    *(Workload(shape, 2) for shape in [(8, 14, 14, 32), (4, 150, 210, 40), (24, 32, 32, 128)]),
    Workload((3, 71, 71, 192), 3, 2),
    Workload((6, 17, 17, 320), 3, 1, "same"),
    Workload((2, 24, 24, 48), 5, 1, "same"),
    Workload((12, 8, 8, 640)),
    Workload((4, 1500, 192), num_ranks=16),
    Workload((4, 1500, 192), top_k=True),
]
K_MAX_CASES = [  # text CNNs, then multiple-instance bags
    {"shape": (50, 40, 100), "k": 3, "preserve_order": False},
    {"shape": (50, 40, 100), "k": 5, "preserve_order": True},
    {"shape": (32, 512, 768), "k": 8, "preserve_order": False},
    {"shape": (32, 1024, 64), "k": 128, "preserve_order": True},
    {"shape": (10, 10_000, 1), "k": 5, "preserve_order": False},
    {"shape": (1, 200_000, 64), "k": -100, "preserve_order": False},
]
# Each transforms normal values of shape (batch, positions, channels).
DISTRIBUTIONS = {
    "normal": lambda x: x,
    "ascending": lambda x: np.sort(x, axis=1),
    "descending": lambda x: -np.sort(x, axis=1),
    "constant": np.ones_like,
    "50% zeros": lambda x: np.maximum(x, 0),
    "99% zeros": lambda x: np.maximum(x - 2.33, 0),
}


@dataclass(frozen=True)
class TransformedWorkload(Workload):
    distribution: str = "normal"

    def create_inputs(self):
        normal = np.random.default_rng(0).standard_normal(self.shape, "float32")
        return ops.convert_to_tensor(DISTRIBUTIONS[self.distribution](normal))


def create_selections(*shapes):
    return [Workload(shape, **options) for shape in shapes for options in SELECTIONS.values()]


def measure_window(context, workload):
    return bench.measure_workload(workload, context.time_calls)


def format_windows(runs):
    rows = [row for run in runs.to_dict("records") for row in bench.format_rows(**run)]
    return dict(zip(bench.HEADINGS, zip(*rows, strict=True), strict=True))


def create_global_steps(workload):
    steps = {name: replace(workload, **x).create_step() for name, x in SELECTIONS.items()}
    return {"copy": workload.create_copy_step(), **workload.create_max_steps(), **steps}


def format_global(runs):
    table = {"Input": runs.workload.str.removeprefix("global ")}
    table |= {x.capitalize(): runs[x].map(format_milliseconds) for x in ("copy", "max pooling")}
    for name in SELECTIONS:
        ratios = format_ratios(runs[name], runs["max pooling"])
        table[name] = runs[name].map(format_milliseconds) + " (" + ratios + ")"
    return table


def create_distribution_steps(workload):
    variants = {x: TransformedWorkload(**vars(workload), distribution=x) for x in DISTRIBUTIONS}
    variants["90% padding"] = replace(variants["normal"], masked=0.9)
    return {name: variant.create_step() for name, variant in variants.items()}


def format_distributions(runs):
    ratios = {name: format_ratios(runs[name], runs.normal) for name in runs.columns[2:]}
    return {"Input": runs.workload, "normal, ms": runs.normal.map(format_milliseconds)} | ratios


def create_k_max_steps(shape, k, preserve_order):
    def select_with_top_k(x):
        rows = ops.transpose(x, (0, 2, 1))
        values, positions = ops.top_k(rows if k > 0 else -rows, abs(k))
        if preserve_order:
            values = ops.take_along_axis(values, ops.argsort(positions), axis=2)
        return ops.transpose(values if k > 0 else -values, (0, 2, 1))

    def create_step(function):
        return create_gradient_step(lambda x, _: function(*x), [Workload(shape).create_inputs()])

    return {
        "k_max": create_step(opk.layers.KMaxPooling1D(k, preserve_order)),
        "max_pooling": create_step(keras.layers.GlobalMaxPooling1D()),
        "top_k": create_step(select_with_top_k),
    }


def format_k_max(runs):
    return {
        "Input": [
            f"{'×'.join(map(str, run.shape))}, k = {run.k}{', in order' * run.preserve_order}"
            for run in runs.itertuples()
        ],
        "Forward + backward, ms": runs.k_max.map(format_milliseconds),
        "Ratio to max pooling": format_ratios(runs.k_max, runs.max_pooling),
        "Ratio to `ops.top_k`": format_ratios(runs.k_max, runs.top_k),
    }


def measure_builtin_ops(context, workload):
    """Hand-written baselines are slow, so only the fastest in a trial is timed further."""
    steps = workload.create_max_steps()
    steps |= {f"kernel{suffix}": workload.create_step(jit) for jit, suffix in MODES.items()}
    baselines = create_builtin_steps(workload)
    steps |= {f"portable{x}": baselines.pop(f"portable{x}") for x in MODES.values()}
    fastest = min(baselines, key=lambda x: min(timeit.repeat(baselines[x], repeat=2, number=1)))
    return context.time_calls(steps | {"hand-written": baselines[fastest]}) | {"fastest": fastest}


def format_builtin_ops(runs):
    seconds = runs.select_dtypes("number")
    table = {"Window and input": runs.workload, **seconds.map(format_milliseconds)}
    table["hand-written"] += " (" + runs.fastest + ")"
    builtin, kernel = (seconds.filter(regex=x).min(axis=1) for x in ("portable|hand", "kernel"))
    return table | {"speed-up": (builtin / kernel).map("{:.1f}×".format)}


STUDIES = [
    Study("pooling.windows", create_grid(workload=bench.WORKLOADS), measure_window, format_windows),
    Study(
        "pooling.full_sort",
        create_grid(workload=map(Workload, FULL_SORT_SHAPES)),
        measure_window,
        format_windows,
    ),
    Study(
        "pooling.global",
        create_grid(workload=GLOBAL_WORKLOADS),
        create_timer(create_global_steps, 0.5),
        format_global,
    ),
    Study(
        "pooling.distributions",
        create_grid(workload=create_selections((32, 128, 384), (4, 20_000, 64))),
        create_timer(create_distribution_steps, 0.5),
        format_distributions,
    ),
    Study("pooling.k_max", K_MAX_CASES, create_timer(create_k_max_steps), format_k_max),
    Study(
        "pooling.builtin_ops",
        create_grid(workload=BUILTIN_WORKLOADS),
        measure_builtin_ops,
        format_builtin_ops,
    ),
]
