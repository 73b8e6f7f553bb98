"""Memory-mapped temporary files, which keep samples out of memory."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ordpool_keras.files import name_path_on_full_disk

CHUNK_BYTES = 1 << 22


def spool_rows(chunks: Iterable[np.ndarray], shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Writes `chunks` to a temporary file, and maps it as one array of shape `(-1, *shape)`."""
    directory = f"{tempfile.gettempdir()} (TMPDIR)"
    with name_path_on_full_disk(directory), tempfile.TemporaryFile() as file:
        for chunk in chunks:
            file.write(np.asarray(chunk, dtype).tobytes())
        file.flush()
        if not file.tell():
            return np.empty((0, *shape), dtype)
        return np.memmap(file, dtype, "r").reshape(-1, *shape)


def spool_samples(samples: Iterable[Any], shape: Sequence[Any], dtype: DTypeLike) -> np.ndarray:
    """`spool_rows` for samples, `None` if absent. Ragged if `shape[0]` is `None`."""
    absent, lengths = np.zeros((shape[0] or 0, *shape[1:]), dtype), []

    def iter_rows() -> Iterator[np.ndarray]:
        for sample in samples:
            lengths.append(len(rows := absent if sample is None else sample))
            yield rows

    if shape[0]:
        return spool_rows(iter_rows(), shape, dtype)
    # The samples are views of one file, because each memory map holds a file descriptor.
    rows = np.asarray(spool_rows(iter_rows(), shape[1:], dtype))
    return to_ragged(np.split(rows, np.cumsum(lengths[:-1], dtype=int)))


def iter_chunks(array: np.ndarray, indices: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yields the rows of `array`, or those at `indices`, about `CHUNK_BYTES` at a time."""
    step = max(1, CHUNK_BYTES // max(1, array.itemsize * math.prod(array.shape[1:])))
    for start in range(0, len(array if indices is None else indices), step):
        rows = slice(start, start + step)
        yield array[rows if indices is None else indices[rows]]


def to_ragged(samples: Sequence[np.ndarray | None]) -> np.ndarray:
    """Returns an object array of `samples`, which is how a variable-length input is held."""
    return np.fromiter(samples, object, len(samples))


def is_ragged(array: np.ndarray) -> bool:
    return array.dtype == object


def get_sample_shape(array: np.ndarray) -> tuple:
    return (None, *array[0].shape[1:]) if is_ragged(array) else array.shape[1:]
