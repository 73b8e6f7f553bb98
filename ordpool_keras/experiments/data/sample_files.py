"""Reads samples that have one file for each input: an image or an `.npy` array."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from ordpool_keras.experiments.data import images, validation
from ordpool_keras.experiments.data.arrays import map_npy
from ordpool_keras.experiments.data.split import Split
from ordpool_keras.experiments.data.storage import spool_rows, spool_samples, to_ragged

SAMPLE_SUFFIXES = {".npy", *images.IMAGE_SUFFIXES}


class Listing(NamedTuple):
    """What a directory tree or a table says about each sample."""

    paths: dict[str, list[str]]  # by input name; "" for an absent modality
    files: Sequence[str]  # the value of `Split.files`
    labels: Any
    split_names: Sequence[str]
    notes: list[str]
    groups: Sequence[str] | None = None
    class_names: Sequence[str] | None = None


def get_suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def show_progress[T](items: Sequence[T], description: str, progress: bool) -> Iterable[T]:
    return tqdm(items, description, leave=False, delay=1, disable=not progress)


def read_listing(
    listing: Listing, image_size: tuple[int, int] | None, progress: bool
) -> tuple[dict[str, Split], list[int | None]]:
    """Returns the splits, and `deep_bits` for each input that consists of images."""
    labels = np.asarray(listing.labels)
    validation.require_class_limit(labels.shape[1] if labels.ndim == 2 else len(np.unique(labels)))
    order = np.argsort(listing.split_names, kind="stable")
    inputs, deep_bits = {}, []
    for name, unordered in listing.paths.items():
        paths = [unordered[index] for index in order]
        given, bits = list(filter(None, paths)), None
        if get_suffix(given[0]) == ".npy":
            values = _read_arrays(given, progress)
        else:
            values, bits = _read_images(given, image_size, progress)
        if len(given) < len(paths):
            samples = iter(values)
            values = to_ragged([next(samples) if path else None for path in paths])
        inputs[name] = values
        deep_bits.append(bits)
    if image_size and not any(deep_bits):
        raise ValueError(f"`image_size` requires image files. Received: {given[0]}")
    splits, names = {}, np.asarray(listing.split_names)[order]
    for name, start, count in zip(*np.unique(names, True, return_counts=True), strict=True):
        rows = order[start : start + count]
        splits[str(name)] = Split(
            {key: values[start : start + count] for key, values in inputs.items()},
            labels[rows],
            np.asarray(listing.files)[rows],
            None if listing.groups is None else np.asarray(listing.groups)[rows],
        )
    return splits, deep_bits


def _read_images(paths: Sequence[str], image_size: Any, progress: bool) -> tuple[np.ndarray, int]:
    measurements = []
    for path in show_progress(paths, "Measuring images", progress):
        with images.open_image(path) as image:
            measurements.append(images.measure_image(image))
    target = images.choose_format(measurements, image_size)
    pixels = (
        images.read_image(p, target) for p in show_progress(paths, "Reading images", progress)
    )
    return spool_rows(pixels, target.shape, target.dtype), target.deep_bits


def _read_arrays(paths: Sequence[str], progress: bool) -> np.ndarray:
    shapes, dtypes = [], set()
    for path in show_progress(paths, "Checking arrays", progress):
        array = map_npy(path)
        shapes.append(array.shape)
        dtypes.add(array.dtype)
        if not array.ndim or not array.size or array.shape[1:] != shapes[0][1:]:
            raise ValueError(
                "The arrays of an input must be non-empty and differ only in their first axis. "
                f"Received: shape={array.shape} in {path}, and {shapes[0]} in {paths[0]}"
            )
        validation.require_finite(array, path)
    arrays = map(map_npy, show_progress(paths, "Reading arrays", progress))
    return spool_samples(arrays, (None, *shapes[0][1:]), np.result_type(*dtypes))
