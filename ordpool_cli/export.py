"""`ordpool export`: converts a model, checks it against Keras, and times it."""

import argparse
import functools
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from .experiments import DATA_OPTIONS

CALIBRATION_SIZE = 200  # samples
CHECK_SIZE = 20  # batches
UNKNOWN_SIZE = 64  # of a random input, along an axis whose size the model does not declare
FLOAT_TOLERANCE = 1e-3  # as a fraction of the largest output

type Batches = list[list[Any]]  # Each batch is a list of arrays, in the order of `model.inputs`.


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "export",
        help="write a LiteRT or ONNX file, and time it with and without the plug-in",
        description="Converts a model, compares its outputs with Keras', and prints the file's "
        "size and latency. A float32 file is written only if the outputs agree.",
    )
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a .keras file or a run directory")
    add("--format", required=True, choices=("litert", "onnx"))
    add("--out", required=True, type=Path, metavar="FILE", help="the file to write")
    add(
        "--int8",
        action="store_true",
        help="quantize a LiteRT file, with float32 inputs and outputs",
    )
    add(
        "--dataset",
        metavar="NAME_OR_PATH",
        help="as for `ordpool train`; its unscaled training samples calibrate and check the file "
        "(default: with --int8 the run's data set, otherwise random inputs)",
    )
    data_group = parser.add_argument_group("data")
    for name, arguments in DATA_OPTIONS.items():
        data_group.add_argument(f"--{name.replace('_', '-')}", **arguments)
    parser.set_defaults(run=_export)


def _export(args: argparse.Namespace) -> None:
    source = args.model / "model.keras" if args.model.is_dir() else args.model
    _check_arguments(args, source)
    os.environ["KERAS_BACKEND"] = "tensorflow"  # A `.keras` file loads on any backend.
    import keras

    from ordpool_keras.export import export_model

    try:
        model = keras.saving.load_model(source, compile=False)
    except TypeError as error:
        raise ValueError(
            "The model has a class that is not registered. Import it in Python and call "
            f"`export.export_model`. Received: model={source}"
        ) from error
    if not getattr(model, "inputs", None):
        raise ValueError(
            "The model has no `keras.Input`. Call `export.export_model` with `input_signature`. "
            f"Received: model={source}"
        )
    uses_dataset = args.int8 or args.dataset
    batches = _load_batches(args, model) if uses_dataset else _draw_batches(model)
    with tempfile.TemporaryDirectory(dir=args.out.parent) as directory:
        path = Path(directory, args.out.name)
        export_model(model, path, args.format, batches if args.int8 else None)
        lines = _evaluate_file(path, args, model, batches[:CHECK_SIZE])
        path.replace(args.out)
    precision, size = "int8" if args.int8 else "float32", args.out.stat().st_size
    print(f"Wrote {args.out}: {precision}, {size / 1000:,.1f} kB", *lines, sep="\n")


def _check_arguments(args: argparse.Namespace, source: Path) -> None:
    if not source.is_file():
        raise FileNotFoundError(f"There is no model file. Received: model={source}")
    if args.int8 and args.format != "litert":
        raise ValueError(f"`--int8` requires `--format litert`. Received: format={args.format}")
    is_special = args.out.exists() and (not args.out.is_file() or args.out.samefile(source))
    if is_special or not args.out.parent.is_dir():
        raise ValueError(
            "`--out` must name a regular file other than the model, in an existing directory. "
            f"Received: out={args.out}"
        )


def _draw_batches(model: Any) -> Batches:
    import numpy as np

    random = np.random.default_rng(0)

    def draw_array(x: Any) -> np.ndarray:
        shape = [x.shape[0] or 1, *(size or UNKNOWN_SIZE for size in x.shape[1:])]
        # As a token or a mask, 1 is always valid.
        return (random.normal(size=shape) if "float" in x.dtype else np.ones(shape)).astype(x.dtype)

    return [list(map(draw_array, model.inputs)) for _ in range(CHECK_SIZE)]


