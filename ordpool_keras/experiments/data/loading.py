"""Chooses the reader for a data set's name or path."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ordpool_keras.experiments.data import arrays, catalog, directories
from ordpool_keras.experiments.data.dataset import Dataset, unwrap_single
from ordpool_keras.experiments.data.label_table import list_table
from ordpool_keras.experiments.data.names import escape_surrogates, report_unused
from ordpool_keras.experiments.data.sample_files import read_listing
from ordpool_keras.experiments.data.table import TABLE_SUFFIXES, Selector, name_table_in_errors

FILE_SUFFIXES = (".npz", *TABLE_SUFFIXES)
MAX_IMAGE_SIDE = 4096


def load_dataset(
    source: str | os.PathLike[str],
    image_size: tuple[int, int] | None = None,
    *,
    label_column: Selector | Sequence[Selector] | None = None,
    group_column: Selector | None = None,
    file_column: Selector | Sequence[Selector] | None = None,
    split_column: Selector | None = None,
    multi_label: bool = False,
    label_separator: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    exclude: Sequence[str] | None = None,
    sequences: bool = False,
    progress: bool = True,
) -> Dataset:
    """Reads a classification data set into memory-mapped temporary files.

    `summarize()` of the result reports what was read, and what was not used.

    Args:
        source: A table of file names and labels (`.csv`, `.tsv`, `.txt`); an `.npz` file; a
            directory of class directories, or of IDX, `.npz` or UCR files; `"digits"`; or a
            TensorFlow Datasets name. An existing path takes precedence over a name.
        image_size: `(height, width)` to resize to. By default arrays keep their size, and
            images take their median size, reduced to at most 64 on the longer side.
        label_column: A table's label column, by heading or by number from 1, or a list of 0/1
            columns, one for each class.
        group_column: The column whose equal values, such as a patient's number, keep samples on
            one side of every split.
        file_column: The column of image or `.npy` file names, or a list: one for each input.
        split_column: The column that assigns rows to `train`, `val` and `test`.
        multi_label: Whether a sample has any number of labels, given as 0/1 columns.
        label_separator: The text between the labels in one cell. Implies `multi_label`.
        image_folder: What a table's file names are relative to. By default the table's directory.
        exclude: Shell patterns of the paths to omit from class directories, such as `"*.png"`.
            Any list, even an empty one, also declares that the rest contains no masks.
        sequences: Whether arrays `(n, a, b)` are `(n, steps, channels)`, not grey images.
        progress: Whether to show progress.

    Example:
        ```python
        digits = load_dataset("digits")
        digits.train.images.shape  # (1433, 8, 8, 1)
        ```
    """
    arguments = _serialize_arguments(locals())
    if (
        image_size is not None
        and [1 <= side <= MAX_IMAGE_SIDE for side in image_size] != [True] * 2
    ):
        raise ValueError(
            f"`image_size` must be (height, width), each from 1 to {MAX_IMAGE_SIDE}. "
            f"Received: image_size={image_size}"
        )
    text, path = os.fspath(source), Path(source).expanduser()
    name = Path(os.path.abspath(path)).name if path.is_dir() else path.stem
    selectors = dict(file=file_column, label=label_column, group=group_column, split=split_column)  # noqa: C408
    ucr_files = arrays.find_ucr_files(path) if path.exists() else []
    is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES and not ucr_files
    table_options = [*selectors.values(), label_separator, image_folder]
    if path.exists() and not is_table and any(option is not None for option in table_options):
        raise ValueError(
            "The column options, `label_separator` and `image_folder` require a label table. "
            f"Received: source={path}"
        )
    listing, notes, read_files = None, list[str](), ucr_files
    if is_table:
        root = Path(image_folder or path.parent).expanduser()
        with name_table_in_errors(path):
            listing = list_table(path, root, selectors, multi_label, label_separator)
    elif ucr_files:
        name = ucr_files[0].stem.removesuffix("_TRAIN")
        splits = dict(zip(("train", "test"), map(arrays.read_ucr_file, ucr_files), strict=True))
    elif path.is_file() and path.suffix.lower() != ".npz":
        raise ValueError(
            f"`source` must be a directory or a file of type {', '.join(FILE_SUFFIXES)}. "
            f"Received: source={path}"
        )
    elif path.exists() and ((stored := arrays.list_arrays(path)) or path.is_file()):
        (splits, notes), read_files = arrays.read_arrays(stored), [array.path for array in stored]
    elif path.is_dir():
        listing = directories.list_directories(path, exclude)
    elif text == "digits":
        splits = catalog.read_digits()
    elif not text[:1].isalpha() or text.lower().endswith(FILE_SUFFIXES) or text != source:
        raise FileNotFoundError(f"There is no file or directory {text!r}")
    else:
        name, (splits, notes) = text, catalog.read_tfds(text, image_size, progress)
    if listing:
        (splits, deep_bits), notes = read_listing(listing, image_size, progress), listing.notes
    elif path.is_dir():
        others = sorted(p.name for p in path.iterdir() if p not in read_files and p.name[0] != ".")
        notes += report_unused("other files", others)
    dataset = Dataset.from_splits(
        escape_surrogates(name),
        splits,
        sequences,
        multi_label=multi_label or bool(label_separator),
        class_names=listing.class_names if listing else None,
    )
    dataset = dataclasses.replace(dataset, notes=(*notes, *dataset.notes), load_arguments=arguments)
    if not listing:
        return _resize_dataset(dataset, image_size) if image_size else dataset
    if not is_table:
        directories.reject_copied_class(dataset)
    return dataclasses.replace(dataset, deep_bits=unwrap_single(deep_bits))


def _serialize_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that were set as JSON values, with absolute paths."""
    given = {k: v for k, v in arguments.items() if v is not None and v is not False}
    given.pop("progress", None)
    for key in given.keys() & {"source", "image_folder"}:
        path = Path(given[key]).expanduser()
        given[key] = escape_surrogates(os.path.abspath(path) if path.exists() else str(path))
    return json.loads(json.dumps(given, default=lambda value: np.asarray(value).tolist()))


def _resize_dataset(dataset: Dataset, size: tuple[int, int]) -> Dataset:
    if len(dataset.input_shape) != 3:
        raise ValueError(f"`image_size` requires images. Received: shape={dataset.input_shape}")
    splits: dict = {
        name: split.replace_inputs([arrays.resize_images(split.images, size)])
        for name, split in dataset.splits.items()
    }
    return dataclasses.replace(dataset, **splits)
