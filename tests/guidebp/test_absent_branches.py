"""A sample with absent branches is treated as if the model had only the others."""

import functools

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordpool_keras as opk
from tests.guidebp import paper
from tests.guidebp.examples import build_multimodal_model, create_blobs, create_logits_and_labels
from tests.support import compute_vjp, jit_on_jax, to_numpy

# Every subset of three branches, from none to all.
PRESENT = (np.arange(8)[:, None] >> np.arange(3) & 1).astype(bool)


def create_logits_with_invalid_values():
    logits, labels = create_logits_and_labels((8, 3, 4), "float32")
    logits[~PRESENT] = [np.nan, np.inf, -np.inf, 1e30]
    return logits, labels


@pytest.mark.parametrize("form", ["integer", "soft", "binary"])
@pytest.mark.parametrize("weights", [(0, 0, 1), (0.3, 0.5, 0.2)], ids=["paper", "mixed"])
def test_losses_and_gradients(form, weights):
    logits, labels = create_logits_with_invalid_values()
    targets = np.eye(4)[labels] if form == "integer" else 0.6 * np.eye(4)[labels] + 0.1
    make = opk.losses.BinaryGuideBP if form == "binary" else opk.losses.GuideBP
    given = labels if form == "integer" else targets.astype("float32")
    loss = functools.partial(make(*weights, reduction=None), given, present=PRESENT)
    results = jit_on_jax(functools.partial(compute_vjp, loss))([logits], np.ones(8, "float32"))

    terms = dict(zip(("branch", "ensemble", "routed"), weights, strict=True))
    values, slopes = np.zeros(8), np.zeros(logits.shape)
    for i, kept in enumerate(PRESENT[1:], start=1):
        formula = paper.binary_loss if form == "binary" else paper.loss
        literal = functools.partial(formula, target=targets[i], **terms)
        values[i] = literal(logits[i, kept])
        slopes[i, kept] = paper.estimate_gradient(literal, logits[i, kept])
    for result, expected in zip(results, (values, slopes), strict=True):
        assert_allclose(to_numpy(result), expected, atol=2e-5)


def test_layers_and_ops():
    logits, labels = create_logits_with_invalid_values()
    inputs = [keras.Input((3, 4)), keras.Input((3,)), keras.Input((), dtype="int32")]
    masked = opk.layers.MaskBranches()(inputs[:2])
    outputs = [opk.layers.CombineBranches(mode)(masked) for mode in ("mean", "strong")]
    outputs.append(opk.layers.WeakestLogitRouting()([masked, inputs[2]]))
    model = keras.Model(inputs, outputs)
    mean, strong, routed = model.predict_on_batch([logits, PRESENT.astype("float32"), labels])
    weakness = to_numpy(jit_on_jax(opk.ops.weakness)(logits, labels, PRESENT))
    assert_allclose([mean[0], strong[0]], np.log(1 / 4), atol=1e-6)
    for i, kept in enumerate(PRESENT[1:], start=1):
        own = logits[i, kept]
        assert_allclose(mean[i], paper.mean(own), atol=1e-5)
        assert_allclose(strong[i], paper.strong(own), atol=1e-5)
        assert_allclose(routed[i], paper.route(own, labels[i]), atol=1e-5)
        assert_allclose(
            weakness[i, kept], paper.weakness(paper.log_softmax(own), labels[i]), atol=1e-5
        )
    assert (weakness[1:][~PRESENT[1:]] == -np.inf).all()


def test_present_per_sample_covers_every_position():
    logits, labels = create_logits_and_labels((3, 3, 3, 3), "float32")
    present, loss = ~np.eye(3, dtype=bool), opk.losses.GuideBP(1, 1, reduction=None)
    expected = jit_on_jax(loss)(labels, np.stack([logits[i][:, present[i]] for i in range(3)]))
    for form in (present, np.repeat(present[:, None], 3, axis=1)):
        assert_allclose(
            to_numpy(jit_on_jax(loss)(labels, logits, present=form)), to_numpy(expected), atol=1e-5
        )
    with pytest.raises(ValueError, match=r"present\.shape=\(3,\)"):
        loss(labels, logits, present=present[0])


def create_multimodal_data():
    """Sixteen samples with every pattern of presence, and the first four with none."""
    x, y = create_blobs()
    return [x, x[:, ::-1].copy(), PRESENT[:4, :2].repeat(4, axis=0)], y


