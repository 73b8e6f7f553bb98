import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ordpool_keras as opk
from ordpool_keras.ops.routing import compute_routing
from tests.guidebp import paper
from tests.guidebp.examples import DTYPE, SHAPES, TOLERANCE, create_logits_and_labels
from tests.support import compute_vjp, draw_tied_values, jit_on_jax, to_numpy


@pytest.mark.parametrize("shape", SHAPES)
def test_weakness_and_routing_match_paper_for_each_label_format(shape):
    logits, labels = create_logits_and_labels(shape)
    weakness = paper.map_samples(paper.weakness, paper.log_softmax(logits), labels)
    routed = paper.map_samples(paper.route, logits, labels)
    for formatted in (labels, labels[..., None], np.eye(shape[-1], dtype="float32")[labels]):
        run = jit_on_jax(
            lambda *inputs: (opk.ops.weakness(*inputs), opk.ops.route_weakest(*inputs))
        )
        for actual, expected in zip(run(logits, formatted), (weakness, routed), strict=True):
            assert_allclose(to_numpy(actual), expected, **TOLERANCE)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("mode", ["mean", "strong"])
def test_inference_matches_paper(shape, mode):
    logits, _ = create_logits_and_labels(shape)
    expected = paper.map_samples(getattr(paper, mode), logits)
    actual = jit_on_jax(lambda x: opk.ops.combine_branches(x, mode))(logits)
    assert_allclose(to_numpy(actual), expected, **TOLERANCE)


def test_class_is_routed_to_first_weakest_branch():
    log_probs, labels = draw_tied_values((50, 6, 5), levels=1) - 1, np.arange(50) % 5
    one_hot = np.eye(5, dtype="float32")[labels, None]
    first = np.where(one_hot, log_probs.argmin(1)[:, None], log_probs.argmax(1)[:, None])
    route = jit_on_jax(lambda x: compute_routing(x, labels[:, None, None]).routes)
    routes = route(keras.ops.convert_to_tensor(log_probs))
    assert_array_equal(to_numpy(routes), np.arange(6)[:, None] == first)


@pytest.mark.parametrize("copies", [1, 2])
def test_routed_gradient_reaches_one_branch(copies):
    logits, labels = create_logits_and_labels((4, 3, 4))
    logits = np.tile(logits, (1, copies, 1))
    log_probs = paper.log_softmax(logits)
    weakest = paper.map_samples(paper.weakness, log_probs[:, :3], labels).argmax(1)
    run = jit_on_jax(lambda x, dy: compute_vjp(lambda x: opk.ops.route_weakest(x, labels), [x], dy))
    for index, one_hot in enumerate(np.eye(4, dtype=DTYPE)):
        _, gradient = run(logits, np.tile(one_hot, (4, 1)))
        is_routed = np.arange(3 * copies) == weakest[:, index, None]
        expected = is_routed[..., None] * (one_hot - np.exp(log_probs))
        assert_allclose(to_numpy(gradient), expected, **TOLERANCE)


def test_weakness_is_finite_where_paper_divides_by_zero():
    logits = np.array([[[1e4, -1e4, -np.inf], [1e4, -1e4, 0]]], "float32")
    expected = [[[1.5, -0.5, -1], [1.5, -0.5, 0]]]
    actual = jit_on_jax(opk.ops.weakness)(logits, np.array([0]))
    assert_allclose(to_numpy(actual), expected, atol=1e-6)


@pytest.mark.parametrize("branch", range(3))
def test_nan_branch_affects_only_its_sample(branch):
    logits, labels = create_logits_and_labels((2, 3, 4), "float32")
    logits[1, branch, 2] = np.nan
    for result in (
        opk.ops.route_weakest(logits, labels),
        opk.ops.combine_branches(logits, "strong"),
        opk.losses.GuideBP(reduction=None)(labels, logits),
    ):
        assert np.isfinite(to_numpy(result)[0]).all()
        assert np.isnan(to_numpy(result)[1]).all()


def test_ops_build_a_functional_model():
    logits, labels = create_logits_and_labels((4, 4, 4), "float32")
    inputs = [keras.Input((4, 4)), keras.Input((), dtype="int32")]
    outputs = [opk.ops.route_weakest(*inputs), opk.ops.combine_branches(inputs[0], "strong")]
    routed, strong = jit_on_jax(keras.Model(inputs, outputs))([logits, labels])
    assert_allclose(to_numpy(routed), paper.map_samples(paper.route, logits, labels), atol=1e-5)
    assert_allclose(to_numpy(strong), paper.map_samples(paper.strong, logits), atol=1e-5)


def test_soft_labels_and_unknown_mode_raise_value_error():
    logits = np.zeros((1, 3, 2), "float32")
    with pytest.raises(ValueError, match=r"integer or one-hot.*0\.25"):
        opk.ops.route_weakest(logits, [[0.25, 0.75]])
    with pytest.raises(ValueError, match="'max'"):
        opk.ops.combine_branches(logits, "max")
