"""Reads data sets stored as arrays: `.npz` archives, IDX files and the UCR archive's TSV files."""

import contextlib
import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from ordpool_keras.experiments.data.names import SPLIT_PATTERNS, match_name, report_unused
from ordpool_keras.experiments.data.split import Split
from ordpool_keras.experiments.data.storage import CHUNK_BYTES, iter_chunks, spool_rows

ARRAY_FILE = re.compile(r"[^.].*(\.npz|(ubyte|idx\d?)(\.gz)?)", re.IGNORECASE)
UCR_FILE = re.compile(r"([^.].*)_(TRAIN|TEST)\.tsv")
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
KIND_PATTERNS = {
    "samples": r"x|images?|imgs?|idx[34]",
    "labels": r"y|labels?|targets?|idx1",
    "groups": r"groups?",
}
# An array may expand to this many times its compressed size, or to this size in any case.
MAX_EXPANSION, EXPANSION_ALLOWANCE = 100, 256 << 20


class StoredArray(NamedTuple):
    path: Path
    key: str  # empty for an IDX file

    def __repr__(self) -> str:
        return f"{self.path.name}[{self.key}]" if self.key else self.path.name

    def match(self, patterns: Mapping[str, str]) -> str | None:
        return match_name(self.key, patterns) or match_name(self.path.name, patterns)

    def read(self) -> np.ndarray:
        with _name_damaged_file(self.path):
            return _read_npz(self.path, self.key) if self.key else _read_idx(self.path)


def list_arrays(path: Path) -> list[StoredArray]:
    """Returns the arrays of a file, or those in a directory whose names contain a split name."""
    if path.is_dir():
        files = sorted(p for p in path.iterdir() if ARRAY_FILE.fullmatch(p.name) and p.is_file())
        files = [p for p in files if p.suffix.lower() != ".gz" or p.with_suffix("") not in files]
        stored = [array for file in files for array in list_arrays(file)]
        return stored if any(array.match(SPLIT_PATTERNS) for array in stored) else []
    if path.suffix.lower() != ".npz":
        return [StoredArray(path, "")]
    with _name_damaged_file(path), zipfile.ZipFile(path) as archive:
        return [
            StoredArray(path, name[:-4]) for name in archive.namelist() if name.endswith(".npy")
        ]


def read_arrays(stored: Sequence[StoredArray]) -> tuple[dict[str, Split], list[str]]:
    """Matches samples, labels and groups by the words in their keys and file names."""
    default = None if any(array.match(SPLIT_PATTERNS) for array in stored) else "train"
    found: dict[tuple, list[StoredArray]] = {}
    for array in stored:
        key = array.match(SPLIT_PATTERNS) or default, array.match(KIND_PATTERNS)
        found.setdefault(key, []).append(array)
    names = [name for name in SPLIT_PATTERNS if any((name, k) in found for k in KIND_PATTERNS)]
    if unsplit := found.get((None, "groups")) or (
        "test" not in names and found.get((None, "samples"))
    ):
        raise ValueError(f"The name of {unsplit[0]} must contain its split: train, val or test")
    used = {(n, k): found.pop((n, k), []) for n in names or ["train"] for k in KIND_PATTERNS}
    for (name, kind), matches in used.items():
        if len(matches) > 1 or (not matches and kind != "groups"):
            raise ValueError(
                f"Expected one array of {name} {kind}, named like x_train, y_test or "
                f"train-images-idx3-ubyte. Received: {matches or stored}"
            )
    splits = {}
    for name in names:
        samples, labels, *groups = (a.read() for kind in KIND_PATTERNS for a in used[name, kind])
        splits[name] = Split(samples, labels, groups=groups[0] if groups else None)
    return splits, report_unused("arrays", [array for unused in found.values() for array in unused])


def map_npy(path: str | Path) -> np.ndarray:
    with _name_damaged_file(path):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


def find_ucr_files(path: Path) -> list[Path]:
    """Returns `NAME_TRAIN.tsv` and `NAME_TEST.tsv`, given either file or their directory."""
    candidates = sorted(path.iterdir()) if path.is_dir() else [path]
    pairs = {match[1]: file for file in candidates if (match := UCR_FILE.fullmatch(file.name))}
    if len(pairs) != 1:
        return []
    ((name, file),) = pairs.items()
    with file.open("rb") as stream:  # A label table has headings or file names.
        is_numeric = re.fullmatch(rb"(NaN|[-+.\deE\s])+", stream.readline())
    return [file.with_name(f"{name}_{split}.tsv") for split in ("TRAIN", "TEST") if is_numeric]


def read_ucr_file(path: Path) -> Split:
    """Reads one series per line, label first. Trailing NaN pads a shorter series."""
    with _name_damaged_file(path):
        rows = np.loadtxt(path, "float32", ndmin=2)
    lengths = rows.shape[1] - np.isnan(rows[:, ::-1]).argmin(1)
    return Split([row[1:length] for row, length in zip(rows, lengths, strict=True)], rows[:, 0])


def resize_images(images: np.ndarray, size: Sequence[int]) -> np.ndarray:
    if images.shape[1:3] == tuple(size):
        return images
    step = max(1, CHUNK_BYTES // (math.prod(size) * images.shape[-1]))
    parts = (c[i : i + step] for c in iter_chunks(images) for i in range(0, len(c), step))
    options = {"antialias": True, "data_format": "channels_last"}
    resized = (keras.ops.image.resize(part.astype("float32"), size, **options) for part in parts)
    return spool_rows(
        map(keras.ops.convert_to_numpy, resized), (*size, images.shape[-1]), "float32"
    )


@contextlib.contextmanager
def _name_damaged_file(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, struct.error, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _read_idx(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        zero, code, rank = struct.unpack(">HBB", header := stream.read(4))
        if zero or code not in IDX_TYPES or not rank:
            raise ValueError(f"expected an IDX header. Received: 0x{header.hex()}")
        shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        return _spool_stream(stream, path.stat().st_size, shape, False, np.dtype(IDX_TYPES[code]))


def _read_npz(path: Path, key: str) -> np.ndarray:
    # np.load would hold the whole array in memory.
    with zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            header = np.lib.format.read_array_header_1_0(stream)
        else:
            header = np.lib.format.read_array_header_2_0(stream)
        if header[2].hasobject:
            raise ValueError(f"{key!r} contains Python objects, which are never unpickled")
        return _spool_stream(stream, path.stat().st_size, *header)


def _spool_stream(
    stream: Any, file_size: int, shape: tuple[int, ...], fortran_order: bool, dtype: np.dtype
) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if size > max(MAX_EXPANSION * file_size, EXPANSION_ALLOWANCE):
        raise ValueError(
            f"an array may expand to {MAX_EXPANSION} times the file's size; store it uncompressed. "
            f"Received: {size:,} bytes from {file_size:,}"
        )
    blocks = (stream.read(min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES))
    data = spool_rows((np.frombuffer(block, "uint8") for block in blocks), (), "uint8")
    if len(data) < size or stream.read(1):
        raise EOFError(f"its length does not match shape={shape}, dtype={dtype}")
    return data.view(dtype).reshape(shape, order="F" if fortran_order else "C")
