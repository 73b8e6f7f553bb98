"""Small models and data sets for the tests of training."""

import contextlib
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers

from ordpool_keras.experiments import Dataset, Settings, Split, fitting, train
from ordpool_keras.experiments.network import build_user_network

QUICK = {"epochs": 2, "batch_size": 20, "monitor": "last"}


def create_dataset(samples, labels, **options):
    """Tests on the training samples."""
    split = Split(samples, labels)
    return Dataset.from_splits("data", {"train": split, "test": split}, **options)


def build_cnn(shape, classes, activation=None, units=None, first=layers.Identity):
    stack = [first(), layers.Conv2D(2, 3), layers.MaxPooling2D(5), layers.Flatten()]
    return keras.Sequential(
        [keras.Input(shape), *stack, layers.Dense(units or classes, activation)]
    )


def build_linear(shape, classes, activation=None):
    return keras.Sequential(
        [keras.Input(shape), layers.Flatten(), layers.Dense(classes, activation)]
    )


def build_network(builder, dataset, **options):
    return build_user_network(builder, dataset, Settings(builder, **options).resolve())


def train_quickly(dataset, directory, model, artifacts=False, **options):
    return train(dataset, directory, Settings(model, **QUICK | options), False, artifacts)


def load_logits(directory):
    with np.load(f"{directory}/predictions.npz") as arrays:
        return arrays["logits"]


@contextlib.contextmanager
def interrupt_after(epoch_count):
    """Expects a run, and interrupts it once `epoch_count` epochs are in its checkpoint."""
    validate, calls = fitting.validate, iter(range(epoch_count))

    def validate_or_interrupt(*args, **kwargs):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return validate(*args, **kwargs)

    patches = {"validate": validate_or_interrupt, "MAX_CHECKPOINT_OVERHEAD": np.inf}
    with mock.patch.multiple(fitting, **patches), pytest.raises(KeyboardInterrupt):
        yield
