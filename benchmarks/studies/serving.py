"""`export_model`'s files against the same networks with max pooling, at batch 1 on one thread."""

import functools
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

import ordpool_keras as opk
from benchmarks import litert
from benchmarks.report import format_ratios, pivot_cells
from benchmarks.runner import Study, create_grid
from benchmarks.studies import served
from benchmarks.studies.evidence import networks
from ordpool_keras.diagnostics.workloads import Workload
from ordpool_keras.export.runtimes import load_runner

ONNX, FLOAT32, INT8 = RUNTIMES = "ONNX Runtime", "LiteRT float32", "LiteRT int8"


def build_evidence_networks(build, shape):
    return [build(pooling, shape, 10) for pooling in ("max", "top-k")]


def build_swapped_networks(original):
    return [original, opk.models.swap_pooling(original)]


def build_mnist_networks(shape):
    return [opk.models.opn_cnn(shape, pooling=pooling) for pooling in ("max", "ordinal")]


def build_keyword_networks(shape):
    """Depthwise-separable convolutions on a spectrogram, with overlapping windows."""
    stem = (
        layers.Conv2D(64, (10, 4), 2, "same", activation="relu"),
        layers.MaxPooling2D(3, 2, "same"),
    )
    blocks = [layers.SeparableConv2D(64, 3, padding="same", activation="relu") for _ in range(4)]
    head = layers.GlobalMaxPooling2D(), layers.Dense(12)
    return build_swapped_networks(keras.Sequential([keras.Input(shape), *stem, *blocks, *head]))


def build_audio_networks(shape):
    return build_swapped_networks(networks.build_signal_model(48, 3, "built-in mean", shape, 10))


def bind_evidence_networks(build, *arguments):
    return functools.partial(build_evidence_networks, functools.partial(build, *arguments))


# By name: a sample's shape, and the function from it to the baseline and the model.
MODELS = {
    "CIFAR-10, width 1": ((32, 32, 3), bind_evidence_networks(networks.build_image_model, 1)),
    "CIFAR-10, width 4": ((32, 32, 3), bind_evidence_networks(networks.build_image_model, 4)),
    "ESC-10": ((216, 40), bind_evidence_networks(networks.build_signal_model, 48, 3)),
    "ESC-10, swapped": ((216, 40), build_audio_networks),
    "Text, masked": ((40,), bind_evidence_networks(networks.build_text_model, 8000)),
    "`opn_cnn`": ((28, 28, 1), build_mnist_networks),
    "Keyword spotting, swapped": ((49, 10, 1), build_keyword_networks),
    "2×2 layer alone": ((56, 56, 64), lambda x: served.build_single_layers(Workload((1, *x), 2))),
    "ResNet50, swapped": ((224, 224, 3), lambda shape: served.build_resnets()),
}


def export_with_keras(model, path, runtime, samples):
    if runtime == ONNX:
        model(samples[:1])
        return model.export(path, "onnx", verbose=False)
    with tempfile.TemporaryDirectory() as directory:
        model.export(directory, verbose=False)
        path.write_bytes(
            litert.convert_model(Path(directory), samples if runtime == INT8 else None)
        )


def write_files(paths, name, runtime, samples):
    baseline, model = MODELS[name][1](samples.shape[1:])
    for weight in model.weights:  # As after training, each channel has its own weights.
        if weight.name == "rank_weights":
            weight.assign(weight * keras.random.uniform(weight.shape, 0.9, 1.1))
    export_with_keras(baseline, paths["baseline"], runtime, samples)
    export_with_keras(model, paths["keras"], runtime, samples)
    format, batches = (
        "onnx" if runtime == ONNX else "litert",
        [samples] if runtime == INT8 else None,
    )
    opk.export.export_model(model, paths["builtin"], format, batches)


def load_call(path, runtime, x, use_plugin=False):
    if runtime == ONNX:
        return functools.partial(load_runner(path, "onnx", use_plugin), [x])
    from ai_edge_litert.interpreter import load_delegate

    delegates = [load_delegate(str(opk.export.build_plugin("litert")))] if use_plugin else []
    return litert.create_interpreter(path.read_bytes(), x, experimental_delegates=delegates).invoke


def measure_files(context, model, runtime):
    """Reuses the files in `--out`, so that a second run only times them."""
    shape, random = (8, *MODELS[model][0]), np.random.default_rng(0)
    is_text = len(shape) == 2
    samples = (
        random.integers(99, size=shape, dtype="int32")
        if is_text
        else random.normal(size=shape).astype("float32")
    )
    (directory := context.output_directory / model / runtime).mkdir(parents=True, exist_ok=True)
    suffix = "onnx" if runtime == ONNX else "tflite"
    paths = {name: directory / f"{name}.{suffix}" for name in ("baseline", "keras", "builtin")}
    if not paths["builtin"].exists():
        write_files(paths, model, runtime, samples)
    calls = {name: load_call(path, runtime, samples[:1]) for name, path in paths.items()}
    calls["plugin"] = load_call(paths["builtin"], runtime, samples[:1], use_plugin=True)
    sizes = {f"{name}_bytes": path.stat().st_size for name, path in paths.items()}
    return context.time_calls(calls, 20 if model.startswith("ResNet") else 2) | sizes


def format_latencies(runs):
    builtin, plugin = (format_ratios(times, runs.baseline) for times in (runs.builtin, runs.plugin))
    cells = builtin + " → **" + plugin + "** (" + (runs.plugin * 1e6).map("{:,.0f}".format) + ")"
    return pivot_cells({"Network": runs.model}, runs.runtime, cells).fillna("–")


def format_builtin_ratios(runs):
    cells = format_ratios(runs.builtin, runs.keras)
    return pivot_cells({"Network": runs.model}, runs.runtime, cells).fillna("–")


def format_sizes(runs):
    sizes = [runs[f"{name}_bytes"] / 1000 for name in ("baseline", "keras", "builtin")]
    baseline, with_keras, builtin = (size.map("{:,.0f}".format) for size in sizes)
    cells = baseline + " / " + with_keras + " / **" + builtin + "**"
    return pivot_cells({"Network": runs.model}, runs.runtime, cells).fillna("–")


CASES = [
    case
    for case in create_grid(model=MODELS, runtime=RUNTIMES)
    if case["runtime"] != INT8 or case["model"] not in ("2×2 layer alone", "ResNet50, swapped")
]
TABLES = {"latency": format_latencies, "builtin": format_builtin_ratios, "sizes": format_sizes}
STUDIES = [Study("serving", CASES, measure_files, TABLES, variables=served.VARIABLES)]
