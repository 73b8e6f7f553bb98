"""Validates splits, and converts their samples and labels to the form that a `Dataset` holds."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ordpool_keras.experiments.data.names import require_one_spelling
from ordpool_keras.experiments.data.split import Split
from ordpool_keras.experiments.data.storage import (
    get_sample_shape,
    is_ragged,
    spool_samples,
    to_ragged,
)

MAX_CLASSES = 5000  # Scores take memory for samples × classes.
MAX_SAMPLES = 10_000_000
MAX_IMAGE_CHANNELS = 4


def standardize_inputs(splits: Mapping[str, Split], sequences: bool) -> dict[str, Split]:
    """Converts lists to arrays, adds missing channel axes and fills in `present`."""
    names = {key: list(s.images) if isinstance(s.images, dict) else [] for key, s in splits.items()}
    if len(set(map(tuple, names.values()))) > 1:
        raise ValueError(f"All splits must have the same inputs in one order. Received: {names}")
    present = {key: _get_present(split, key) for key, split in splits.items()}
    columns = []
    for index, values in enumerate(zip(*(split.inputs for split in splits.values()), strict=True)):
        arrays = _stack_input(values, [rows[:, index] for rows in present.values()], sequences)
        shapes = dict(zip(splits, map(get_sample_shape, arrays), strict=True))
        if len(set(shapes.values())) > 1:
            raise ValueError(f"Samples must have one shape in all splits. Received: {shapes}")
        columns.append(arrays)
    result = {}
    for (key, split), *inputs in zip(splits.items(), *columns, strict=True):
        result[key] = dataclasses.replace(
            split.replace_inputs(inputs) if len(inputs) > 1 else Split(inputs[0], split.labels),
            files=None if split.files is None else np.asarray(split.files),
            groups=None if split.groups is None else np.reshape(split.groups, len(split)),
            present=present[key] if len(inputs) > 1 else None,
        )
        for index in range(len(inputs)):
            for chunk in result[key].iter_chunks(index):
                require_finite(chunk, f"The {key} split")
    return result


def require_finite(values: np.ndarray, source: object) -> None:
    if values.dtype.kind not in "buif":
        raise ValueError(f"{source} must contain numbers. Received: dtype={values.dtype}")
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ValueError(f"{source} contains NaN or infinite values")


def _get_present(split: Split, key: str) -> np.ndarray:
    if not 0 < len(split) <= MAX_SAMPLES:
        raise ValueError(
            f"The {key} split needs 1 to {MAX_SAMPLES:,} samples. Received: {len(split):,}"
        )
    counted = [("samples", values) for values in split.inputs]
    for name, values in [*counted, ("groups", split.groups), ("files", split.files)]:
        if values is not None and len(values) != len(split):
            raise ValueError(
                f"The {key} split has {len(values):,} {name} but {len(split):,} labels"
            )
    present = np.ones((len(split), len(split.inputs)), bool)
    if split.present is not None:
        if (shape := np.shape(split.present)) != present.shape:
            raise ValueError(f"`present` must have shape {present.shape}. Received: shape={shape}")
        present &= np.asarray(split.present, bool)
    for column, values in zip(present.T, split.inputs, strict=True):
        if _is_sample_list(values):
            column &= [sample is not None for sample in values]
    if not present.any(1).all():
        raise ValueError(f"Sample {present.any(1).argmin()} of the {key} split has no input")
    return present


def _is_sample_list(values: Any) -> bool:
    if isinstance(values, np.ndarray):
        return is_ragged(values)
    return isinstance(values, list | tuple)


def _stack_input(
    splits: Sequence[Any], present: Sequence[np.ndarray], sequences: bool
) -> list[np.ndarray]:
    """Returns one input's array for each split. It is ragged in all if any two lengths differ."""
    if not any(map(_is_sample_list, splits)) and all(rows.all() for rows in present):
        arrays = map(np.asanyarray, splits)
        return [
            a.reshape(len(a), *_add_channel_axis(a.shape[1:], a.dtype, sequences)) for a in arrays
        ]
    samples = [
        [np.asarray(sample) if keep else None for sample, keep in zip(values, rows, strict=True)]
        for values, rows in zip(splits, present, strict=True)
    ]
    given = [sample for sample in itertools.chain(*samples) if sample is not None]
    shapes = {sample.shape for sample in given}
    if len({shape[1:] for shape in shapes}) != 1 or any(
        not shape or 0 in shape for shape in shapes
    ):
        raise ValueError(
            "An input needs non-empty samples that differ only in the length of their first axis. "
            f"Received: shapes={sorted(shapes)[:5]}"
        )
    dtype, ragged = np.result_type(*{sample.dtype for sample in given}), len(shapes) > 1
    shape = (None, *given[0].shape[1:]) if ragged else given[0].shape
    is_bag = len(shape) == 2 and (ragged or getattr(splits[0], "dtype", None) == np.dtype(object))
    shape = _add_channel_axis(shape, dtype, sequences or is_bag)
    if not ragged:
        return [spool_samples(rows, shape, dtype) for rows in samples]
    empty = np.zeros(0, dtype)
    filled = [
        [empty if s is None else s.astype(dtype, copy=False) for s in rows] for rows in samples
    ]
    return [to_ragged([sample.reshape(-1, *shape[1:]) for sample in rows]) for rows in filled]


