import pickle

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ordpool_keras as opk
from tests.guidebp import paper
from tests.guidebp.examples import (
    build_guidebp_model,
    build_stacked_model,
    create_blobs,
    create_linear_branches,
    use_dtype_policy,
)
from tests.support import to_numpy

DEFAULT = {"routed": 1 / 7, "branch": 3 / 7, "ensemble": 3 / 7}


def compute_sample_losses(model, x, y):
    logits = to_numpy(model.branch_model()(x))
    return paper.map_samples(lambda *pair: paper.loss(*pair, **DEFAULT), logits, np.eye(4)[y])


def compute_combined(model, x, mode):
    return paper.map_samples(getattr(paper, mode), to_numpy(model.branch_model()(x)))


def assert_same_weights(first, second, atol=1e-6):
    for actual, expected in zip(first.get_weights(), second.get_weights(), strict=True):
        assert_allclose(actual, expected, atol=atol)


@pytest.mark.parametrize("one_hot", [False, True])
def test_the_loss_sees_the_branches_and_metrics_their_combination(one_hot):
    x, y = create_blobs()
    weights = np.arange(16, dtype="float32")
    model = build_guidebp_model(kernel_regularizer=keras.regularizers.L2(0.1))
    model.compile(
        metrics=["accuracy", opk.metrics.BranchAccuracy(1), opk.metrics.EnsembleAccuracy("strong")],
        weighted_metrics=["acc"],
    )
    labels = np.eye(4)[y] if one_hot else y
    logs = model.evaluate(x, labels, 4, sample_weight=weights, verbose=0, return_dict=True)

    penalty = sum(0.1 * np.sum(kernel**2) for kernel in model.get_weights()[::2])
    correct = compute_combined(model, x, "mean").argmax(-1) == y
    expected = {
        "loss": np.mean(compute_sample_losses(model, x, y) * weights) + penalty,
        "accuracy": correct.mean(),
        "acc": np.average(correct, weights=weights),
        "branch_1_accuracy": np.mean(to_numpy(model.branch_model()(x))[:, 1].argmax(-1) == y),
        "strong_accuracy": np.mean(compute_combined(model, x, "strong").argmax(-1) == y),
    }
    assert logs == pytest.approx(expected, rel=1e-5)


def test_it_trains_like_a_plain_model_ending_in_stack_branches():
    x, y = create_blobs()
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l2"}
    model, plain = build_guidebp_model(**penalties), build_stacked_model(**penalties)
    model.compile("sgd")
    plain.compile("sgd", model.default_loss())
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    model.fit(x, y, class_weight={0: 3.0, 1: 1.0, 2: 0.0, 3: 1.0}, **options)
    plain.fit(x, y, sample_weight=np.array([3.0, 1, 0, 1])[y], **options)
    assert_same_weights(model, plain)


def test_batch_normalisation_updates_once_a_step_and_only_in_training():
    x, y = create_blobs()
    inputs, normalise = keras.Input((6,)), keras.layers.BatchNormalization(momentum=0.5)
    model = opk.models.GuideBPModel(inputs, [keras.layers.Dense(4)(normalise(inputs))])
    model.compile(metrics=[opk.metrics.BranchAccuracy(0)])
    model.fit(x, y, validation_data=(x, y), verbose=0)
    assert_allclose(normalise.moving_mean.numpy(), x.mean(0) / 2, atol=1e-6)


def test_switching_inference_reaches_every_compiled_function():
    x, y = create_blobs(64)
    model = build_guidebp_model()
    model.compile(keras.optimizers.SGD(0.0), metrics=["accuracy"])
    accuracies = set()
    for mode in ("mean", "strong"):
        model.inference = mode
        expected = compute_combined(model, x, mode)
        accuracy = np.mean(expected.argmax(-1) == y)
        accuracies.add(accuracy)
        assert_allclose(model.predict(x, verbose=0), expected, atol=1e-5)
        logs = model.fit(x, y, validation_data=(x, y), verbose=0).history
        assert logs["accuracy"] == logs["val_accuracy"] == [accuracy]
    assert len(accuracies) == 2
    with pytest.raises(ValueError, match="'vote'"):
        model.inference = "vote"


