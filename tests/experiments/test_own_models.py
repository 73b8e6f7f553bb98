"""Users' models: how they are compiled, fed, read and fingerprinted."""

import functools

import keras
import numpy as np
import pytest
from keras import layers, ops

import ordpool_keras as opk
from ordpool_keras.experiments import Settings, compare
from ordpool_keras.experiments.fingerprint import hash_architecture, hash_graph
from tests.experiments.helpers import (
    QUICK,
    build_cnn,
    build_linear,
    build_network,
    create_dataset,
    interrupt_after,
    load_logits,
    train_quickly,
)
from tests.support import list_executed_ops

CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture(scope="module")
def images(stripes):
    return create_dataset(*stripes(25, classes=2))


def build_functional(function, loss=None):
    """Returns a builder of the model that `function` computes from the flattened inputs."""

    def build(shape, classes):
        inputs = keras.Input(shape)
        model = keras.Model(inputs, function(layers.Flatten()(inputs)))
        if loss:
            model.compile(keras.optimizers.Adam(0.05), loss)
        return model

    return build


def test_swapped_model_starts_from_the_same_weights(images, tmp_path):
    def build_frozen(shape, classes):
        model = build_cnn(shape, classes)
        model.compile(keras.optimizers.SGD(0.0), CROSS_ENTROPY)
        return model

    variants = [Settings(build_frozen, pooling, **QUICK) for pooling in ("standard", "ordinal")]
    original, swapped = compare(images, tmp_path, variants, 2, False, artifacts=False).rows()
    assert swapped["parameters"] == original["parameters"] + 2 * 25
    runs = [
        [load_logits(tmp_path / f"data/{name}/seed{n}") for n in (0, 1)]
        for name in ("standard", "ordinal")
    ]
    np.testing.assert_allclose(*runs, atol=1e-5)
    assert np.abs(runs[0][0] - runs[0][1]).max() > 0.1
    with np.load(tmp_path / "data/ordinal/seed1/rank_weights.npz") as weights:
        expected = np.broadcast_to(np.eye(25)[0], (2, 2, 25))
        np.testing.assert_allclose(weights["pool1"], expected, atol=1e-6)


@pytest.mark.parametrize(("units", "activation"), [(2, "softmax"), (1, "sigmoid")])
def test_logits_and_probabilities_train_alike(images, tmp_path, units, activation):
    variants = {
        name: Settings(lambda shape, _, a=a: build_linear(shape, units, a), **QUICK)
        for name, a in [("logits", None), ("probabilities", activation)]
    }
    (first,), (second,) = compare(images, tmp_path, variants, 1, False, False).runs["data"].values()
    assert [first["outputs"], second["outputs"]] == list(variants)
    for name in ("loss", "accuracy", "validation_loss"):
        np.testing.assert_allclose(first["history"][name], second["history"][name], atol=1e-4)


def pool_sigmoids(x):
    return layers.GlobalMaxPooling1D()(layers.Dense(1, "sigmoid")(layers.Reshape((12, 12))(x)))


def mix_sigmoids(x):
    return layers.Dense(1)(layers.Dense(3, "sigmoid")(x))


@pytest.mark.parametrize(
    ("function", "loss", "expected"),
    [
        (lambda x: ops.sigmoid(layers.Dense(1)(x)), None, "probabilities"),
        (
            lambda x: layers.Activation("linear")(layers.Dense(1, "sigmoid")(x)),
            None,
            "probabilities",
        ),
        (pool_sigmoids, None, "probabilities"),
        (mix_sigmoids, "binary_crossentropy", "probabilities"),
        (mix_sigmoids, None, "logits"),
        (lambda x: layers.Dense(1, kernel_initializer="zeros")(x) + 0.5, None, "logits"),
        (lambda x: layers.Dense(2, "relu")(x), None, "logits"),
    ],
)
def test_output_type_is_observed_or_taken_from_the_loss(images, function, loss, expected):
    assert build_network(build_functional(function, loss), images).output_type == expected


