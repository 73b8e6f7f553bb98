"""The time of GuideBP's losses, and of a training step with absent modalities."""

from functools import partial

import keras
import numpy as np
from keras import layers, ops

import ordpool_keras as opk
from benchmarks.report import format_ratios, pivot_cells
from benchmarks.runner import BACKENDS, Study, create_grid, create_timer
from ordpool_keras.diagnostics.steps import create_gradient_step

SHAPES = ["256 × 23 × 199", "256 × 3 × 1000", "32 × 3 × 1000", "32 × 3 × 10"]
KERAS_LOSSES = {
    "Integer labels": keras.losses.SparseCategoricalCrossentropy,
    "One-hot": keras.losses.CategoricalCrossentropy,
    "Soft": keras.losses.CategoricalCrossentropy,
    "Binary": keras.losses.BinaryCrossentropy,
}
BATCH_SIZE = 64


def create_loss_steps(logits, jit_compile, labels):
    """The baseline is one call of Keras' matching cross-entropy on all branches."""
    rng, shape = np.random.default_rng(0), tuple(map(int, logits.split("×")))
    batch_size, branch_count, class_count = shape
    indices = rng.integers(class_count, size=batch_size, dtype="int32")
    soft = rng.dirichlet(np.ones(class_count), batch_size)
    dense = {
        "One-hot": np.eye(class_count)[indices],
        "Soft": soft,
        "Binary": soft > 1 / class_count,
    }
    y = ops.convert_to_tensor(dense[labels].astype("float32") if labels in dense else indices)
    x = ops.convert_to_tensor(rng.normal(0, 3, shape), "float32")
    keras_loss, is_binary = KERAS_LOSSES[labels](from_logits=True), labels == "Binary"
    losses = {
        "baseline": lambda y, x: keras_loss(ops.repeat(y[:, None], branch_count, axis=1), x),
        "paper": opk.losses.BinaryGuideBP() if is_binary else opk.losses.GuideBP(),
        "default": opk.models.GuideBPModel.default_loss(is_binary),
    }
    return {
        name: create_gradient_step(lambda x, y, loss=loss: loss(y, *x), [x], y, jit_compile)
        for name, loss in losses.items()
    }


def format_losses(runs):
    names = runs.logits + runs.jit_compile.map({False: "", True: ", under XLA"})
    ratios = format_ratios(runs.default, runs.baseline)
    return pivot_cells({"Batch × branches × classes": names}, runs.labels, ratios)


def apply_cnn(features):
    for filter_count in (16, 32, 64):
        features = layers.Conv2D(filter_count, 3, strides=2)(features)
        features = layers.ReLU()(layers.BatchNormalization()(features))
    return layers.GlobalAveragePooling2D()(features)


ENCODERS = {
    "One hidden layer on 784 features": (lambda x: layers.Dense(64, "relu")(x), (784,)),
    "Three convolutions with batch normalization on 32×32×3": (apply_cnn, (32, 32, 3)),
}


def create_training_steps(encoder):
    (apply_encoder, shape), rng, steps = ENCODERS[encoder], np.random.default_rng(0), {}
    x = [*rng.random((2, BATCH_SIZE, *shape), "float32"), rng.random((BATCH_SIZE, 2)) < 0.7]
    inputs = [keras.Input(shape), keras.Input(shape), keras.Input((2,), dtype="bool")]
    for name, present in (("baseline", None), ("masked", inputs[2])):
        branches = [layers.Dense(10)(apply_encoder(modality)) for modality in inputs[:2]]
        model = opk.models.GuideBPModel(inputs, branches, present=present)
        model.compile("adam")
        steps[name] = partial(model.train_on_batch, x, np.arange(BATCH_SIZE) % 10)
    return steps


def format_steps(runs):
    ratios = format_ratios(runs.masked, runs.baseline)
    return pivot_cells({"Encoder": runs.encoder}, runs.backend, ratios)


LOSS_CASES = create_grid(jit_compile=[False, True], logits=SHAPES, labels=KERAS_LOSSES)
ABSENT_CASES = create_grid(backend=BACKENDS, encoder=ENCODERS)
STUDIES = [
    Study("guidebp.loss", LOSS_CASES, create_timer(create_loss_steps, 0.5), format_losses),
    Study("guidebp.absent", ABSENT_CASES, create_timer(create_training_steps, 2), format_steps),
]
