"""Times `experiments.train` against a bare `fit` of the same model on the same arrays."""

import tempfile
import timeit
from functools import partial

import keras
import numpy as np
from keras import layers

from benchmarks.runner import BACKENDS, Study, create_grid
from ordpool_keras.experiments import Dataset, Settings, Split, train

SIZES = [
    {"side": 8, "sample_count": 1200, "filter_count": 8, "batch_size": 32},
    {"side": 28, "sample_count": 12_000, "filter_count": 32, "batch_size": 100},
]


def build_model(filter_count, input_shape, num_classes):
    stack = [layers.Conv2D(filter_count, 3, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Conv2D(filter_count, 3, activation="relu"), layers.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input(input_shape), *stack, layers.Dense(num_classes)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return model


def measure_overhead(context, side, sample_count, filter_count, batch_size, artifacts):
    """Chooses the epoch count so that the bare `fit` takes about 10 s, or `--seconds`."""
    rng, shape, build = (
        np.random.default_rng(0),
        (side, side, 1),
        partial(build_model, filter_count),
    )
    counts = {"train": sample_count, "validation": sample_count // 4, "test": sample_count // 4}
    arrays = {k: (rng.random((n, *shape), "float32"), np.arange(n) % 10) for k, n in counts.items()}

    def fit(model, epochs):
        model.fit(*arrays["train"], batch_size, epochs, 0, validation_data=arrays["validation"])

    keras.utils.set_random_seed(0)  # As `train` does. Its first call imports TensorFlow.
    fit(warm_model := build(shape, 10), 1)
    epoch_seconds = timeit.timeit(partial(fit, warm_model, 2), number=1) / 2
    epochs = int((10 if context.seconds is None else context.seconds) / epoch_seconds) + 1
    dataset = Dataset.from_splits("noise", {name: Split(*pair) for name, pair in arrays.items()})
    settings = Settings(build, epochs=epochs, batch_size=batch_size)
    with tempfile.TemporaryDirectory() as directory:
        calls = {"fit": lambda: fit(build(shape, 10), epochs)}
        calls["train"] = partial(train, dataset, directory, settings, False, artifacts)
        return {"epochs": epochs} | {k: timeit.timeit(call, number=1) for k, call in calls.items()}


CASES = [x | size for size in SIZES for x in create_grid(backend=BACKENDS, artifacts=[False])]
# The model files and figures cost the same at any size.
CASES.append(SIZES[0] | {"backend": "tensorflow", "artifacts": True})
STUDIES = [Study("overhead", CASES, measure_overhead)]