def test_declared_output_type_takes_precedence(images):
    network = build_network(build_functional(mix_sigmoids), images, output_type="probabilities")
    assert network.output_type == "probabilities"


def test_sigmoid_operation_is_scored_as_a_probability(images, tmp_path):
    build = build_functional(lambda x: ops.sigmoid(layers.Dense(1)(x)), "binary_crossentropy")
    assert train_quickly(images, tmp_path, build)["test_accuracy"] == 1


class Subclassed(keras.Model):
    def __init__(self, shape, classes, divisor):
        super().__init__()
        self.network, self.divisor = build_linear(shape, classes), divisor

    def call(self, inputs):
        return self.network(inputs / self.divisor)


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, inputs):
        return inputs * self.gain


def prepend(layer_class, *args):
    return functools.partial(build_cnn, first=lambda: layer_class(*args))


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (build_cnn, "standard"),
        (lambda _, classes: keras.Sequential([layers.Flatten(), layers.Dense(2)]), "standard"),
        (prepend(layers.RandomFlip), "standard"),
        (prepend(layers.Resizing, 9, 9), "standard"),
        (prepend(layers.ZeroPadding2D), "standard"),
        (functools.partial(Subclassed, divisor=1), "standard"),
        (functools.partial(Subclassed, divisor=255), "none"),
        (prepend(layers.Rescaling, 1 / 255), "none"),
        (prepend(layers.RandomBrightness, 0.2), "none"),
        (prepend(layers.RandomContrast, 0.2), "none"),
        (prepend(layers.Masking), "none"),
        (build_functional(lambda x: layers.Dense(2)(x / 255)), "none"),
        (build_functional(lambda x: layers.Dense(2)(ops.log1p(x))), "none"),
    ],
)
def test_model_that_preprocesses_its_inputs_gets_raw_values(images, build, expected):
    assert build_network(build, images).specs[0].scaling == expected


def test_custom_first_layer_requires_declared_scaling(images):
    with pytest.raises(ValueError, match="Set `scaling`"):
        build_network(prepend(Gain), images)
    assert build_network(prepend(Gain), images, scaling="unit").specs[0].scaling == "unit"


def test_tokens_reach_the_embedding_unscaled(tmp_path):
    def build_lookup(shape, classes):
        table = layers.Embedding(1000, 2, weights=[np.eye(2)[np.arange(1000) % 2]], trainable=False)
        head = layers.Dense(2, kernel_initializer="identity")
        return keras.Sequential([keras.Input(shape), table, layers.GlobalMaxPooling1D(), head])

    labels = np.arange(40) % 2
    tokens = 2 * np.random.default_rng(0).integers(0, 500, (40, 6)) + labels[:, None]
    results = train_quickly(create_dataset(tokens, labels), tmp_path, build_lookup)
    assert (results["scaling"], results["test_accuracy"]) == ("none", 1)


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [((9,), "float32", (9, 1)), ((9,), "int16", (9, 1)), ((9, 6), "float64", (9, 6))],
)
def test_sequences_reach_a_1d_model(shape, dtype, expected):
    def build_1d(shape, classes):
        stack = [layers.Conv1D(classes, 3), layers.GlobalAveragePooling1D()]
        return keras.Sequential([keras.Input(shape), *stack])

    dataset = create_dataset(np.ones((4, *shape), dtype), [0, 1, 0, 1])
    network = build_network(build_1d, dataset, seed=3)
    assert (network.specs[0].shape, network.specs[0].scaling) == (expected, "standard")
    keras.utils.set_random_seed(3)
    np.testing.assert_equal(network.model.get_weights(), build_1d(expected, 2).get_weights())


def test_model_for_any_rank_gets_bags_without_a_channel_axis():
    def build_pooled(shape, classes):
        x = keras.Input(shape)
        return keras.Model(x, ops.mean(layers.Dense(classes)(x), [*range(1, len(shape))]))

    ambiguous, sequences = (
        create_dataset(np.ones((4, 9, 6)), [0, 1, 0, 1], sequences=flag) for flag in (False, True)
    )
    cases = [(build_pooled, ambiguous), (build_linear, ambiguous), (build_linear, sequences)]
    shapes = [build_network(build, data).specs[0].shape for build, data in cases]
    assert shapes == [(9, 6), (9, 6, 1), (9, 6)]


