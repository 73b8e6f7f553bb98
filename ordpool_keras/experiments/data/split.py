"""The samples of one split, and access to them by batch."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ordpool_keras.experiments.data import partition
from ordpool_keras.experiments.data.storage import is_ragged, iter_chunks, spool_rows

TEST_FRACTION = 0.2  # of data that has no test split


class Batch(NamedTuple):
    inputs: list[np.ndarray]
    masks: list[np.ndarray | None]  # `(batch, steps)` for each variable-length input
    present: np.ndarray | None
    labels: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Samples and their labels.

    Attributes:
        images: The samples: an array `(n, ...)`, usually memory-mapped; a list of `n` arrays whose
            first axis varies; or, for several inputs, a dictionary of these by input name. In
            a list, `None` is an absent modality.
        labels: `(n,)`, in a `Dataset` indices into its `class_names`. Multi-label targets are
            `(n, classes)` of 0 and 1.
        files: `(n,)` paths relative to the data set's directory, if the samples came from files.
        groups: `(n,)` names or numbers. Samples of one group stay on one side of every split.
        present: For several inputs, booleans `(n, inputs)`: false for an absent modality.
    """

    images: Any
    labels: np.ndarray
    files: np.ndarray | None = None
    groups: np.ndarray | None = None
    present: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def inputs(self) -> list[np.ndarray]:
        """One array for each input. That of a variable-length input is an array of arrays."""
        return list(self.images.values()) if isinstance(self.images, dict) else [self.images]

    @functools.cached_property
    def lengths(self) -> np.ndarray | None:
        """The length of each sample's longest variable-length input, if there is any."""
        lengths = [list(map(len, array)) for array in self.inputs if is_ragged(array)]
        return np.max(lengths, axis=0) if lengths else None

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """A hash of each sample's values, by which identical samples are found."""
        columns = [
            [hashlib.sha256(np.ascontiguousarray(row)).digest()[:16] for row in np.asarray(array)]
            for array in self.inputs
        ]
        return np.array([b"".join(row) for row in zip(*columns, strict=True)])

    def get_batch(self, indices: Any, round_length: Callable[[int], int] = int) -> Batch:
        """Returns the samples at `indices`.

        Variable-length inputs are padded with zeros to the batch's maximum length, or to
        `round_length` of it.
        """
        inputs, masks = [], []
        for array in self.inputs:
            samples, mask = np.asarray(array)[indices], None
            if is_ragged(array):
                lengths = np.array([len(sample) for sample in samples])
                steps = round_length(max(1, int(lengths.max())))
                mask = np.arange(steps) < lengths[:, None]
                padded = np.zeros((*mask.shape, *samples[0].shape[1:]), samples[0].dtype)
                for row, sample in zip(padded, samples, strict=True):
                    row[: len(sample)] = sample
                samples = padded
            inputs.append(samples)
            masks.append(mask)
        present = None if self.present is None else self.present[indices]
        return Batch(inputs, masks, present, self.labels[indices])

    def iter_chunks(self, input_index: int = 0) -> Iterator[np.ndarray]:
        """Yields an input's values a few megabytes at a time, without padding or absent samples."""
        array = self.inputs[input_index]
        if is_ragged(array):
            return itertools.chain.from_iterable(map(iter_chunks, array))
        rows = None if self.present is None else np.flatnonzero(self.present[:, input_index])
        return iter_chunks(array, rows)

    def hold_out(self, fraction: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices to keep and to hold out: `fraction` of each class, for any seed.

        Groups and identical samples stay on one side.
        """
        kept, held = partition.draw_hold_out(self.labels, fraction, self.groups)
        strata = partition.get_strata(self.labels)
        if len(held) and (
            self.separates_identical(held) or np.setdiff1d(strata, strata[kept]).size
        ):
            clusters = partition.find_clusters(self.digests, self.groups)
            return partition.draw_cluster_hold_out(self.labels, fraction, clusters)
        return kept, held

    def separates_identical(self, indices: np.ndarray) -> bool:
        """Whether a sample at `indices` is identical to a sample at another index."""
        return not set(self.digests[indices]).isdisjoint(np.delete(self.digests, indices))

    def select(self, indices: np.ndarray) -> "Split":
        """Returns the samples at `indices` as a new split."""
        return gather_samples([self], [indices])

    def replace_inputs(self, inputs: Sequence[np.ndarray]) -> "Split":
        named = isinstance(self.images, dict)
        images = dict(zip(self.images, inputs, strict=True)) if named else inputs[0]
        return dataclasses.replace(self, images=images)


def gather_samples(splits: Sequence[Split], indices: Sequence[np.ndarray]) -> Split:
    """Concatenates the samples at `indices[i]` of each `splits[i]`."""

    def gather(arrays: Sequence[Any]) -> Any:
        if any(array is None for array in arrays):
            return None
        return np.concatenate([array[rows] for array, rows in zip(arrays, indices, strict=True)])

    def gather_input(*arrays: np.ndarray) -> np.ndarray:
        if is_ragged(arrays[0]):
            return gather(arrays)
        chunks = itertools.chain.from_iterable(map(iter_chunks, arrays, indices))
        return spool_rows(chunks, arrays[0].shape[1:], np.result_type(*arrays))

    fields = ("labels", "files", "groups", "present")
    metadata = {name: gather([getattr(split, name) for split in splits]) for name in fields}
    inputs = list(map(gather_input, *(split.inputs for split in splits)))
    return dataclasses.replace(splits[0], **metadata).replace_inputs(inputs)
