"""Exports models, runs them with and without a plug-in, and counts the kernel's calls."""

import ctypes

import keras
import numpy as np

import ordpool_keras as opk
from ordpool_keras.export.runtimes import load_runner

FORMATS = ["litert", "onnx"]


def count_kernel_calls(format):
    function = ctypes.CDLL(opk.export.build_plugin(format)).ordpool_passes_run
    function.restype = ctypes.c_int64
    return function()


def run_file(path, format, inputs, expected_call_count, use_plugin=True):
    """Returns the outputs, after checking how many pooling calls ran on the kernel."""
    run, initial_count = load_runner(path, format, use_plugin), count_kernel_calls(format)
    outputs = run(inputs)
    assert count_kernel_calls(format) - initial_count == expected_call_count
    return outputs


def assert_matches_keras(path, format, model, inputs, call_count, atol=1e-5):
    """`inputs` has the structure that the model takes."""
    expected = keras.tree.flatten(model(inputs))
    for use_plugin in (False, True):
        flat_inputs = keras.tree.flatten(inputs)
        outputs = run_file(path, format, flat_inputs, call_count * use_plugin, use_plugin)
        for actual, reference in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(actual, reference, rtol=1e-5, atol=atol, strict=True)


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def perturb_rank_weights(model):
    """Gives each channel its own weights, as training does."""
    for index, weight in enumerate(model.weights):
        if weight.name == "rank_weights":
            weight.assign(weight * (1 + 0.1 * draw_normal(*weight.shape, seed=index)))
    return model