@pytest.mark.parametrize(("run_eagerly", "use_ema"), [(False, True), (True, False)])
def test_compiled_model_trains_as_under_fit(images, tmp_path, run_eagerly, use_ema):
    def build_compiled(shape, classes):
        model = build_linear(shape, classes, "softmax")
        rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.5)
        optimizer = keras.optimizers.SGD(rate, 0.9, use_ema=use_ema, ema_momentum=0.7)
        model.compile(optimizer, "categorical_focal_crossentropy", run_eagerly=run_eagerly)
        return model

    x, y = images.train.images[:40], images.train.labels[:40]
    options = {"validation_fraction": 0, "batch_size": 40, "epochs": 3, "scaling": "unit"}
    train_quickly(
        create_dataset(x, y), tmp_path, build_compiled, class_weight="balanced", **options
    )
    keras.utils.set_random_seed(0)
    model, weights = build_compiled(x.shape[1:], 2), {0: 20 / 25, 1: 20 / 15}
    inputs = (x / 255).astype("float32")
    model.fit(inputs, np.eye(2)[y], 40, 3, verbose=0, class_weight=weights)
    expected = model.predict_on_batch(inputs)
    np.testing.assert_allclose(np.exp(load_logits(tmp_path)), expected, atol=1e-5)
    with pytest.raises(ValueError, match="schedule, so `learning_rate` must be omitted"):
        train_quickly(images, tmp_path / "other", build_compiled, learning_rate=0.1)


def test_keras_file_starts_from_its_weights_with_a_new_optimizer(images, tmp_path):
    model = build_linear(images.input_shape, 2)
    first_step_only = keras.optimizers.schedules.PiecewiseConstantDecay([0], [1e-12, 0.0])
    model.compile(keras.optimizers.SGD(first_step_only, weight_decay=5e11), CROSS_ENTROPY)
    model.optimizer.build(model.trainable_weights)
    model.optimizer.iterations.assign(50)
    model.save(tmp_path / "net.keras")
    train_quickly(images, tmp_path / "run", tmp_path / "net.keras", scaling="none")
    before = model.predict_on_batch(images.test.images)
    np.testing.assert_allclose(load_logits(tmp_path / "run"), before / 2, atol=1e-3)
    model.set_weights([w + 1 for w in model.get_weights()])
    model.save(tmp_path / "net.keras")
    with pytest.raises(FileExistsError, match="architecture is"):
        train_quickly(images, tmp_path / "run", tmp_path / "net.keras", scaling="none")


def test_run_with_dropout_and_ema_resumes_exactly(images, tmp_path):
    def build_with_dropout(shape, classes, rate=0.3):
        model = build_cnn(shape, classes, first=lambda: layers.Dropout(rate))
        model.compile(keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.7), CROSS_ENTROPY)
        return model

    options = {"epochs": 3, "batch_size": 5}
    expected = train_quickly(images, tmp_path / "complete", build_with_dropout, **options)
    assert expected["validation_loss"] == pytest.approx(
        expected["history"]["validation_loss"][-1], abs=1e-6
    )
    with interrupt_after(1):
        train_quickly(images, tmp_path / "resumed", build_with_dropout, **options)
    edited = functools.partial(build_with_dropout, rate=0.4)
    with pytest.raises(FileExistsError, match="architecture is"):
        train_quickly(images, tmp_path / "resumed", edited, **options)
    train_quickly(images, tmp_path / "resumed", build_with_dropout, **options)
    np.testing.assert_array_equal(*(load_logits(tmp_path / x) for x in ("resumed", "complete")))


