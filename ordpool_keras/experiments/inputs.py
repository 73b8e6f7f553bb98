"""Converts samples to the arrays that a model takes, and computes their scaling statistics."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ordpool_keras.experiments.data import Batch, Split, is_ragged


class InputSpec(NamedTuple):
    shape: tuple  # of one sample, as the model takes it; `None` for a variable length
    dtype: str = "float32"
    scaling: str = "none"
    absent_length: int = 1  # of the zeros that replace an absent variable-length input


def convert_inputs(batch: Batch, specs: Sequence[InputSpec]) -> list[np.ndarray]:
    """Returns an array for each input and, if there are several, the `present` flags."""
    arrays = []
    for index, (array, spec) in enumerate(zip(batch.inputs, specs, strict=True)):
        shape = [size or array.shape[1] for size in spec.shape]
        if batch.present is not None and not batch.present[:, index].any():
            shape = [size or spec.absent_length for size in spec.shape]
            array = np.zeros((len(array), *shape), array.dtype)
        if array.dtype != "uint8" or spec.scaling == "none":  # Otherwise the model casts it.
            array = array.astype(spec.dtype, copy=False)
        arrays.append(array.reshape(len(array), *shape))
    return arrays if batch.present is None else [*arrays, batch.present]


def pack_inputs(arrays: Sequence[Any]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def round_up_length(length: int) -> int:
    """Returns the next power of two, which bounds the number of shapes that XLA compiles."""
    return length and 1 << (length - 1).bit_length()


def predict_by_length(
    predict: Callable[[Batch], Any],
    split: Split,
    indices: np.ndarray,
    batch_size: int,
    only_input: int | None = None,
    round_length: Callable[[int], int] = int,
) -> np.ndarray:
    """Predicts samples of equal length together, so that none is padded beyond `round_length`.

    With `only_input`, all other inputs are treated as absent.
    """
    groups: dict[tuple, list[int]] = {}
    variable = [array for array in split.inputs if is_ragged(array)]
    for position, index in enumerate(indices.tolist()):
        groups.setdefault(tuple(round_length(len(x[index])) for x in variable), []).append(position)
    outputs = []
    for positions in groups.values():
        for start in range(0, len(positions), batch_size):
            rows = indices[positions[start : start + batch_size]]
            # Filling the last batch saves compiling a second shape.
            batch = split.get_batch(rows if variable else np.resize(rows, batch_size), round_length)
            if only_input is not None:
                batch.present[:] = np.arange(len(batch.inputs)) == only_input  # type: ignore[index]
            outputs.append(np.asarray(predict(batch))[: len(rows)])
    return np.concatenate(outputs)[np.argsort(np.concatenate(list(groups.values())))]


def compute_statistics(split: Split, index: int, spec: InputSpec) -> list[np.ndarray]:
    """Returns the offset and the squared divisor of each channel of input `index`."""
    channels = spec.shape[-1]

    def map_chunks(function: Callable[[np.ndarray], Any]) -> list[Any]:
        return [function(chunk.reshape(-1, channels)) for chunk in split.iter_chunks(index)]

    if spec.scaling == "standard":
        count = sum(map_chunks(len))
        mean = np.sum(map_chunks(lambda x: x.sum(0, "float64")), 0) / count
        variance = np.sum(map_chunks(lambda x: np.square(x - mean).sum(0)), 0) / count
        return [mean, np.where(variance > 0, variance, 1)]
    if split.inputs[index][0].dtype == "uint8":
        divisor = 256.0 if spec.scaling == "original" else 255.0
    else:
        divisor = max(map_chunks(lambda x: np.abs(x, dtype="float64").max())) or 1.0
    return [np.zeros(channels), np.full(channels, divisor**2)]
