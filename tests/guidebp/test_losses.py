import functools
import math

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordpool_keras as opk
from tests.guidebp import paper
from tests.guidebp.examples import DTYPE, SHAPES, TOLERANCE, compile_graph, create_logits_and_labels
from tests.support import compute_vjp, jit_on_jax, to_numpy

LOSSES = {
    "paper": (opk.losses.GuideBP, {"routed": 1}),
    "with branches": (functools.partial(opk.losses.GuideBP, 2), {"routed": 1, "branch": 2}),
    "mixed": (
        functools.partial(opk.losses.GuideBP, 0.3, 0.5, 0.2),
        {"routed": 0.2, "branch": 0.3, "ensemble": 0.5},
    ),
    "averaged": (opk.losses.AveragedLogits, {"ensemble": 1}),
    "independent": (opk.losses.IndependentBranches, {"branch": 1}),
}
for_each_loss = pytest.mark.parametrize(("create_loss", "terms"), LOSSES.values(), ids=LOSSES)
for_each_label_format = pytest.mark.parametrize("soft", [False, True], ids=["integer", "soft"])


def create_soft_labels(shape):
    """Returns class weights that include zeros."""
    weights = np.random.default_rng(1).uniform(0.1, 1, (*shape[:-2], shape[-1])).astype(DTYPE)
    weights[0, ..., 0] = 0
    return weights / weights.sum(-1, keepdims=True)


@for_each_loss
@for_each_label_format
@pytest.mark.parametrize("shape", SHAPES)
def test_loss_and_gradient_match_paper(create_loss, terms, soft, shape):
    logits, labels = create_logits_and_labels(shape)
    targets = create_soft_labels(shape) if soft else np.eye(shape[-1])[labels]
    upstream = np.random.default_rng(2).normal(size=shape[:-2]).astype(DTYPE)
    loss = functools.partial(create_loss(reduction=None, dtype=DTYPE), targets if soft else labels)
    value, gradient = jit_on_jax(functools.partial(compute_vjp, loss))([logits], upstream)

    paper_loss = functools.partial(paper.loss, **terms)
    expected_gradient = paper.map_samples(
        lambda x, target: paper.estimate_gradient(lambda x: paper_loss(x, target), x),
        logits,
        targets,
    )
    expected = paper.map_samples(paper_loss, logits, targets)
    assert_allclose(to_numpy(value), expected, **TOLERANCE)
    assert_allclose(to_numpy(gradient), expected_gradient * upstream[..., None, None], **TOLERANCE)


def test_large_compiled_batch_matches_small_batch():
    logits, labels = create_logits_and_labels((64, 3, 200), "float32")
    one_hot, one_soft_row = np.eye(200, dtype="float32")[[labels, labels]]
    one_soft_row[5] = 0.9 * one_hot[5] + 0.1 / 200
    loss = LOSSES["mixed"][0](reduction=None)

    def compute_derivatives(targets, logits):
        ones = np.ones(logits.shape[0], "float32")
        value, targets_gradient, logits_gradient = compute_vjp(loss, [targets, logits], ones)
        second = compute_vjp(lambda x: compute_vjp(loss, [targets, x], ones)[2], [logits], logits)[
            1
        ]
        return value, targets_gradient, logits_gradient, second

    run_large, run_small = compile_graph(compute_derivatives), jit_on_jax(compute_derivatives)
    for targets in (one_hot, one_soft_row):
        results = run_large(targets, logits), run_small(targets[:8], logits[:8])
        for actual, expected in zip(*results, strict=True):
            assert_allclose(to_numpy(actual)[:8], to_numpy(expected), atol=2e-5)


@for_each_loss
@pytest.mark.parametrize("one_hot", [False, True])
def test_label_smoothing_equals_soft_labels(create_loss, terms, one_hot):
    logits, labels = create_logits_and_labels((4, 4, 4))
    loss = create_loss(label_smoothing=0.2, reduction=None, dtype=DTYPE)
    targets = np.eye(4)[labels]
    expected = paper.map_samples(
        functools.partial(paper.loss, **terms), logits, 0.8 * targets + 0.05
    )
    assert_allclose(
        to_numpy(jit_on_jax(loss)(targets if one_hot else labels, logits)), expected, **TOLERANCE
    )


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(
    ("ignore_class", "reduction"),
    [(255, "sum_over_batch_size"), (-1, None), (2, "mean_with_sample_weight")],
)
def test_ignore_class_matches_keras(ignore_class, one_hot, reduction):
    logits, labels = create_logits_and_labels((3, 4, 1, 4), "float32")
    labels[:, 1], weights = ignore_class, np.arange(12, dtype="float32").reshape(3, 4)
    options = {"ignore_class": ignore_class, "reduction": reduction}
    keras_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)
    formatted = (labels[..., None] == np.arange(4)).astype("float32") if one_hot else labels
    actual = jit_on_jax(opk.losses.GuideBP(**options))(formatted, logits, weights)
    assert_allclose(
        to_numpy(actual), to_numpy(keras_loss(labels, logits[:, :, 0], weights)), rtol=1e-5
    )


