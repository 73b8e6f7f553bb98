"""Reads unlabelled samples in the input format of a finished run."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ordpool_keras.experiments.data import arrays, directories, images, table
from ordpool_keras.experiments.data.label_table import FileResolver, get_row_names
from ordpool_keras.experiments.data.names import SPLIT_PATTERNS, report_unused
from ordpool_keras.experiments.data.sample_files import get_suffix, show_progress
from ordpool_keras.experiments.data.split import Split
from ordpool_keras.experiments.data.storage import spool_samples
from ordpool_keras.experiments.data.validation import MAX_IMAGE_CHANNELS, require_finite

InputFormat = Mapping[str, Any]  # an entry of `Dataset.describe()["inputs"]`


def read_samples(
    sources: Any,
    description: Mapping[str, Any],
    *,
    exclude: Sequence[str] | None = None,
    progress: bool = False,
) -> Split:
    """Returns the samples in one or more paths as float32, with their names and zero labels.

    `description` is a run's stored `results["dataset"]`, of any format.
    """
    formats = description.get("inputs") or [
        {
            "name": "input",
            "shape": description["input_shape"],
            "deep_bits": description.get("deep_bits", 16),  # Format 1 did not store it.
            "value_range": description.get("deep_bits") and (0, 255),
        }
    ]
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    rows = [row for path in paths for row in _list_rows(Path(path).expanduser(), formats, exclude)]
    names = list[str]()

    def iter_samples(index: int) -> Iterator[np.ndarray | None]:
        for name, *files in show_progress(rows, "Reading samples", progress):
            samples, is_batch = _read_file(files[index], formats[index])
            if is_batch and len(formats) > 1:
                raise ValueError(f"Expected one sample in {files[index]}. Received: {len(samples)}")
            if index == 0:
                names.extend(f"{name}[{i}]" if is_batch else name for i in range(len(samples)))
            yield from samples

    inputs = {
        spec["name"]: spool_samples(iter_samples(index), spec["shape"], "float32")
        for index, spec in enumerate(formats)
    }
    if not names:
        raise ValueError(f"There are no samples in {list(map(str, paths))}")
    labels, files = np.zeros(len(names), "int64"), np.array(names)
    if len(inputs) == 1:
        return Split(inputs[formats[0]["name"]], labels, files)
    return Split(inputs, labels, files, present=np.array([row[1:] for row in rows]) != "")


def _list_rows(path: Path, formats: Sequence[InputFormat], exclude: Any) -> list[tuple[str, ...]]:
    """Returns rows of a name and a file for each input."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file or directory {path}")
    if path.suffix.lower() in table.TABLE_SUFFIXES and not arrays.find_ucr_files(path):
        with table.name_table_in_errors(path):
            resolver = FileResolver(path.parent)
            columns = table.read_columns(path, resolver.detect_file_names)
            found = resolver.find_file_columns(columns)
            if not len(found) == len(formats) == 1:
                found = table.select_columns(columns, [spec["name"] for spec in formats])
            return list(
                zip(get_row_names(found), *map(resolver.resolve_column, found), strict=True)
            )
    if len(formats) > 1:
        names = [spec["name"] for spec in formats]
        raise ValueError(f"The run needs a table with the columns {names}. Received: {path}")
    if not path.is_dir():
        return [(str(path), str(path))]
    samples, unused = directories.find_samples(path, exclude)
    unused = [name for name in unused if not directories.is_excluded(name, exclude)]
    directories.reject_unreadable(unused, samples)
    for note in report_unused(f"in {path}", unused):
        warnings.warn(note, stacklevel=1)
    return [(os.path.join(path, name), file) for name, file in samples.items()]


def _read_file(path: str, spec: InputFormat) -> tuple[Any, bool]:
    """Returns a file's samples, and whether it is a batch. An empty `path` is an absent sample."""
    shape, suffix = tuple(spec["shape"]), get_suffix(path)
    if not path:
        return [None], False
    if suffix not in (".npy", ".npz", ".tsv"):
        if spec["deep_bits"] is None or len(shape) not in (2, 3) or None in shape:
            raise ValueError(f"The run was trained on arrays, not on pixels. Received: {path}")
        target = images.ImageFormat((*shape, 1)[:3], "float32", spec["deep_bits"])
        return [images.read_image(path, target)], False
    if suffix == ".tsv":
        batch, is_batch = arrays.read_ucr_file(Path(path)).images, True
    else:
        array = arrays.map_npy(path) if suffix == ".npy" else _choose_array(Path(path)).read()
        is_batch = array.ndim > 0 and not _fits(array.shape, shape)
        batch = array if is_batch else array[None]
        channels = array.shape[3:] or ((1,) if array.shape[2:] > (MAX_IMAGE_CHANNELS,) else ())
        resizable = is_batch and len(shape) == 3 and shape[0] and channels == shape[2:]
        if resizable and array.size:
            batch = arrays.resize_images(array.reshape(*array.shape[:3], *channels), shape[:2])
    for sample in batch:
        if not _fits(sample.shape, shape):
            raise ValueError(
                f"The run takes samples of shape {shape}, or a batch of them. "
                f"Received: shape={(len(batch), *sample.shape)} in {path}"
            )
        require_finite(sample, path)
    if spec["value_range"] and suffix != ".tsv" and array.size:
        _require_training_scale(array, spec, path)
    return batch, is_batch


def _fits(actual: tuple, expected: tuple) -> bool:
    """Whether the shapes are equal, up to a variable length and a channel axis of size 1."""
    if expected[0] is None and actual and actual[0]:
        actual = (None, *actual[1:])
    return expected in (actual, (*actual, 1)) or actual == (*expected, 1)


def _choose_array(path: Path) -> arrays.StoredArray:
    found = stored = arrays.list_arrays(path)
    for patterns, expected in ((arrays.KIND_PATTERNS, "samples"), (SPLIT_PATTERNS, "test")):
        found = [array for array in found if len(found) == 1 or array.match(patterns) == expected]
    if len(found) != 1:
        raise ValueError(f"Expected one array, or one named like x_test. Received: {stored}")
    return found[0]


def _require_training_scale(array: np.ndarray, spec: InputFormat, path: str) -> None:
    """Rejects values from 0 to 1 for a run on bytes, and the reverse."""
    (low, high), minimum, maximum = spec["value_range"], float(array.min()), float(array.max())
    if (spec["deep_bits"] or spec.get("dtype") == "uint8") and high > 1:
        is_unit = array.dtype.kind in "fb" and 0 < maximum <= 1
        invalid = is_unit or minimum < min(low, 0) or maximum > 255
    else:
        invalid = -1 <= low <= high <= 1 < maximum and (array.dtype.kind != "f" or maximum > 16)
    if invalid:
        raise ValueError(
            f"The run was trained on values from {low:g} to {high:g}; scale new samples alike. "
            f"Received: {array.dtype} from {minimum:g} to {maximum:g} in {path}"
        )
