"""Trains one Keras model through the kernel and through the portable path, and compares them."""

import os
import time
from typing import Any

import keras
import numpy as np

from ordpool_keras import layers
from ordpool_keras.diagnostics.gpu_benchmark import uses_xla

_STEPS, _EPOCHS, _CLASSES = 16, 4, 10


def find_errors(batch_size: int = 512) -> list[str]:
    """Prints both runs' losses and returns the native run's errors. Leaves the kernel selected."""
    random = np.random.default_rng(0)
    labels = random.integers(_CLASSES, size=batch_size * _STEPS, dtype="int32")
    textures = np.tile(random.normal(size=(_CLASSES, 4, 4, 3)), (1, 8, 8, 1))
    images = (textures[labels] + random.normal(size=(len(labels), 32, 32, 3))).astype("float32")

    portable, native = (_train(setting, images, labels) for setting in ("portable", "native"))
    errors = []
    if not native[-1] < 0.9 * native[0]:
        errors.append("the loss does not decrease")
    # The convolutions' own rounding differs from run to run.
    if not np.allclose(native, portable, rtol=0.01):
        errors.append("the kernel and the portable path train differently")
    return errors


def _train(setting: str, images: np.ndarray, labels: np.ndarray) -> list[float]:
    keras.utils.set_random_seed(0)
    epoch_ends: list[float] = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: epoch_ends.append(time.perf_counter())
    )
    os.environ["ORDPOOL_KERAS_KERNEL"] = setting
    model = _build_model(images.shape[1:])
    history = model.fit(
        images, labels, len(labels) // _STEPS, _EPOCHS, verbose=0, callbacks=[timer]
    )
    losses = history.history["loss"]
    step = np.diff(epoch_ends).min() / _STEPS
    print(
        f"{setting:>8}: loss", *(f"{loss:.4f}" for loss in losses), f"({step * 1e3:.1f} ms a step)"
    )
    return losses


def _build_model(input_shape: Any) -> keras.Model:
    model = keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Conv2D(64, 3, padding="same"),
            layers.OrdinalPooling2D(2, pre_activation="relu"),
            keras.layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.OrdinalPooling2D(3, strides=2, padding="same"),
            layers.GlobalTopKPooling2D(),
            keras.layers.Dense(_CLASSES),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.05), loss, jit_compile=uses_xla())
    return model