@for_each_label_format
def test_zero_sample_weight_permits_any_label(soft):
    logits, labels = create_logits_and_labels((3, 3, 3), "float32")
    labels = create_soft_labels(logits.shape) if soft else labels
    loss, invalid_labels = opk.losses.GuideBP(1, 1, reduction="sum"), labels.copy()
    invalid_labels[2] = np.nan if soft else 255
    weighted = functools.partial(loss, invalid_labels, sample_weight=np.array([1, 1, 0]))
    value, gradient = map(
        to_numpy, jit_on_jax(functools.partial(compute_vjp, weighted))([logits], np.float32(1))
    )
    assert value == pytest.approx(to_numpy(jit_on_jax(loss)(labels[:2], logits[:2])))
    assert np.isfinite(gradient).all() and not gradient[2].any()


def test_soft_label_gradient():
    create_loss, terms = LOSSES["mixed"]
    logits, _ = create_logits_and_labels((1, 3, 4))
    loss = functools.partial(create_loss(dtype=DTYPE), y_pred=logits)
    run = jit_on_jax(functools.partial(compute_vjp, loss))
    _, gradient = run([create_soft_labels(logits.shape)], np.ones((), DTYPE))
    expected = [paper.loss(logits[0], one_hot, **terms) for one_hot in np.eye(4)]
    assert_allclose(to_numpy(gradient)[0], expected, **TOLERANCE)


@for_each_label_format
def test_second_derivatives(soft):
    logits, labels = create_logits_and_labels((3, 3, 3))
    loss = functools.partial(
        LOSSES["mixed"][0](dtype=DTYPE), create_soft_labels(logits.shape) if soft else labels
    )
    direction = np.random.default_rng(3).normal(size=logits.shape).astype(DTYPE)

    def compute_gradient(x):
        return compute_vjp(loss, [x], np.ones((), DTYPE))[1]

    compute_gradient = jit_on_jax(compute_gradient)
    forward, backward = (
        to_numpy(compute_gradient(logits + step * direction)) for step in (1e-3, -1e-3)
    )
    curvature = to_numpy(compute_vjp(compute_gradient, [logits], direction)[1])
    assert_allclose(curvature, (forward - backward) / 2e-3, atol=2e-4)


@for_each_label_format
@pytest.mark.parametrize("classes", [2, 7, 199])
def test_first_tied_branch_receives_whole_gradient(soft, classes):
    single, labels = create_logits_and_labels((3, 1, classes), "float32")
    labels = np.eye(classes, dtype="float32")[labels] if soft else labels
    loss = functools.partial(opk.losses.GuideBP(), labels)
    single_gradient, tripled_gradient = (
        to_numpy(jit_on_jax(functools.partial(compute_vjp, loss))([logits], np.float32(1))[1])
        for logits in (single, np.tile(single, (1, 3, 1)))
    )
    assert_allclose(tripled_gradient[:, :1], single_gradient, atol=1e-6)
    assert not tripled_gradient[:, 1:].any()


@for_each_loss
@for_each_label_format
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_extreme_logits_stay_finite(create_loss, terms, soft, dtype):
    correct, incorrect, masked = [1e4, -1e4, -1e4], [-1e4, 1e4, -1e4], [0, -np.inf, -np.inf]
    logits = np.array(
        [[correct, correct], [incorrect, incorrect], [masked, masked], [masked, [0, 0, -np.inf]]]
    )
    labels = np.eye(3, dtype="float32")[[0] * 4] if soft else np.zeros(4, "int32")
    loss = functools.partial(create_loss(reduction=None, dtype=dtype), labels)
    value, gradient = map(
        to_numpy, compute_vjp(loss, [logits.astype(dtype)], np.ones(4, "float32"))
    )
    half_masked = math.log(2) * (terms.get("routed", 0) + terms.get("branch", 0) / 2)
    assert_allclose(value, [0, 2e4 * sum(terms.values()), 0, half_masked], rtol=1e-6, atol=1e-6)
    assert np.isfinite(gradient).all()
    assert gradient[1, 0, 0] < 0 < gradient[1, 0, 1]


@pytest.mark.tensorflow
@for_each_label_format
def test_graph_accepts_empty_batch(soft):
    import tensorflow as tf

    labels = tf.zeros((0, 4) if soft else 0)
    loss = functools.partial(opk.losses.GuideBP(1, 1, reduction=None), labels)
    value, gradient = tf.function(compute_vjp)(loss, [tf.zeros((0, 3, 4))], tf.zeros(0))
    assert (value.shape, gradient.shape) == ((0,), (0, 3, 4))


def test_common_offset_preserves_accuracy():
    logits, labels = create_logits_and_labels((4, 4, 4), "float32")
    shifted = logits + np.float32(1e4)
    loss = jit_on_jax(opk.losses.GuideBP(1, 1, reduction=None))
    expected = to_numpy(loss(labels, shifted - np.float32(1e4)))
    assert_allclose(to_numpy(loss(labels, shifted)), expected, atol=1e-5)