@pytest.mark.parametrize("jit_compile", ["auto", pytest.param(True, marks=pytest.mark.tensorflow)])
def test_every_log_of_a_model(jit_compile):
    (*x, present), y = create_multimodal_data()
    model = build_multimodal_model()
    metrics = ["accuracy", opk.metrics.EnsembleAccuracy(), opk.metrics.BranchAccuracy(1)]
    model.compile(keras.optimizers.SGD(0.0), metrics=metrics, jit_compile=jit_compile)
    logits = to_numpy(model.branch_model()([*x, np.ones_like(present)]))
    own = [(logits[i, present[i]], y[i]) for i in range(4, 16)]
    accuracy = np.mean([paper.mean(z).argmax() == label for z, label in own])
    alone = [np.mean((logits[:, j].argmax(-1) == y)[present[:, j]]) for j in range(2)]
    terms = {"routed": 1 / 7, "branch": 3 / 7, "ensemble": 3 / 7}
    expected = {
        "loss": np.mean([paper.loss(z, np.eye(4)[label], **terms) for z, label in own]),
        "accuracy": accuracy,
        "mean_accuracy": accuracy,
        "branch_1_accuracy": alone[1],
        "seen_branch_0_accuracy": alone[0],
    }
    x = [*(np.where(present[:, [j]], x[j], 1e4) for j in range(2)), present]
    monitor = opk.callbacks.BranchMonitor(x, y, prefix="seen_")
    logs = model.fit(x, y, callbacks=[monitor], verbose=0).history
    assert {name: logs[name][0] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("remat_mode", [None, "full"])
@pytest.mark.parametrize("is_plain", [False, True], ids=["GuideBPModel", "plain"])
def test_training_and_validation_logs_exclude_absent_branches(is_plain, remat_mode):
    if remat_mode and keras.backend.backend() == "mlx":
        pytest.skip("MLX has no rematerialization")
    x, y = create_multimodal_data()
    with keras.RematScope(remat_mode):
        model = build_multimodal_model()
        model = keras.Model(model.input, model.branch_model().output) if is_plain else model
    for variable in model.weights:  # Branch 0 is then right wherever it is present.
        variable.assign(np.eye(6, 4) if variable.ndim == 2 else np.zeros(4))
    x[0] = 2 * np.eye(4, 6, dtype="float32")[y]
    loss = opk.losses.GuideBP()
    model.compile(
        keras.optimizers.SGD(0.0),
        loss,
        metrics=[opk.metrics.BranchAccuracy(0)],
        # Keras cannot rematerialize any layer with a `training` argument in a TensorFlow graph.
        run_eagerly=keras.backend.backend() == "tensorflow",
    )
    logs = model.fit(x, y, validation_data=(x, y), verbose=0).history
    assert logs["branch_0_accuracy"] == logs["val_branch_0_accuracy"] == [1]
    expected = to_numpy(loss(y, np.stack(x[:2], axis=1)[..., :4], present=x[2]))
    assert_allclose([logs["loss"], logs["val_loss"]], expected, rtol=1e-5)


def test_branch_that_is_never_present_gets_no_gradient():
    (*x, present), y = create_multimodal_data()
    x = [*x, present & [False, True]]
    model = build_multimodal_model()
    model.compile("adam")
    before = [layer.get_weights() for layer in model.layers if layer.weights]
    logs = model.fit(x, y, callbacks=[opk.callbacks.BranchMonitor(x, y)], verbose=0).history
    after = [layer.get_weights() for layer in model.layers if layer.weights]
    assert [(new[0] != old[0]).any() for new, old in zip(after, before, strict=True)] == [0, 1]
    assert [logs[f"branch_{j}_gradient_share"] for j in range(2)] == [[0], [1]]


def wrap_model(model, _):
    inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in model.inputs]
    outer = opk.models.GuideBPModel(inputs, model.branch_model()(inputs), "strong", binary=True)
    outer.compile("sgd")
    return outer


def clone_model(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


def reload_model(name, model, directory):
    model.save(directory / name)
    return keras.saving.load_model(directory / name)


@pytest.mark.parametrize(
    "copy",
    [
        wrap_model,
        clone_model,
        *(functools.partial(reload_model, name) for name in ("m.keras", "m.h5")),
    ],
    ids=["wrapped", "cloned", "keras", "h5"],
)
def test_copies_keep_every_setting(copy, tmp_path):
    x, y = create_multimodal_data()
    y = np.eye(4)[y]
    model = build_multimodal_model(inference="strong", binary=True)
    model.compile("sgd")
    copied = copy(model, tmp_path)
    assert (type(copied), copied.inference, copied.binary) == (
        opk.models.GuideBPModel,
        "strong",
        True,
    )
    assert_allclose(to_numpy(copied(x)), to_numpy(model(x)))
    losses = (to_numpy(each.compute_loss(x, y)) for each in (copied, model))
    assert_allclose(*losses)


def test_present_must_be_part_of_the_graph():
    inputs = keras.Input((2, 4))
    with pytest.raises(ValueError, match="`present` must be a Keras tensor"):
        opk.models.GuideBPModel(inputs, inputs, present=np.ones((1, 2), bool))
