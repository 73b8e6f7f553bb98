"""`ordpool train`, `ordpool compare` and `ordpool predict`."""

import argparse
import dataclasses
import itertools
from pathlib import Path
from typing import Any

MODELS = ("opn_cnn", "resnet_ensemble", "googlenet_auxiliary", "darknet_grid", "quadtree_columns")
CHOICES = {
    "pooling": ("standard", "ordinal", "max", "average", "location", "top_k", "gem", "attention"),
    "loss": ("default", "guidebp", "averaged", "independent"),
    "inference": ("mean", "strong"),
    "initialization": ("original", "glorot"),
    "scaling": ("standard", "unit", "none"),
    "class_weight": ("balanced",),
    "monitor": ("accuracy", "balanced_accuracy", "roc_auc", "average_precision", "loss", "last"),
    "output_type": ("logits", "probabilities"),
}
HELP = {
    "pooling": "for your own model: standard (unchanged; the default), ordinal (swapped), or "
    "top_k, gem or attention in place of its global pooling; the papers' networks also take max, "
    "average and location (default for opn_cnn: ordinal)",
    "loss": "the multi-branch objective: %(choices)s; guidebp is the paper's loss",
    "inference": "how the saved model combines its branches: %(choices)s (default: mean)",
    "initialization": "opn_cnn's initial weights: original (default for its full length), glorot",
    "scaling": "standard (mean 0, variance 1), unit (0 to 1) or none (default: standard, unless "
    "your model takes tokens or preprocesses its inputs itself)",
    "class_weight": "balanced gives every class the same total weight in the loss",
    "monitor": "the validation score that selects the epoch to test: %(choices)s (default: "
    "accuracy, or average_precision with --multi-label)",
    "output_type": "what your model returns: logits or probabilities (default: as observed)",
}
COMPARED_OPTIONS = ("model", "pooling", "loss", "inference")  # `compare` takes several values
COLUMN_HELP = "a table's heading or column number for"
DATA_OPTIONS: dict[str, dict[str, Any]] = {
    "image_size": {
        "type": int,
        "nargs": 2,
        "metavar": ("HEIGHT", "WIDTH"),
        "help": "default: arrays unchanged; images at their median size, at most 64",
    },
    "file_column": {
        "nargs": "+",
        "metavar": "COLUMN",
        "help": f"{COLUMN_HELP} file names; several give one model input each",
    },
    "label_column": {
        "nargs": "+",
        "metavar": "COLUMN",
        "help": f"{COLUMN_HELP} labels; several are columns of 0 and 1",
    },
    "group_column": {
        "metavar": "COLUMN",
        "help": f"{COLUMN_HELP} groups, which stay on one side of every split",
    },
    "split_column": {"metavar": "COLUMN", "help": f"{COLUMN_HELP} train, validation and test"},
    "multi_label": {"action": "store_true", "help": "a sample may have any number of labels"},
    "label_separator": {"metavar": "TEXT", "help": "what joins several labels in one column"},
    "sequences": {"action": "store_true", "help": "arrays (n, a, b) are (n, steps, channels)"},
    "image_folder": {"metavar": "DIR", "help": "where a table's files are (default: beside it)"},
    "exclude": {
        "nargs": "*",
        "metavar": "PATTERN",
        "help": "files to skip in directories, such as '*.png'; with no pattern, keeps files that "
        "look like masks",
    },
}


def register(commands: Any) -> None:
    train = commands.add_parser(
        "train",
        help="train and test your own model or one of the papers'",
        description="Trains and tests one model. Repeat the command to resume.",
    )
    _add_options(train, several={})
    train.set_defaults(run=_train)
    compare = commands.add_parser(
        "compare",
        help="compare models, poolings or objectives over seeds, folds and data sets",
        description="Trains every combination of the values given, and compares each with the "
        "first. Given one model alone, it compares standard with ordinal pooling (your own), max "
        "with ordinal pooling (opn_cnn) or averaged logits with the default objective. Repeat the "
        "command to resume.",
    )
    _add_options(compare, several={"nargs": "+", "action": "extend"})
    add = compare.add_argument
    add("--seeds", type=int, metavar="N", help="the number of seeds (default: 3; 1 with --folds)")
    add("--folds", type=int, metavar="K", help="stratified cross-validation, with groups together")
    compare.set_defaults(run=_compare)
    predict = commands.add_parser(
        "predict",
        help="classify new files with a finished run",
        description="Preprocesses the files as the run's data was, and writes a CSV.",
    )
    add = predict.add_argument
    add("directory", metavar="RUN", help="a finished run's directory")
    add("files", nargs="+", metavar="FILE", help="images, array files, directories, or a table")
    add("--exclude", nargs="+", metavar="PATTERN", help="files to skip in directories")
    add("--out", type=Path, metavar="CSV", help="default: standard output")
    predict.set_defaults(run=_predict)


