"""Small inputs and models."""

import contextlib

import keras
import numpy as np

import ordpool_keras as opk
from tests.support import jit_on_jax

# Keras computes in float64 on TensorFlow only.
DTYPE = "float64" if keras.backend.backend() == "tensorflow" else "float32"
TOLERANCE = {"rtol": 0, "atol": 1e-8 if DTYPE == "float64" else 2e-5}
# With equal sizes, a broadcast along the wrong axis raises nothing.
SHAPES = [(5, 3, 7), (3, 3, 3, 3, 3)]
if keras.backend.backend() != "jax":  # JAX compiles each shape.
    SHAPES += [(4, 4, 4), (2, 1, 2)]


def create_logits_and_labels(shape, dtype=DTYPE):
    rng = np.random.default_rng(0)
    return rng.normal(0, 2, shape).astype(dtype), rng.integers(shape[-1], size=shape[:-2])


def create_blobs(count=16):
    """Returns four linearly separable classes."""
    labels = np.arange(count) % 4
    noise = np.random.default_rng(0).normal(0, 0.5, (count, 6))
    return (2 * np.eye(4, 6)[labels] + noise).astype("float32"), labels


def create_linear_branches(shape=(6,), count=4, name=None, **dense_options):
    inputs = keras.Input(shape, name=name)
    initializers = (keras.initializers.GlorotUniform(seed) for seed in range(count))
    return inputs, [
        keras.layers.Dense(4, kernel_initializer=initializer, **dense_options)(inputs)
        for initializer in initializers
    ]


def build_guidebp_model(inference="mean", **options):
    return opk.models.GuideBPModel(*create_linear_branches(**options), inference)


def build_stacked_model(**options):
    inputs, branches = create_linear_branches(**options)
    return keras.Model(inputs, opk.layers.StackBranches()(branches))


@contextlib.contextmanager
def use_dtype_policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


def compile_graph(function):
    if keras.backend.backend() != "tensorflow":
        return jit_on_jax(function)
    import tensorflow as tf

    return tf.function(function, autograph=False)


def build_multimodal_model(**options):
    """Returns a model with two inputs of six features, and a third for `present`."""
    modalities = [keras.Input((6,)) for _ in range(2)]
    present = keras.Input((2,), dtype="bool")
    branches = [keras.layers.Dense(4)(modality) for modality in modalities]
    return opk.models.GuideBPModel([*modalities, present], branches, present=present, **options)
