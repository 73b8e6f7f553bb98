import keras
import numpy as np
import pytest

import ordpool_keras as opk
from tests.guidebp import paper
from tests.guidebp.examples import (
    build_guidebp_model,
    build_stacked_model,
    create_blobs,
    create_logits_and_labels,
)
from tests.support import to_numpy


@pytest.mark.parametrize(
    ("metric", "argument", "scores"),
    [
        (opk.metrics.EnsembleAccuracy, "mean", paper.mean),
        (opk.metrics.EnsembleAccuracy, "strong", paper.strong),
        (opk.metrics.BranchAccuracy, 1, lambda logits: logits[1]),
        (opk.metrics.BranchAccuracy, -1, lambda logits: logits[-1]),
    ],
)
def test_weighted_accuracy_when_all_sizes_are_equal(metric, argument, scores):
    logits, labels = create_logits_and_labels((4, 4, 4, 4, 4), "float32")
    weights = np.array([1, 0, 2, 5], "float32")
    correct = paper.map_samples(scores, logits).argmax(-1) == labels
    expected = np.average(correct.mean((1, 2)), weights=weights)
    config = keras.metrics.serialize(metric(argument))
    for formatted in (labels, labels[..., None], 0.6 * np.eye(4)[labels] + 0.1):
        result = keras.metrics.deserialize(config)(formatted.astype("float32"), logits, weights)
        assert to_numpy(result) == pytest.approx(expected)


def test_invalid_arguments_raise_value_error():
    logits = np.zeros((2, 3, 4), "float32")
    with pytest.raises(ValueError, match=r"3 branches.*branch=3"):
        opk.metrics.BranchAccuracy(3)(np.zeros(2), logits)
    with pytest.raises(ValueError, match="Received: label=4"):
        opk.metrics.EnsembleAccuracy()(np.array([0, 4]), logits)
    with pytest.raises(ValueError, match="'vote'"):
        opk.metrics.EnsembleAccuracy("vote")
    with pytest.raises(ValueError, match="`y` is required"):
        opk.callbacks.BranchMonitor(logits)


@pytest.mark.parametrize("build", [build_guidebp_model, build_stacked_model])
def test_monitor_logs_accuracy_and_gradient_share(build):
    x, y = create_blobs()
    model = build()
    model.compile("sgd", opk.losses.GuideBP(), metrics=[opk.metrics.BranchAccuracy(2)])
    callbacks = [
        opk.callbacks.BranchMonitor(x, y, batch_size=8, prefix="monitor_"),
        keras.callbacks.EarlyStopping("branch_2_accuracy", patience=5),
    ]
    history = model.fit(x, y, epochs=2, callbacks=callbacks, verbose=0).history

    logits = to_numpy((model.branch_model() if build is build_guidebp_model else model)(x))
    routed = paper.map_samples(paper.route, logits, y)
    gradient = np.abs(np.exp(paper.log_softmax(routed)) - np.eye(4)[y])
    weakest = paper.map_samples(paper.weakness, paper.log_softmax(logits), y).argmax(1)
    for branch in range(4):
        _, accuracy = history[f"monitor_branch_{branch}_accuracy"]
        _, fraction = history[f"monitor_branch_{branch}_gradient_share"]
        assert accuracy == pytest.approx(np.mean(logits[:, branch].argmax(-1) == y))
        assert fraction == pytest.approx(
            gradient[weakest == branch].sum() / gradient.sum(), abs=1e-5
        )