def test_best_epoch_is_tested(images, tmp_path):
    def build_ascending(shape, classes):
        model = build_linear(shape, classes)
        model.compile(keras.optimizers.SGD(-0.01), CROSS_ENTROPY)
        return model

    results = train_quickly(images, tmp_path, build_ascending, monitor="loss")
    first, second = results["history"]["validation_loss"]
    assert second > first + 0.1
    assert results["validation_loss"] == pytest.approx(first, abs=1e-5)
    assert results["tested_epoch"] == 1


def test_edited_model_does_not_get_the_stored_results(images, tmp_path):
    def create_builder(gain=1.0, skip=0, code=1.0, loss_scale=1.0):
        def compute(x):
            hidden = [layers.Dense(2)(layers.Lambda(lambda x: x * code / 255)(x))]
            hidden.append(layers.Dense(2)(hidden[0]))
            return layers.Add()([layers.Dense(2)(hidden[1]), hidden[skip]]) * gain

        return build_functional(compute, lambda y, logits: loss_scale * CROSS_ENTROPY(y, logits))

    results = train_quickly(images, tmp_path, create_builder())
    assert train_quickly(images, tmp_path, create_builder()) == results
    edits = {"gain": "graph is", "skip": "graph is", "code": "outputs", "loss_scale": "loss have"}
    for (name, message), value in zip(edits.items(), (1.0001, 1, 2.0, 2.0), strict=True):
        with pytest.raises(FileExistsError, match=message):
            train_quickly(images, tmp_path, create_builder(**{name: value}))


def test_generated_names_do_not_affect_the_fingerprint():
    def compute_hashes(units):
        instance, bag = keras.Input((3,)), keras.Input((5, 3))
        inner = keras.Model(instance, layers.Dense(units)(instance)[:, :units] * np.ones(units))
        model = keras.Model(bag, layers.TimeDistributed(inner)(layers.Lambda(lambda x: x)(bag)))
        return hash_architecture(model), hash_graph(model)

    for first, again, wider in zip(*map(compute_hashes, (2, 2, 3)), strict=True):
        assert first == again != wider


def test_own_branches_take_a_loss(images, tmp_path):
    def build_branched(shape, classes):
        x = keras.Input(shape)
        branches = [build_linear(shape, classes)(x) for _ in range(2)]
        return opk.models.GuideBPModel(x, branches, "strong")

    results = train_quickly(images, tmp_path, build_branched, loss="averaged")
    assert results["objective"]["loss"] == "AveragedLogits"
    assert results["test_accuracy"] == results["inference_accuracies"]["strong"]
    assert len(results["branch_accuracies"]) == 2


def test_layers_shared_between_runs_raise_value_error(images, tmp_path):
    model = build_linear(images.input_shape, 2)
    variants = {name: Settings(lambda *_: model, **QUICK) for name in "ab"}
    with pytest.raises(ValueError, match="reuses layers of an earlier run"):
        compare(images, tmp_path, variants, 1, False, False)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet", {}, "FILE.py:FUNCTION, a .keras file or one of opn_cnn"),
        (f"{__file__}:absent", {}, "has no function 'absent'. It defines: .*'prepend'"),
        (lambda shape, classes: None, {}, "must return a Keras model"),
        (functools.partial(build_cnn, units=7), {}, r"\(batch, 2\). Received: \(None, 7\)"),
        (lambda _, classes: build_cnn((20, 20, 1), classes), {}, r"\(None, 20, 20, 1\)"),
        (build_cnn, {"loss": "averaged"}, "`loss` requires a GuideBPModel"),
        (build_cnn, {"pooling": "gem"}, "replaces global pooling layers"),
        (build_functional(layers.Dense(2), "categorical_crossentropy"), {}, "from_logits=True"),
    ],
)
def test_invalid_model_raises_value_error(images, tmp_path, model, options, message):
    with pytest.raises(ValueError, match=message):
        train_quickly(images, tmp_path, model, **options)


@pytest.mark.tensorflow
def test_training_runs_the_native_kernel(images, native, tmp_path):
    run = functools.partial(train_quickly, pooling="ordinal", batch_size=5)
    assert "OrdinalPoolGrad" in list_executed_ops(run, images, tmp_path, build_cnn)
