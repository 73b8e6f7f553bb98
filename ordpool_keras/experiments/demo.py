"""`ordpool demo`: a small network on scikit-learn's digits, with ordinal and built-in pooling."""

import functools
import tempfile
from pathlib import Path

import keras
from keras import KerasTensor

from ordpool_keras import kernel_status, layers
from ordpool_keras.experiments import Comparison, Settings, compare
from ordpool_keras.experiments.artifacts import plot_rank_weights

_SEEDS = 5
_ORDINAL = "ordinal"
_BUILT_IN = {
    "max, then mean": [keras.layers.GlobalAveragePooling2D],
    "max, then max": [keras.layers.GlobalMaxPooling2D],
    "max, then both": [keras.layers.GlobalAveragePooling2D, keras.layers.GlobalMaxPooling2D],
}


def run(epochs: int, out: Path) -> None:
    if epochs < 1:
        raise ValueError(f"--epochs must be positive. Received: {epochs=}")
    out.parent.mkdir(parents=True, exist_ok=True)
    print(f"Kernel: {kernel_status()}")
    print(f"Training a small network with {len(_BUILT_IN) + 1} poolings and {_SEEDS} seeds each...")
    variants = {
        pooling: Settings(
            functools.partial(_build_model, pooling), epochs=epochs, learning_rate=0.03
        )
        for pooling in (*_BUILT_IN, _ORDINAL)
    }
    with tempfile.TemporaryDirectory() as directory:
        comparison = compare("digits", directory, variants, _SEEDS, False, artifacts=False)
        plot_rank_weights(Path(directory, "digits", _ORDINAL, "seed0")).savefig(out)
    validation = {row["variant"]: row["validation_accuracy"] for row in comparison.rows()}
    order = [*sorted(_BUILT_IN, key=validation.__getitem__, reverse=True), _ORDINAL]
    print("The baseline is the built-in pooling with the best validation accuracy.\n")
    print(Comparison({"digits": {name: comparison.runs["digits"][name] for name in order}}))
    print(f"\nThe weights before and after training: {out}")


def _build_model(pooling: str, input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    def convolve(x: KerasTensor, filters: int) -> KerasTensor:
        return keras.layers.Conv2D(filters, 3, padding="same", activation="relu")(x)

    images = keras.Input(input_shape)
    sliding = layers.OrdinalPooling2D if pooling == _ORDINAL else keras.layers.MaxPooling2D
    features = convolve(sliding(2)(convolve(images, 8)), 16)
    pooled = [pool()(features) for pool in _BUILT_IN.get(pooling, [layers.GlobalOrdinalPooling2D])]
    return keras.Model(images, keras.layers.Dense(num_classes)(keras.ops.concatenate(pooled, 1)))