def test_half_precision_does_not_round_the_labels():
    logits = np.zeros((1, 2, 3000), "float16")
    logits[..., 2049] = 50
    assert (
        to_numpy(jit_on_jax(opk.losses.GuideBP(dtype="float16"))(np.array([2049]), logits)) < 1e-6
    )


def test_sample_weights_follow_the_batch_axis():
    logits, labels = create_logits_and_labels((3, 3, 3, 3, 3), "float32")
    unweighted = to_numpy(jit_on_jax(opk.losses.GuideBP(reduction=None))(labels, logits))
    for shape in [(3,), (3, 1), (3, 3, 3), (3, 3, 3, 1)]:
        weights = np.arange(math.prod(shape), dtype="float32").reshape(shape)
        expected = np.mean(unweighted.reshape(weights.size, -1) * weights.reshape(-1, 1))
        actual = jit_on_jax(opk.losses.GuideBP())(labels, logits, weights)
        assert_allclose(to_numpy(actual), expected, rtol=1e-5)


@pytest.mark.tensorflow  # independent of the backend
@for_each_loss
def test_config_round_trip(create_loss, terms):
    logits, labels = create_logits_and_labels((4, 4, 4))
    loss = create_loss(
        reduction="sum", name="custom", dtype=DTYPE, label_smoothing=0.1, ignore_class=1
    )
    copy = keras.losses.deserialize(keras.losses.serialize(loss))
    assert (copy.name, copy.dtype) == ("custom", DTYPE)
    assert to_numpy(copy(labels, logits)) == to_numpy(loss(labels, logits))


@for_each_loss
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 4], "from 0 to 3. Received: label=4"),
        ([-1, 0], "Received: label=-1"),
        ([0, 1.5], "Received: label=1.5"),
        ([0, np.nan], "Received: label=nan"),
        ([[1, 0, 0, 0], [0, 0, 0, 0]], "must sum to 1"),
        ([[1, 0, 0, 0], [0, 1, 1, 0]], "must sum to 1.*BinaryGuideBP"),
        ([[1, 0, 0, 0], [-1, 1, 1, 0]], "must not be negative"),
        ([0], r"labels.shape=\(1,\)"),
        (np.zeros((2, 3)), r"labels.shape=\(2, 3\)"),
        (np.ones((2, 3, 4)), r"labels.shape=\(2, 3, 4\)"),
    ],
)
def test_invalid_labels_raise_value_error(create_loss, terms, labels, message):
    with pytest.raises(ValueError, match=message):
        create_loss()(np.array(labels, "float32"), np.zeros((2, 3, 4), "float32"))


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ([np.zeros((2, 4))] * 2, "StackBranches.*list of 2 tensors"),
        (np.zeros((2, 4)), r"StackBranches.*shape=\(2, 4\)"),
        (np.zeros((2, 3, 1)), "at least two classes.*BinaryGuideBP"),
    ],
)
def test_invalid_logits_raise_value_error(logits, message):
    with pytest.raises(ValueError, match=message):
        opk.losses.GuideBP()(np.zeros(2), logits)


@pytest.mark.parametrize(
    "option",
    [
        {"branch_weight": -1},
        {"ensemble_weight": math.nan},
        {"routed_weight": 0},
        {"label_smoothing": 2},
        {"ignore_class": 0.5},
    ],
)
def test_invalid_options_raise_value_error(option):
    [(name, value)] = option.items()
    with pytest.raises(ValueError, match=f"{name}={value}"):
        opk.losses.GuideBP(**option)


@pytest.mark.tensorflow
def test_invalid_label_raises_in_graph_and_is_nan_under_xla():
    import tensorflow as tf

    signature = [tf.TensorSpec([None], "int32"), tf.TensorSpec([None, 3, 4])]
    loss = opk.losses.GuideBP(reduction=None)
    graph, xla = (
        tf.function(lambda labels, logits: loss(labels, logits), signature, jit_compile=jit)
        for jit in (False, True)
    )
    logits = tf.zeros((3, 3, 4))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"from 0 to 3.*\[7\]"):
        graph([0, 7, 1], logits)
    assert np.isnan(xla([4, 0, -1], logits)).tolist() == [True, False, True]
    assert np.isnan(graph([0], logits)).all() and np.isnan(xla([0], logits)).all()


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_invalid_label_is_nan_under_jax_jit():
    losses = jit_on_jax(opk.losses.GuideBP(reduction=None))(
        np.array([4, 0, -1]), np.zeros((3, 3, 4))
    )
    assert np.isnan(losses).tolist() == [True, False, True]


@pytest.mark.tensorflow
@for_each_label_format
def test_no_tensor_is_larger_than_the_logits(soft):
    import tensorflow as tf

    logits = tf.zeros((2, 3, 1000))
    labels = tf.fill((2, 1000), 1e-3) if soft else tf.zeros(2)
    loss = functools.partial(opk.models.GuideBPModel.default_loss(), labels)
    graph = tf.function(lambda x: compute_vjp(loss, [x], 1.0)).get_concrete_function(logits).graph
    sizes = {out.shape.num_elements() for op in graph.get_operations() for out in op.outputs}
    assert max(sizes) == 2 * 3 * 1000
