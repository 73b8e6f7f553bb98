"""Sigmoid heads match the paper's rules for two classes, for each label."""

import functools

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordpool_keras as opk
from tests.guidebp import paper
from tests.guidebp.examples import (
    DTYPE,
    TOLERANCE,
    build_guidebp_model,
    create_blobs,
    create_logits_and_labels,
)
from tests.support import compute_vjp, jit_on_jax, to_numpy

MIXED = {"branch": 0.3, "ensemble": 0.5, "routed": 0.2}
create_mixed_loss = functools.partial(opk.losses.BinaryGuideBP, *MIXED.values())


def create_soft_targets(shape):
    return np.random.default_rng(1).choice([0, 1, 0.3], (*shape[:-2], shape[-1])).astype(DTYPE)


@pytest.mark.parametrize(
    ("create_loss", "terms"),
    [
        (opk.losses.BinaryGuideBP, {"routed": 1}),
        (create_mixed_loss, MIXED),
        (opk.losses.BinaryAveragedLogits, {"ensemble": 1}),
        (opk.losses.BinaryIndependentBranches, {"branch": 1}),
    ],
)
@pytest.mark.parametrize("shape", [(3, 3, 3, 3), (5, 2, 1)])
def test_loss_and_gradients(create_loss, terms, shape):
    logits, targets = create_logits_and_labels(shape)[0], create_soft_targets(shape)
    loss = keras.losses.deserialize(
        keras.losses.serialize(create_loss(reduction=None, dtype=DTYPE))
    )
    results = jit_on_jax(functools.partial(compute_vjp, loss))(
        [targets, logits], np.ones(shape[:-2], DTYPE)
    )
    paper_loss = functools.partial(paper.binary_loss, **terms)
    formulas = [
        paper_loss,
        lambda z, t: paper.estimate_gradient(lambda t: paper_loss(z, t), t),
        lambda z, t: paper.estimate_gradient(lambda z: paper_loss(z, t), z),
    ]
    for result, formula in zip(results, formulas, strict=True):
        assert_allclose(to_numpy(result), paper.map_samples(formula, logits, targets), **TOLERANCE)


def test_ties_extremes_and_nan():
    logits = np.array([[[1, 1e4, 1e4]] * 2, [[0, 0, 0], [0, np.nan, 0]]], "float32")
    loss = functools.partial(opk.losses.BinaryGuideBP(reduction=None), np.array([[0, 1, 0]] * 2))
    value, gradient = map(
        to_numpy, jit_on_jax(functools.partial(compute_vjp, loss))([logits], np.float32([3, 3]))
    )
    assert_allclose(value, [(np.log1p(np.e) + 1e4) / 3, np.nan], rtol=1e-6)
    assert_allclose(gradient[0], [[1 / (1 + np.exp(-1)), 0, 1], [0, 0, 0]], atol=1e-6)


def test_smoothing_matches_keras_and_excludes_ignored_labels():
    logits, targets = create_logits_and_labels((3, 1, 3), "float32")[0], np.eye(3, dtype="float32")
    keras_loss = keras.losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2)
    expected = to_numpy(keras_loss(targets[:2, :2], logits[:2, 0, :2]))
    targets[2] = targets[:, 2] = -1
    actual = jit_on_jax(create_mixed_loss(label_smoothing=0.2, ignore_class=-1))(targets, logits)
    assert to_numpy(actual) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0, 2]], "between 0 and 1"),
        ([[0, np.nan]], "between 0 and 1"),
        ([1], "binary labels of shape"),
    ],
)
def test_invalid_labels_raise_value_error(labels, message):
    with pytest.raises(ValueError, match=message):
        create_mixed_loss()(np.array(labels), np.zeros((1, 3, 2)))


@pytest.mark.parametrize("mode", ["mean", "strong"])
def test_inference(mode):
    logits, present = create_logits_and_labels((4, 4, 4))[0], np.tri(4, k=-1, dtype=bool)
    combine = jit_on_jax(lambda x, present: opk.ops.combine_branches(x, mode, present, binary=True))
    combined = to_numpy(combine(logits, present))
    assert not combined[0].any()
    for i in range(1, 4):
        pairs = [getattr(paper, mode)(z) for z in paper.expand_to_two_classes(logits[i, :i])]
        assert_allclose(combined[i], np.diff(pairs)[:, 0], **TOLERANCE)


def test_binary_loss_makes_model_multi_label():
    x, _ = create_blobs(64)
    not_ignored, y = np.random.default_rng(0).random((64, 4)) > 0.2, x[:, :4] > 0.3
    labels = np.where(not_ignored, y, -1)
    model = build_guidebp_model(count=2)
    metrics = ["accuracy", keras.metrics.Recall(), opk.metrics.BranchAccuracy(1)]
    model.compile(keras.optimizers.Adam(0.1), create_mixed_loss(ignore_class=-1), metrics=metrics)
    callbacks = [opk.callbacks.BranchMonitor(x, labels, prefix="monitor_")]
    logs = model.fit(
        x, labels, 4, 1, 0, callbacks, validation_data=(x, labels), validation_batch_size=64
    ).history

    branches = to_numpy(model.branch_model()(x))
    assert_allclose(to_numpy(model(x)), branches.mean(1), atol=1e-6)
    is_correct, is_branch_correct = (
        ((z > 0) == y)[not_ignored] for z in (branches.mean(1), branches[:, 1])
    )
    names = [
        "val_accuracy",
        f"val_{metrics[1].name}",
        "val_branch_1_accuracy",
        "monitor_branch_1_accuracy",
    ]
    expected = [
        is_correct.mean(),
        is_correct[y[not_ignored]].mean(),
        is_branch_correct.mean(),
        is_branch_correct.mean(),
    ]
    assert [logs[name][-1] for name in names] == pytest.approx(expected)
    assert 0.85 < is_correct.mean() < 1
    with pytest.raises(ValueError, match="heads are binary"):
        model.compile(loss=opk.losses.GuideBP())


@pytest.mark.parametrize("plain", [False, True], ids=["GuideBPModel", "plain"])
def test_single_logit_heads_learn_by_default(plain):
    x, y = create_blobs(64)
    inputs = keras.Input((6,))
    heads = [keras.layers.Dense(1)(inputs) for _ in range(2)]
    if plain:
        model = keras.Model(inputs, opk.layers.StackBranches()(heads))
        model.compile(
            keras.optimizers.Adam(0.1),
            create_mixed_loss(),
            metrics=[opk.metrics.EnsembleAccuracy()],
        )
    else:
        model = opk.models.GuideBPModel(inputs, heads)
        model.compile(keras.optimizers.Adam(0.1), metrics=["accuracy"])
    logs = model.fit(x, y % 2, 8, epochs=3, verbose=0).history
    assert logs["mean_accuracy" if plain else "accuracy"][-1] > 0.95
