"""Converts a representative data set to the batches that LiteRT's calibrator accepts."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from ordpool_keras.export.partition import Partition


class CalibrationData:
    """An iterable of batches by input name, in which each input always has the same shape.

    The calibrator allocates its tensors once. So a smaller array is extended to the largest shape
    by repeating its values, which keeps their range.
    """

    def __init__(self, dataset: Iterable[Any], partition: Partition) -> None:
        self._batches = [_flatten_batch(batch, partition) for batch in dataset]
        if not self._batches:
            raise ValueError(
                "`representative_dataset` must yield at least one batch. "
                f"Received: representative_dataset={dataset!r}"
            )
        self._shapes: dict[str, Any] = {
            name: np.max([batch[name].shape for batch in self._batches], axis=0)
            for name in partition.inputs
        }

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        for batch in self._batches:
            yield {
                name: np.pad(x, [(0, size) for size in self._shapes[name] - x.shape], "wrap")
                for name, x in batch.items()
            }


def _flatten_batch(batch: Any, partition: Partition) -> dict[str, np.ndarray]:
    specs, names = partition.input_specs, list(partition.inputs.values())
    structure = partition.signature[0]
    if not isinstance(batch, dict):
        values = keras.tree.flatten(batch)
    elif isinstance(structure, dict) and batch.keys() == structure.keys():
        values = keras.tree.flatten(type(structure)((key, batch[key]) for key in structure))
    elif batch.keys() == set(names):
        values = [batch[name] for name in names]
    else:
        raise ValueError(
            f"A batch of `representative_dataset` must have the keys {names}. "
            f"Received: keys={list(batch)}"
        )
    arrays = [np.asarray(value) for value in values]
    if len(arrays) != len(specs) or not all(
        x.size and spec.shape.is_compatible_with(x.shape)
        for spec, x in zip(specs.values(), arrays, strict=True)
    ):
        raise ValueError(
            "A batch of `representative_dataset` must hold the model's inputs without labels, as "
            f"non-empty arrays of shapes {[tuple(spec.shape) for spec in specs.values()]}. "
            f"Received: shapes={[x.shape for x in arrays[:10]]}"
        )
    batch = {
        name: x.astype(spec.dtype.as_numpy_dtype, copy=True)  # A generator may reuse its buffers.
        for (name, spec), x in zip(specs.items(), arrays, strict=True)
    }
    for name, x in batch.items():
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise ValueError(
                "`representative_dataset` must be finite, as it determines the int8 ranges. "
                f"Received: a NaN or infinity in input {partition.inputs[name]!r}"
            )
    return batch
