"""A labelled data set: its splits, identity, description and folds."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ordpool_keras.experiments.data import partition, validation
from ordpool_keras.experiments.data.split import TEST_FRACTION, Split, gather_samples
from ordpool_keras.experiments.data.storage import get_sample_shape, is_ragged

SPLIT_NAMES = ("train", "validation", "test")


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """What `load_dataset` returns: `train` and `test` splits, and `validation` if there is one.

    `deep_bits` is the bit depth that pixel values from 0 to 255 represent in a 16-bit image, or
    `None` if the samples are not such pixels; for several inputs, a list of these. `notes` say how
    the source was read, and what in it was not used. `load_dataset(**load_arguments)` reads it
    again, whole if this is a fold.
    """

    name: str
    class_names: tuple[str, ...]
    train: Split
    test: Split
    validation: Split | None = None
    deep_bits: Any = None
    notes: tuple[str, ...] = ()
    load_arguments: dict[str, Any] | None = None

    @classmethod
    def from_splits(
        cls,
        name: str,
        splits: Mapping[str, Split],
        sequences: bool = False,
        *,
        multi_label: bool = False,
        class_names: Sequence[str] | None = None,
    ) -> "Dataset":
        """Validates splits whose labels are integers, strings or one-hot, and numbers the classes.

        Args:
            name: The data set's name in tables.
            splits: `"train"`, and optionally `"validation"` and `"test"`. Without `"test"`, the
                validation split is tested on, or else a fifth of each class is held out.
            sequences: Whether the last axis of `(n, a, b)` or `(n, a, b, c)` is the channel axis,
                so that none is appended.
            multi_label: Whether the labels are `(n, classes)` of 0 and 1, any number of them 1.
            class_names: The names of the columns of one-hot or multi-label labels.
        """
        notes = []
        try:
            if "train" not in splits or not set(splits) <= set(SPLIT_NAMES):
                raise ValueError(
                    f"`splits` must have the key 'train', and no keys but {SPLIT_NAMES}. "
                    f"Received: keys={list(splits)}"
                )
            splits = validation.standardize_inputs(splits, sequences)
            splits, names = validation.encode_labels(splits, multi_label, class_names)
            validation.require_disjoint_groups(splits)
            if len(splits) == 1:
                kept, held = splits["train"].hold_out(TEST_FRACTION)
                if not len(held):
                    raise ValueError("No class has a second distinct sample or group to test on")
                splits = {
                    "train": splits["train"].select(kept),
                    "test": splits["train"].select(held),
                }
                notes.append(f"No test split was given: {TEST_FRACTION:.0%} is held out.")
            elif "test" not in splits:
                splits["test"] = splits.pop("validation")
                notes.append("No test split was given: the validation split is tested on.")
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        bits = [16 if array.dtype == "uint8" else None for array in splits["train"].inputs]
        parts = splits["train"], splits["test"], splits.get("validation")
        return cls(name, names, *parts, unwrap_single(bits), tuple(notes))

    @property
    def splits(self) -> dict[str, Split]:
        return {name: split for name in SPLIT_NAMES if (split := getattr(self, name))}

    @property
    def multi_label(self) -> bool:
        return self.train.labels.ndim == 2

    @property
    def input_names(self) -> list[str]:
        return list(self.train.images) if isinstance(self.train.images, dict) else ["input"]

    @property
    def input_shapes(self) -> list[tuple]:
        return list(map(get_sample_shape, self.train.inputs))

    @property
    def input_shape(self) -> Any:
        """A sample's shape, with `None` for a variable length. For several inputs, a list."""
        return unwrap_single(self.input_shapes)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the content, by which a run recognises its data under any path."""
        digest = hashlib.sha256(repr((self.input_shape, self.class_names)).encode())
        for split in self.splits.values():
            digest.update(split.labels.astype("<i8").tobytes())
            if split.groups is not None:
                digest.update(repr(split.groups.tolist()).encode())
            if split.present is not None:
                digest.update(split.present.tobytes())
            for index, array in enumerate(split.inputs):
                if is_ragged(array):
                    digest.update(repr(list(map(len, array))).encode())
                for chunk in split.iter_chunks(index):
                    digest.update(chunk.tobytes())
        return digest.hexdigest()[:16]

    def iter_folds(self, fold_count: int) -> Iterator["Dataset"]:
        """Pools all splits, and yields a data set for each fold, which is its test split.

        The folds are stratified, and keep groups and identical samples together.
        """
        splits = list(self.splits.values())
        grouped = [split.groups for split in splits if split.groups is not None]
        if 0 < len(grouped) < len(splits):
            raise ValueError(f"{self.name}: `folds` requires groups in all splits or in none")
        digests = np.concatenate([split.digests for split in splits])
        clusters = partition.find_clusters(digests, np.concatenate(grouped) if grouped else None)
        if not 2 <= fold_count <= clusters.max() + 1:
            raise ValueError(
                f"{self.name}: `folds` must be from 2 to {clusters.max() + 1}, the number of "
                f"groups or distinct samples. Received: folds={fold_count}"
            )
        labels = np.concatenate([split.labels for split in splits])
        folds = partition.assign_folds(labels, clusters, fold_count)
        for index, name in enumerate(() if self.multi_label else self.class_names):
            if np.ptp(folds[labels == index]) == 0:
                raise ValueError(
                    f"{self.name}: one fold has all samples of the class {name!r}, which leaves "
                    f"none to train on. Received: folds={fold_count}"
                )
        split_folds = np.split(folds, np.cumsum([len(split) for split in splits[:-1]]))
        for fold in range(fold_count):
            train = gather_samples(splits, [np.flatnonzero(f != fold) for f in split_folds])
            test = gather_samples(splits, [np.flatnonzero(f == fold) for f in split_folds])
            notes = (f"Fold {fold + 1} of {fold_count}, drawn from all splits.",)
            yield dataclasses.replace(self, train=train, test=test, validation=None, notes=notes)

    def describe(self) -> dict[str, Any]:
        """Returns what a run stores so that `predict` can read new samples in the same format."""
        bits = self.deep_bits if isinstance(self.deep_bits, list) else [self.deep_bits]
        inputs = []
        for index, array in enumerate(self.train.inputs):
            ranges = [(chunk.min(), chunk.max()) for chunk in self.train.iter_chunks(index)]
            inputs.append(
                {
                    "name": self.input_names[index],
                    "shape": list(self.input_shapes[index]),
                    "dtype": array[0].dtype.name,
                    "deep_bits": bits[index],
                    "value_range": [float(np.min(ranges or 0)), float(np.max(ranges or 0))],
                }
            )
        return {
            "name": self.name,
            "fingerprint": self.fingerprint,
            "class_names": list(self.class_names),
            "multi_label": self.multi_label,
            "inputs": inputs,
            "load_arguments": self.load_arguments,
        }

    def summarize(self) -> str:
        """Returns a report of what was read: each split's counts, duplicates and the `notes`."""
        lines, earlier = [], set[bytes]()
        for name, split in self.splits.items():
            counts = split.labels.sum(0) if self.multi_label else np.bincount(split.labels)
            found = [f"{self.class_names[i]}: {counts[i]:,}" for i in np.flatnonzero(counts)]
            detail = ", ".join(found) if len(found) <= 10 else f"largest: {counts.max():,}"
            parts = [f"{len(split):,} samples", f"{len(found):,} classes ({detail})"]
            if split.groups is not None:
                parts.append(f"{len(np.unique(split.groups)):,} groups")
            if split.lengths is not None:
                parts.append(f"lengths {split.lengths.min():,} to {split.lengths.max():,}")
            if split.present is not None:
                absent = zip(self.input_names, (~split.present).sum(0), strict=True)
                parts += [f"{count:,} without {key}" for key, count in absent if count]
            digests = split.digests.tolist()
            if count := len(digests) - len(set(digests)):
                parts.append(f"{count:,} duplicates within the split")
            if count := sum(digest in earlier for digest in digests):
                parts.append(f"{count:,} IDENTICAL to a sample of an earlier split")
            earlier.update(digests)
            lines.append(f"{name}: {', '.join(parts)}")
        return "\n  ".join([str(self), *lines, *self.notes])

    def __str__(self) -> str:
        names = f" ({', '.join(self.class_names)})" if len(self.class_names) <= 5 else ""
        shapes = ["×".join(str(size or "n") for size in shape) for shape in self.input_shapes]
        return (
            f"{self.name}: {len(self.class_names)} {'labels' if self.multi_label else 'classes'}"
            f"{names}, {len(self.train):,} training and {len(self.test):,} test samples of "
            f"{' and '.join(shapes)}"
        )


def unwrap_single(values: list) -> Any:
    return values[0] if len(values) == 1 else values