def test_dense_prediction_with_weights_per_image():
    x, y = create_blobs(64)
    x, y, weights = x.reshape(4, 4, 4, 6), y.reshape(4, 4, 4), np.arange(4, dtype="float32")
    model = build_guidebp_model(shape=(None, None, 6))
    model.compile(weighted_metrics=["accuracy"])
    assert model.output_shape == (None, None, None, 4)
    loss = np.mean(compute_sample_losses(model, x, y).mean((1, 2)) * weights)
    accuracy = np.average(
        (compute_combined(model, x, "mean").argmax(-1) == y).mean((1, 2)), None, weights
    )
    assert model.train_on_batch(x, y, weights) == pytest.approx([loss, accuracy], rel=1e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_learns_and_reloads(policy, tmp_path):
    x, y = create_blobs(64)
    with use_dtype_policy(policy):
        model = build_guidebp_model(count=2)
        model.compile(opk.optimizers.AdaBound(0.1), metrics=["accuracy"])
        assert model.fit(x, y, epochs=15, verbose=0).history["accuracy"][-1] > 0.9
    model.save(tmp_path / "model.keras")
    outputs = to_numpy(keras.saving.load_model(tmp_path / "model.keras", compile=False)(x))
    assert_array_equal(outputs, to_numpy(model(x)))


def test_default_loss_does_not_collapse_with_an_uninformative_branch():
    x, y = create_blobs(256)
    confidences = []
    for loss in (opk.losses.GuideBP(), None):
        inputs = keras.Input((6,))
        informative = keras.layers.Dense(4, kernel_initializer="zeros")(inputs)
        uninformative = keras.layers.Dense(4, kernel_initializer="zeros", trainable=False)(inputs)
        model = opk.models.GuideBPModel(inputs, [informative, uninformative])
        model.compile(keras.optimizers.SGD(0.5), loss)
        model.fit(np.tile(x, (8, 1)), np.tile(y, 8), verbose=0)
        probs = to_numpy(keras.ops.softmax(model.branch_model()(x)))
        confidences.append(probs[range(256), 0, y].mean())
    stalled, learned = confidences
    assert stalled < 0.6 and learned > 0.9


@pytest.mark.parametrize("share_layers", [False, True])
def test_a_clone_keeps_its_class_mode_and_loss_and_switches_alone(share_layers):
    x, y = create_blobs()
    model = build_guidebp_model("strong")
    model.compile("sgd", opk.losses.GuideBP(2.0))
    clone = keras.models.clone_model(
        model,
        clone_function=(lambda layer: layer) if share_layers else None,
        call_function=lambda layer, *args, **kwargs: layer(*args, **kwargs),
    )
    clone.set_weights(model.get_weights())
    assert (type(clone), clone.inference) == (opk.models.GuideBPModel, "strong")
    assert clone.test_on_batch(x, y) == model.test_on_batch(x, y)
    clone.inference = "mean"
    assert_allclose(to_numpy(model(x)), compute_combined(model, x, "strong"), atol=1e-5)
    assert_array_equal(to_numpy(pickle.loads(pickle.dumps(clone))(x)), to_numpy(clone(x)))


def test_a_stacked_tensor_named_inputs_and_keywords(tmp_path):
    inputs = {name: keras.Input((6,), name=name) for name in ("left", "right")}
    stacked = keras.layers.Reshape((3, 4))(keras.layers.Concatenate()(list(inputs.values())))
    model = opk.models.GuideBPModel(inputs=inputs, branches=stacked, inference="strong", name="two")
    model.compile()
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    x, y = create_blobs()
    x = {"left": x, "right": -x}
    assert (model.name, model.inference) == ("two", "strong")
    assert model.test_on_batch(x, y) == pytest.approx(
        compute_sample_losses(model, x, y).mean(), rel=1e-5
    )


def test_weights_load_into_a_plain_model(tmp_path):
    model, plain = build_guidebp_model(bias_initializer="normal"), build_stacked_model()
    model.save_weights(tmp_path / "model.weights.h5")
    plain.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(model, plain, atol=0)


def test_compute_loss_serves_a_custom_loop():
    x, y = create_blobs()
    model = build_guidebp_model()
    model.compile()
    expected = compute_sample_losses(model, x, y).mean()
    for arguments in ({"x": x, "y_pred": model(x)}, {"y_pred": model.branch_model()(x)}):
        assert to_numpy(model.compute_loss(y=y, **arguments)) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="branch_model"):
        model.compute_loss(y=y, y_pred=model(x))


@pytest.mark.parametrize("loss", ["mse", keras.losses.SparseCategoricalCrossentropy()])
def test_builtin_losses_raise_value_error(loss):
    with pytest.raises(ValueError, match="Leave `loss` out"):
        build_guidebp_model().compile(loss=loss)


def test_invalid_labels_raise_before_any_step():
    x, y = create_blobs()
    model = build_guidebp_model()
    model.compile()
    for method in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match=r"from 0 to 3\. Received: label=4"):
            method(x, y + 1, verbose=0)
    with pytest.raises(ValueError, match="BinaryGuideBP"):
        model.fit(x, np.eye(4)[y] + np.eye(4)[y - 1], verbose=0)
    with pytest.raises(ValueError, match=r"labels\.shape=\(16, 5\)"):
        model.fit(x, np.eye(5)[y], verbose=0)


@pytest.mark.parametrize("branches", [[], {}, np.zeros((2, 3, 4))])
def test_branches_must_be_keras_tensors(branches):
    with pytest.raises(ValueError, match="`branches` must be"):
        opk.models.GuideBPModel(keras.Input((6,)), branches)


