"""Padded and unpadded sequences give equal results, and padding needs no valid label."""

import functools

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordpool_keras as opk
from tests.guidebp.examples import create_logits_and_labels
from tests.support import compute_vjp, jit_on_jax, to_numpy

TOKENS, LABELS = np.array([[1, 2, 3], [3, 1, 1]]), np.array([[0, 1, 2], [3, 0, 1]])


def pad(array, value):
    return np.pad(array, [(0, 0), (0, 2)] + [(0, 0)] * (array.ndim - 2), constant_values=value)


@pytest.mark.parametrize("plain", [False, True], ids=["GuideBPModel", "plain"])
def test_padding_changes_no_log_or_weight(plain):
    labels, results = np.eye(4, dtype="float32")[LABELS], []
    for x, y in [(TOKENS, labels), (pad(TOKENS, 0), pad(labels, -1))]:
        inputs = keras.Input((None,), dtype="int32")
        initializers = (keras.initializers.RandomNormal(stddev=2, seed=seed) for seed in range(2))
        branches = [
            keras.layers.Embedding(4, 4, initializer, mask_zero=True)(inputs)
            for initializer in initializers
        ]
        metrics = [opk.metrics.BranchAccuracy(1), opk.metrics.EnsembleAccuracy("strong")]
        if plain:
            model = keras.Model(inputs, opk.layers.StackBranches()(branches))
        else:
            model = opk.models.GuideBPModel(inputs, branches)
            metrics += ["accuracy", keras.metrics.Precision(), keras.metrics.AUC()]
        loss = opk.models.GuideBPModel.default_loss()
        model.compile(keras.optimizers.SGD(5.0), loss, metrics=metrics)
        monitor = opk.callbacks.BranchMonitor(x, y, prefix="monitor_")
        logs = model.fit(x, y, validation_data=(x, y), callbacks=[monitor], verbose=0).history
        if plain and keras.backend.backend() == "jax":  # Keras' own step drops the mask
            del logs["branch_1_accuracy"], logs["strong_accuracy"]
        assert logs["val_strong_accuracy"][0] > 0
        results.append([*np.ravel(list(logs.values())), *np.ravel(model.get_weights())])
    assert np.isfinite(results).all()
    assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(
    "create_loss",
    [opk.losses.GuideBP, opk.losses.AveragedLogits, opk.losses.BinaryIndependentBranches],
)
def test_padding_may_contain_nan(create_loss):
    logits, labels = create_logits_and_labels((2, 3, 4, 4), "float32")
    labels, mask = np.eye(4, dtype="float32")[labels], pad(np.ones((2, 3), bool), False)

    class Padding(keras.layers.Identity):
        def compute_mask(self, inputs, previous_mask):
            return keras.ops.convert_to_tensor(mask)

    def compute_derivatives(loss, logits):
        return jit_on_jax(functools.partial(compute_vjp, loss))([logits], np.float32(1))

    value, gradient = compute_derivatives(lambda x: create_loss()(labels, x), logits)
    padded = compute_derivatives(
        lambda x: create_loss()(pad(labels, np.nan), Padding()(x)), pad(logits, np.nan)
    )
    assert_allclose(to_numpy(padded[0]), to_numpy(value), atol=1e-6)
    assert_allclose(to_numpy(padded[1]), pad(to_numpy(gradient), 0), atol=1e-6)
