"""Reads data sets by name: scikit-learn's digits, and TensorFlow Datasets."""

import itertools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from ordpool_keras.experiments.data import images
from ordpool_keras.experiments.data.names import SPLIT_PATTERNS, report_unused
from ordpool_keras.experiments.data.split import TEST_FRACTION, Split, gather_samples
from ordpool_keras.experiments.data.storage import spool_rows
from ordpool_keras.experiments.extra import require_extra

MEASURED_IMAGE_COUNT = 200


def read_digits() -> dict[str, Split]:
    """Returns scikit-learn's 1,797 digits of 8×8 pixels, scaled to 0..255."""
    with require_extra():
        from sklearn.datasets import load_digits

    digits = load_digits()
    return {"train": Split(np.round(digits.images * 255 / 16).astype("uint8"), digits.target)}


def read_tfds(
    name: str, image_size: tuple[int, int] | None, progress: bool
) -> tuple[dict[str, Split], list[str]]:
    """Downloads an image classification data set if necessary, and decodes it once."""
    builder = _prepare_builder(name, progress)
    # Competitions publish their test images with the label -1.
    sources = {
        split: source
        for split, pattern in SPLIT_PATTERNS.items()
        for source in builder.info.splits
        if re.fullmatch(pattern, source) and next(_iter_examples(builder, source))[1] >= 0
    }
    if "train" not in sources:
        raise ValueError(f"{name!r} has no 'train' split. Received: {list(builder.info.splits)}")
    notes = report_unused("splits", [s for s in builder.info.splits if s not in sources.values()])
    examples = itertools.islice(_iter_examples(builder, sources["train"]), MEASURED_IMAGE_COUNT)
    target = images.choose_format(
        (images.measure_image(image) for image, _ in examples), image_size
    )
    if len(sources) > 1:
        return {split: _decode(builder, source, target) for split, source in sources.items()}, notes
    boundary = f"{1 - TEST_FRACTION:.0%}"
    parts = (f"{sources['train']}[{part}]" for part in (f":{boundary}", f"{boundary}:"))
    train, test = (_decode(builder, part, target) for part in parts)
    if np.isin(test.digests, train.digests).any():  # `Dataset.from_splits` keeps those together.
        return {
            "train": gather_samples([train, test], [np.arange(len(train)), np.arange(len(test))])
        }, notes
    return {"train": train, "test": test}, [
        *notes,
        f"The last {TEST_FRACTION:.0%} is the test split.",
    ]


def _prepare_builder(name: str, progress: bool) -> Any:
    with require_extra():
        import tensorflow_datasets as tfds

    tfds.display_progress_bar(progress)
    try:
        builder = tfds.builder(name)
    except ValueError as error:  # Its message lists every data set.
        hints = re.findall(r"Did you mean.*|BuilderConfig \S+ not found", str(error))
        message = f"{name!r} is neither a file, a directory nor a TensorFlow Datasets name."
        raise ValueError(" ".join([message, *hints])) from error
    features = dict(builder.info.features.items())
    kinds = (tfds.features.Image, tfds.features.ClassLabel)
    if not all(map(isinstance, map(features.get, _get_keys(builder)), kinds)):
        raise ValueError(
            f"{name!r} is not an image classification data set. Received: features={list(features)}"
        )
    try:
        # The default of 10 retries takes over three minutes to report a missing network.
        with mock.patch("tensorflow_datasets.core.download.downloader.MAX_RETRIES", 3):
            builder.download_and_prepare()
    except Exception as error:  # Each data set's own code runs here, and may raise any type.
        raise OSError(f"Could not download and prepare {name!r}: {error}") from error
    return builder


def _get_keys(builder: Any) -> tuple[str, str]:
    return builder.info.supervised_keys or ("image", "label")


def _iter_examples(builder: Any, split: str) -> Iterator[tuple[images.Decoded, int]]:
    image_key, label_key = _get_keys(builder)
    for example in builder.as_dataset(split).as_numpy_iterator():
        image = example[image_key]
        if image.dtype == "uint8":
            image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
        yield image, example[label_key]


def _decode(builder: Any, split: str, target: images.ImageFormat) -> Split:
    labels = []

    def iter_pixels() -> Iterator[np.ndarray]:
        for image, label in _iter_examples(builder, split):
            labels.append(label)
            yield images.convert_image(image, target)

    return Split(spool_rows(iter_pixels(), target.shape, target.dtype), np.array(labels))