def test_the_loss_on_a_list_of_outputs_points_to_stack_branches():
    x, y = create_blobs()
    model = keras.Model(*create_linear_branches())
    model.compile("sgd", [opk.losses.GuideBP()] * 4)
    with pytest.raises((ValueError, RuntimeError), match="StackBranches"):
        model.fit(x, [y] * 4, verbose=0)


def test_keras_metrics_see_probabilities_unless_they_ask_for_logits():
    x, y = create_blobs(64)
    y, metrics = np.eye(4, dtype="float32")[y], keras.metrics

    def compute_maximum(y_true, y_pred):
        return keras.ops.max(y_pred, axis=-1)

    def create_metrics():
        on_probabilities = [
            metrics.Precision(0.2),
            metrics.Recall(0.2),
            metrics.AUC(),
            metrics.KLDivergence(),
            metrics.MeanMetricWrapper(keras.losses.CategoricalCrossentropy(), "loss_object"),
        ]
        on_logits = [
            metrics.AUC(from_logits=True),
            metrics.CategoricalCrossentropy(from_logits=True),
            metrics.MeanMetricWrapper(keras.losses.CategoricalCrossentropy(from_logits=True), "ce"),
            metrics.MeanMetricWrapper(compute_maximum, "maximum"),
        ]
        return on_probabilities, on_logits

    model = build_guidebp_model()
    model.compile(metrics=keras.tree.flatten(create_metrics()))
    logits = compute_combined(model, x, "mean").astype("float32")
    forms = np.exp(paper.log_softmax(logits)).astype("float32"), logits
    expected = [
        to_numpy(m(y, form))
        for group, form in zip(create_metrics(), forms, strict=True)
        for m in group
    ]
    assert min(expected[:2]) > 0
    assert_allclose(model.test_on_batch(x, y)[1:], expected, rtol=1e-4)


def test_callbacks_keep_the_epoch_with_a_branchs_best_accuracy(tmp_path):
    x, y = create_blobs()
    model = build_guidebp_model(count=2)
    for weight in model.weights:  # the same wrong start on every backend
        weight.assign(-np.eye(6, 4) if weight.ndim == 2 else np.zeros(4))
    model.compile(keras.optimizers.SGD(1.0), metrics=[opk.metrics.BranchAccuracy(1)])
    callbacks = [
        keras.callbacks.EarlyStopping("val_branch_1_accuracy", patience=9),
        keras.callbacks.ModelCheckpoint(
            tmp_path / "best.weights.h5", "val_branch_1_accuracy", 0, True, True
        ),
    ]
    history = model.fit(x, y, epochs=5, validation_data=(x, y), callbacks=callbacks, verbose=0)
    accuracies = history.history["val_branch_1_accuracy"]
    assert [callback.best for callback in callbacks] == [max(accuracies)] * 2 != accuracies[:1] * 2


def test_deep_supervision_with_void_pixels():
    y = np.random.default_rng(0).integers(3, size=(8, 2, 2)).repeat(4, 1).repeat(4, 2)
    x = np.eye(3, dtype="float32")[y]
    y[:, 0] = 255
    images = keras.Input((8, 8, 3))
    features = [images, keras.layers.AveragePooling2D(2)(images)]
    heads = [
        keras.layers.Resizing(8, 8)(keras.layers.Conv2D(3, 1, kernel_initializer="zeros")(f))
        for f in features
    ]
    model = opk.models.GuideBPModel(images, heads)
    metrics = [
        "accuracy",
        keras.metrics.MeanIoU(3, sparse_y_pred=False),
        opk.metrics.BranchAccuracy(1),
    ]
    loss = model.default_loss(ignore_class=255, label_smoothing=0.05)
    model.compile(keras.optimizers.Adam(0.4), loss, metrics=metrics)
    monitor = opk.callbacks.BranchMonitor(x, y, prefix="seen_")
    logs = model.fit(x, y, 1, 3, 0, [monitor]).history
    names = ["accuracy", metrics[1].name, "branch_1_accuracy", "seen_branch_0_accuracy"]
    assert min(logs[name][-1] for name in names) > 7 / 8  # the fraction of pixels that are not void


def test_zero_sample_weight_permits_a_void_label():
    x, y = create_blobs()
    model = build_guidebp_model(count=2)
    model.compile(
        opk.optimizers.AdaBound(),
        model.default_loss(reduction="sum"),
        metrics=[opk.metrics.BranchAccuracy(1)],
    )
    expected = model.evaluate(x[:12], y[:12], verbose=0)
    y[12:] = 255
    assert model.evaluate(x, y, None, 0, (y < 255) * 1.0) == pytest.approx(expected)


def test_a_combined_tensor_takes_no_further_settings():
    model = build_guidebp_model()
    with pytest.raises(ValueError, match="already combined"):
        opk.models.GuideBPModel(model.input, model.output, "strong")
