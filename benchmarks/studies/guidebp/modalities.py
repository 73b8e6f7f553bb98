"""Trains on a written and a spoken digit together, and tests with both and with each alone."""

from functools import partial

import keras
import numpy as np
from keras import ops

import ordpool_keras as opk
from benchmarks.runner import Study, create_grid
from benchmarks.training import convert_to_percent, train_cases
from ordpool_keras.experiments import Dataset, Settings, Split, load_dataset
from ordpool_keras.experiments.summary import compute_mean_interval

TRAINING = {"epochs": 15, "batch_size": 50, "scaling": "none", "monitor": "last"}
CONDITIONS = {"both": (True, True), "image": (True, False), "sound": (False, True)}
HEADINGS = {"both": "Both modalities", "image": "Image alone", "sound": "Sound alone"}
# The loss, and whether training uses modality dropout.
VARIANTS = {
    "Averaged logits": ("averaged", False),
    "Averaged logits, modality dropout": ("averaged", True),
    "Independent branches": ("independent", False),
    "The paper's loss": ("guidebp", False),
    "Default": ("default", False),
}


def create_dataset(directory, seed):
    """Trains on three speakers, validates on one and tests on two. No image is used twice.

    The validation split holds each pair once for each of `CONDITIONS`.
    """
    mnist, rng = load_dataset(directory / "mnist"), np.random.default_rng(seed)
    spoken = dict(np.load(directory / "spoken_digits.npz"))
    speakers = np.split(rng.permutation(6), [3, 4])
    train, validation, test = (np.isin(spoken["speaker"], group) for group in speakers)
    labels = spoken["y"]
    sounds = spoken["x"].astype("float32").reshape(len(labels), -1)
    sounds = (sounds - sounds[train].mean()) / sounds[train].std()
    images = np.empty((len(labels), 28 * 28), "float32")
    for source, mask in [(mnist.train, ~test), (mnist.test, test)]:
        for digit in range(10):
            rows = mask & (labels == digit)
            indices = rng.choice(np.flatnonzero(source.labels == digit), rows.sum(), replace=False)
            images[rows] = source.images[indices].reshape(len(indices), -1) / 255

    def create_split(mask, conditions=(CONDITIONS["both"],)):
        rows = np.tile(np.flatnonzero(mask), len(conditions))
        present = np.repeat(conditions, mask.sum(), axis=0)
        return Split({"image": images[rows], "sound": sounds[rows]}, labels[rows], present=present)

    splits = {"train": create_split(train), "test": create_split(test)}
    splits["validation"] = create_split(validation, list(CONDITIONS.values()))
    return Dataset.from_splits(f"speakers{seed}", splits)


class ModalityDropout(keras.layers.Layer):
    """In training, gives each sample one of `CONDITIONS` at random."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, present, training=False):
        if not training:
            return present
        shape, table = ops.shape(present)[:1], np.array([*CONDITIONS.values()])
        return ops.take(table, keras.random.randint(shape, 0, 3, seed=self.seed_generator), axis=0)


def build_model(has_dropout: bool, input_shapes, num_classes: int) -> opk.models.GuideBPModel:
    names = ("image", "sound")
    inputs = [keras.Input(x, name=name) for x, name in zip(input_shapes, names, strict=True)]
    present = keras.Input((len(inputs),), dtype="bool", name="present")
    hidden = [keras.layers.Dense(64, "relu")(keras.layers.Flatten()(x)) for x in inputs]
    branches = [keras.layers.Dense(num_classes)(x) for x in hidden]
    flags = ModalityDropout()(present) if has_dropout else present
    return opk.models.GuideBPModel([*inputs, present], branches, present=flags)


def create_settings(variant, rate, seed):
    loss, has_dropout = VARIANTS[variant]
    build = partial(build_model, has_dropout)
    return Settings(build, loss=loss, learning_rate=rate, seed=seed, **TRAINING)


def measure_accuracy(context, cases):
    dataset = create_dataset(context.data_directory, cases[0]["seed"])
    return [
        convert_to_percent(validation=run["validation_accuracy"], both=run["test_accuracy"])
        | convert_to_percent(**{name: x["accuracy"] for name, x in run["modalities"].items()})
        for run, _ in train_cases(context, dataset, cases, create_settings)
    ]


def format_accuracy(runs):
    """Uses, for each variant and seed, the rate with the best validation accuracy."""
    runs = runs.loc[runs.groupby(["variant", "seed"]).validation.idxmax()]
    runs = runs.set_index(["variant", "seed"])
    for variant in VARIANTS:
        row = {"Loss": variant}
        for condition, heading in HEADINGS.items():
            accuracies = runs[condition][variant]
            gains = runs[condition]["Default"] - accuracies
            margin = compute_mean_interval(gains)[1] - gains.mean()
            gain = "" if variant == "Default" else f" ({gains.mean():+z.1f} ± {margin:.1f})"
            row[heading] = f"{accuracies.mean():.1f}{gain}"
        yield row


CASES = [create_grid(variant=VARIANTS, rate=[0.001, 0.003, 0.01], seed=[x]) for x in range(10)]
STUDIES = [Study("guidebp.modalities", CASES, measure_accuracy, format_accuracy, is_timing=False)]