def _load_batches(args: argparse.Namespace, model: Any) -> Batches:
    import numpy as np

    from ordpool_keras.experiments import load_dataset
    from ordpool_keras.experiments.inputs import InputSpec, convert_inputs
    from ordpool_keras.experiments.reporting import read_results

    options = {
        name: value for name in DATA_OPTIONS if (value := getattr(args, name)) or value == []
    }
    if args.dataset:
        options["source"] = args.dataset
    elif args.model.is_dir():
        options = (read_results(args.model)["dataset"].get("load_arguments") or {}) | options
    if "source" not in options:
        raise ValueError(
            "`--int8` requires `--dataset`, unless the model is a run that records its data set. "
            f"Received: model={args.model}"
        )
    dataset = load_dataset(**options)
    split, shapes = dataset.train, dataset.input_shapes
    specs = [
        InputSpec(tuple(x.shape[1:]), x.dtype, absent_length=UNKNOWN_SIZE) for x in model.inputs
    ]
    specs = specs[: len(shapes)]  # With several inputs, the last holds the `present` flags.
    if len(model.inputs) != len(shapes) + (len(shapes) > 1) or not all(map(_fits, specs, shapes)):
        raise ValueError(
            f"The samples must fit the model's inputs, {[x.shape[1:] for x in model.inputs]}; see "
            f"`--image-size` and `--sequences`. Received: shapes={shapes}"
        )
    specs = [
        spec._replace(shape=shape) if None in spec.shape else spec
        for spec, shape in zip(specs, shapes, strict=True)
    ]
    batch_size = model.inputs[0].shape[0] or 1
    indices = np.random.default_rng(0).permutation(len(split))[:CALIBRATION_SIZE]
    rows = np.resize(indices, (-(-len(indices) // batch_size), batch_size))
    return [convert_inputs(split.get_batch(row), specs) for row in rows]


def _fits(spec: Any, shape: tuple[int | None, ...]) -> bool:
    """Axes of size 1 may differ, as a data set gives its samples a channel axis."""
    declared, actual = ([size for size in sizes if size != 1] for sizes in (spec.shape, shape))
    return len(declared) == len(actual) and all(
        size in (None, other) for size, other in zip(declared, actual, strict=True)
    )


def _evaluate_file(path: Path, args: argparse.Namespace, model: Any, batches: Batches) -> list[str]:
    """Returns the lines of the report. Raises if a float32 file differs from Keras."""
    import keras
    import numpy as np

    from ordpool_keras.diagnostics.timing import time_interleaved
    from ordpool_keras.export import build_plugin
    from ordpool_keras.export.runtimes import load_runner
    from ordpool_keras.export.signature import get_input_signature

    runners = {"Without the plug-in": load_runner(path, args.format, use_plugin=False)}
    try:
        plugin = build_plugin(args.format)
        runners["With the plug-in"] = load_runner(path, args.format, use_plugin=True)
    except OSError as failure:
        plugin = None
        print(f"ordpool: the plug-in is unavailable: {failure}", file=sys.stderr)
    signature = get_input_signature(model, None)
    expected = [
        np.asarray(output, "float64")
        for batch in batches
        for output in keras.tree.flatten(model(*keras.tree.pack_sequence_as(signature, batch)))
    ]
    magnitude = max(np.abs(x[np.isfinite(x)]).max(initial=np.finfo(float).tiny) for x in expected)
    seconds = time_interleaved(
        {k: functools.partial(run, batches[0]) for k, run in runners.items()}
    )
    lines = [f"Input shapes {[x.shape for x in batches[0]]}, one thread:"]
    for name, run in runners.items():
        actual = [output for batch in batches for output in run(batch)]
        error = max(map(_compute_error, actual, expected)) / magnitude
        if not args.int8 and error > FLOAT_TOLERANCE:
            raise ValueError(
                f"{name}, the outputs differ from Keras' by more than {FLOAT_TOLERANCE} of the "
                f"largest output, so {args.out} was not written. Received: error={error:.3g}"
            )
        latency = f"{seconds[name] * 1e6:,.1f} µs"
        lines.append(f"  {name + ':':21}{latency:>12}, error {error:.1e} of Keras' largest output")
    return [*lines, f"The plug-in is {plugin}"] if plugin else lines


def _compute_error(actual: Any, expected: Any) -> float:
    """The largest absolute difference. It is infinite if a shape, NaN or infinity differs."""
    import numpy as np

    if actual.shape != expected.shape:
        return np.inf
    differs = ~np.isclose(actual, expected, rtol=0, atol=0, equal_nan=True)
    errors = np.abs(actual[differs] - expected[differs])
    return float(np.where(np.isnan(errors), np.inf, errors).max(initial=0))