def _add_channel_axis(shape: tuple, dtype: np.dtype, sequences: bool) -> tuple:
    if not 1 <= len(shape) <= 4 or 0 in shape:
        raise ValueError(f"A sample must have 1 to 4 non-empty axes. Received: shape={shape}")
    if len(shape) == 1:
        return shape if dtype.kind in "iu" else (*shape, 1)  # Integers may be tokens.
    if sequences or len(shape) == 4 or (len(shape) == 3 and shape[-1] <= MAX_IMAGE_CHANNELS):
        return shape
    if len(shape) == 3 and shape[0] and shape[0] <= MAX_IMAGE_CHANNELS:
        raise ValueError(
            "Samples could be channels-first images or volumes. Move the channel axis last, or "
            f"append one of size 1. Received: shape={shape}"
        )
    return (*shape, 1)


def encode_labels(
    splits: Mapping[str, Split], multi_label: bool, column_names: Sequence[str] | None
) -> tuple[dict[str, Split], tuple[str, ...]]:
    """Returns the splits with class indices or multi-hot rows as labels, and the class names."""
    labels = {key: np.asarray(split.labels) for key, split in splits.items()}
    shapes = {key: values.shape for key, values in labels.items()}
    if multi_label or column_names is not None:
        width = shapes["train"][-1] if column_names is None else len(column_names)
        if any(v.shape[1:] != (width,) or not np.isin(v, (0, 1)).all() for v in labels.values()):
            raise ValueError(
                "`multi_label` and `class_names` require labels of 0 and 1 with a column for each "
                f"class. Received: shapes={shapes}"
            )
    if multi_label:
        classes, encoded = np.arange(width), {k: v.astype("uint8") for k, v in labels.items()}
    else:
        labels = {key: _to_class_labels(values) for key, values in labels.items()}
        classes = np.unique(labels["train"])
        if len(classes) < 2:
            raise ValueError(f"Expected at least two classes. Received: classes={classes.tolist()}")
        for key, values in labels.items():
            if unseen := set(values.tolist()) - set(classes.tolist()):
                raise ValueError(
                    f"The {key} split has classes with no training sample: {sorted(unseen)[:10]}"
                )
        encoded = {key: classes.searchsorted(values) for key, values in labels.items()}
    require_class_limit(len(classes))
    names = tuple(str(c if column_names is None else column_names[c]) for c in classes.tolist())
    return {key: dataclasses.replace(s, labels=encoded[key]) for key, s in splits.items()}, names


def require_class_limit(class_count: int) -> None:
    if class_count > MAX_CLASSES:
        raise ValueError(
            f"A data set may have at most {MAX_CLASSES:,} classes. "
            f"Received: class_count={class_count:,}"
        )


def _to_class_labels(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise ValueError(
            "Labels must have shape (n,) or (n, 1), or be one-hot. For several labels per sample, "
            f"set `multi_label` (--multi-label). Received: shape={labels.shape}"
        )
    if labels.dtype == object:  # such as a pandas column
        labels = np.array(labels.tolist())
    if labels.dtype.kind in "SU":
        return labels.astype(str)
    invalid = ~np.isfinite(labels) | (labels != np.floor(labels))
    if invalid.any():
        raise ValueError(f"Labels must be whole numbers. Received: label={labels[invalid][0]}")
    return labels.astype("int64")


def require_disjoint_groups(splits: Mapping[str, Split]) -> None:
    groups = {key: set(s.groups.tolist()) for key, s in splits.items() if s.groups is not None}
    require_one_spelling(sorted({str(g) for names in groups.values() for g in names}), "group")
    for first, second in itertools.combinations(groups, 2):
        if shared := groups[first] & groups[second]:
            raise ValueError(f"The {first} and {second} splits share groups: {sorted(shared)[:10]}")