def _add_options(parser: argparse.ArgumentParser, several: dict[str, Any]) -> None:
    add = parser.add_argument
    add(
        "--model",
        required=True,
        help="FILE.py:FUNCTION, a function of (input_shape, num_classes); a .keras file; or one "
        f"of the papers' networks: {', '.join(MODELS)}",
        **several,
    )
    add(
        "--dataset",
        required=True,
        metavar="NAME_OR_PATH",
        help="a table of file names and labels; an .npz file; a directory of class directories, "
        "IDX, UCR or .npz files; 'digits'; or a TensorFlow Datasets name",
        **several,
    )
    add("--out", required=True, metavar="DIR", help="the output directory")
    add("--no-artifacts", action="store_true", help="write no model files or figures")
    add("--quiet", action="store_true", help="print only the results")
    _add_training_options(parser.add_argument_group("training").add_argument, several)
    data_group = parser.add_argument_group("data")
    for name, arguments in DATA_OPTIONS.items():
        data_group.add_argument(f"--{name.replace('_', '-')}", **arguments)


def _add_training_options(add: Any, several: dict[str, Any]) -> None:
    for name, choices in CHOICES.items():
        option, count = f"--{name.replace('_', '-')}", several if name in COMPARED_OPTIONS else {}
        add(option, choices=choices, metavar="NAME", help=HELP[name], **count)
    add("--width", type=float, help="channel multiplier of the multi-branch networks (default: 1)")
    add("--epochs", type=int, help="default: 30, but 45,001 steps for opn_cnn")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="default: at most 32 for your own model, 800 for opn_cnn and 100 for the others",
    )
    add(
        "--learning-rate",
        type=float,
        metavar="RATE",
        help="default: a compiled model's own, else 0.003; 0.08 for opn_cnn; 0.001 for the others",
    )
    add(
        "--validation-fraction",
        type=float,
        metavar="F",
        help="fraction of the training samples that selects the epoch to test (default: 0.2; "
        "1/6 for opn_cnn; 0 for the papers' others, so that training accuracy selects it)",
    )
    add("--seed", type=int, default=0, help=f"the {'first ' if several else ''}seed (default: 0)")


def _train(args: argparse.Namespace) -> None:
    from ordpool_keras import experiments
    from ordpool_keras.experiments.tables import format_run

    settings = _create_settings(vars(args))
    dataset = _load_dataset(args.dataset, args)
    results = experiments.train(dataset, args.out, settings, not args.quiet, not args.no_artifacts)
    print(f"{format_run(results)}\nThe run is in {args.out}")


def _compare(args: argparse.Namespace) -> None:
    from ordpool_keras import experiments

    axes = {name: getattr(args, name) or [None] for name in COMPARED_OPTIONS}
    if all(len(values) == 1 for values in axes.values()):
        name, baseline, alternative = experiments.Settings(args.model[0]).preset.default_comparison
        axes[name] = [baseline, alternative if axes[name][0] in (None, baseline) else axes[name][0]]
    variants = [
        _create_settings(vars(args) | dict(zip(axes, values, strict=True)))
        for values in itertools.product(*axes.values())
    ]
    datasets = [_load_dataset(source, args) for source in args.dataset]
    comparison = experiments.compare(
        datasets, args.out, variants, args.seeds, not args.quiet, not args.no_artifacts, args.folds
    )
    print(f"{comparison}\n\nThe tables and runs are in {args.out}")


def _predict(args: argparse.Namespace) -> None:
    from ordpool_keras import experiments
    from ordpool_keras.experiments import run_directory

    if args.out and args.out.exists():
        names = (run_directory.SETTINGS, *run_directory.OUTPUTS)
        inputs = [*map(Path, args.files), *(Path(args.directory, name) for name in names)]
        if any(path.exists() and path.samefile(args.out) for path in inputs):
            raise ValueError(f"`--out` would overwrite an input file. Received: out={args.out}")
    text = experiments.predict(args.directory, args.files, args.exclude).to_csv()
    if not args.out:
        print(text, end="")
    elif args.out.exists() and not args.out.is_file():  # A pipe or device cannot be replaced.
        args.out.write_text(text, encoding="utf-8")
    else:
        run_directory.write_text(args.out.resolve(), text)


def _create_settings(options: dict[str, Any]) -> Any:
    from ordpool_keras.experiments import Settings

    return Settings(**{field.name: options[field.name] for field in dataclasses.fields(Settings)})


def _load_dataset(source: str, args: argparse.Namespace) -> Any:
    from ordpool_keras.experiments import load_dataset

    options = {name: getattr(args, name) for name in DATA_OPTIONS}
    options["image_size"] = args.image_size and tuple(args.image_size)
    return load_dataset(source, **options, progress=not args.quiet)
