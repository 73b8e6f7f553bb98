"""Variable-length bags, multi-label targets, several inputs and volumes."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn import metrics

import ordpool_keras as opk
from ordpool_keras.experiments import Settings, compare
from ordpool_keras.experiments.classifier import Classifier
from ordpool_keras.experiments.probing import ignore_mask_warnings
from tests.experiments.helpers import build_network, create_dataset, load_logits, train_quickly
from tests.support import to_numpy


def create_classifier(build, dataset, pooling=None, **options):
    network = build_network(build, dataset, **options)
    if pooling:
        network.replace_pooling(pooling, verbose=False)
    return Classifier(network, Settings(build, **options).resolve(), keras.optimizers.SGD())


def create_bag_builder(*factories):
    def build(shape, classes):
        stack = [factory() for factory in factories]
        return keras.Sequential([keras.Input(shape), *stack, layers.Dense(classes)])

    return build


def create_dense():
    return layers.Dense(4, "relu")


@pytest.fixture(scope="module")
def bags():
    random = np.random.default_rng(0)
    samples = [random.normal(3, 2, (4 + 3 * (i % 3), 2)).astype("float32") for i in range(24)]
    return create_dataset(samples, np.arange(24) % 2)


@pytest.mark.parametrize(
    ("factories", "pooling", "masked"),
    [
        ((create_dense, layers.GlobalAveragePooling1D), None, True),
        ((layers.Masking, create_dense, layers.GlobalAveragePooling1D), None, True),
        ((create_dense, layers.GlobalAveragePooling1D), "ordinal", True),
        ((create_dense, layers.GlobalMaxPooling1D), "top_k", True),
        ((create_dense, layers.GlobalMaxPooling1D), "gem", True),
        ((create_dense, layers.GlobalMaxPooling1D), "attention", True),
        ((create_dense, layers.GlobalMaxPooling1D), None, False),
    ],
)
def test_padding_does_not_change_training_outputs(bags, factories, pooling, masked):
    classifier = create_classifier(create_bag_builder(*factories), bags, pooling)
    assert ("padding is masked" in classifier.summarize()) == masked
    for weight in classifier.model.trainable_weights:
        weight.assign(weight + 0.3)
    inputs = classifier.convert_training_inputs(bags.train.get_batch(np.arange(3), lambda _: 16))
    expected = [classifier.model.predict_on_batch(bag[None])[0] for bag in bags.train.images[:3]]
    with ignore_mask_warnings():
        actual = classifier.training_model.predict_on_batch(inputs)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="needs XLA")
@pytest.mark.parametrize("is_branched", [False, True])
def test_xla_predicts_bags_in_few_shapes(is_branched, monkeypatch):
    def build(shape, classes):
        x = keras.Input(shape)
        logits = layers.Dense(classes)(layers.GlobalAveragePooling1D()(create_dense()(x)))
        model = opk.models.GuideBPModel(x, [logits]) if is_branched else keras.Model(x, logits)
        loss = None if is_branched else keras.losses.SparseCategoricalCrossentropy(True)
        model.compile("sgd", loss, jit_compile=True)
        return model

    random = np.random.default_rng(0)
    samples = [random.normal(3, 2, (length, 2)).astype("float32") for length in range(9, 33)]
    dataset = create_dataset(samples, np.arange(24) % 2)
    classifier, split, lengths = create_classifier(build, dataset), dataset.train, []
    predict = classifier._predictor.predict_on_batch

    def record_length(inputs):
        lengths.append(inputs[0].shape[1])
        return predict(inputs)

    monkeypatch.setattr(classifier._predictor, "predict_on_batch", record_length)
    outputs = classifier.predict(split, np.arange(len(split)), 32)
    assert sorted(lengths) == [16, 32]
    for index in (0, -1):
        expected = to_numpy(classifier.model(split.images[index][None]))[0]
        np.testing.assert_allclose(classifier.compute_logits(outputs)[index], expected, atol=1e-5)


@pytest.mark.integration
def test_padding_does_not_change_predictions_of_a_model_without_masks(bags, tmp_path):
    build = create_bag_builder(lambda: layers.Conv1D(4, 3), layers.GlobalAveragePooling1D)
    results = train_quickly(bags, tmp_path, build, artifacts=True, batch_size=4)
    assert results["dataset"]["input_shape"] == [None, 2]
    model = keras.saving.load_model(tmp_path / "model.keras")
    expected = [model.predict_on_batch(bag[None])[0] for bag in bags.test.images]
    np.testing.assert_allclose(load_logits(tmp_path), expected, atol=1e-5)


def test_replacement_follows_the_range_of_the_pooled_values(bags):
    def get_pooling(activation, pooling):
        def build(shape, classes):
            stack = [layers.Dense(classes, activation), layers.GlobalMaxPooling1D(name="pool")]
            return keras.Sequential([keras.Input(shape), *stack])

        return create_classifier(build, bags, pooling).network.model.get_layer("pool")

    assert [get_pooling(name, "gem").signed for name in (None, "relu")] == [True, False]
    assert get_pooling("relu", "top_k").weights_constraint is None
    assert isinstance(get_pooling("sigmoid", "top_k").weights_constraint, opk.constraints.Simplex)


@pytest.mark.parametrize("kind", ["logits", "probabilities", "branches"])
def test_multi_label_scores_match_scikit_learn(tmp_path, kind):
    def build(shape, classes):
        x = keras.Input(shape)
        activation = "sigmoid" if kind == "probabilities" else None
        heads = [layers.Dense(classes, activation)(layers.Flatten()(x)) for _ in range(2)]
        return opk.models.GuideBPModel(x, heads) if kind == "branches" else keras.Model(x, heads[0])

    random = np.random.default_rng(0)
    labels = (random.random((100, 3)) < 0.3).astype("uint8")
    dataset = create_dataset(labels + random.normal(0, 0.4, (100, 3)), labels, multi_label=True)
    results = train_quickly(dataset, tmp_path, build, monitor=None, learning_rate=0.3, epochs=4)
    logits, history = load_logits(tmp_path), results["history"]["validation_average_precision"]
    assert results["roc_auc"] == pytest.approx(metrics.roc_auc_score(labels, logits))
    assert results["roc_auc"] > 0.9
    expected = metrics.average_precision_score(labels, logits)
    assert results["average_precision"] == pytest.approx(expected)
    assert results["test_accuracy"] == pytest.approx(1 - metrics.hamming_loss(labels, logits > 0))
    assert history[results["tested_epoch"] - 1] == max(history)


def test_multi_label_rejects_a_softmax(tmp_path):
    dataset = create_dataset(np.eye(4), np.eye(4, 3, dtype="uint8"), multi_label=True)

    def build(shape, classes, activation="softmax", loss=None):
        model = keras.Sequential(
            [keras.Input(shape), layers.Flatten(), layers.Dense(3, activation)]
        )
        if loss:
            model.compile("sgd", loss)
        return model

    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    for builder in (build, lambda *args: build(*args, None, loss)):
        with pytest.raises(ValueError, match="`multi_label` requires"):
            train_quickly(dataset, tmp_path, builder)


@pytest.fixture(scope="module")
def modalities():
    """Either input gives the class. Some samples lack one, and the sound varies in length."""
    random, labels = np.random.default_rng(0), np.arange(60) % 2
    images = [random.normal(50 + 40 * label, 5, (3, 2)).astype("float32") for label in labels]
    sounds = [
        random.normal(y, 0.1, (3 + i % 4 // 2, 2)).astype("float32") for i, y in enumerate(labels)
    ]
    images[1::5], sounds[2::5] = [None] * 12, [None] * 12
    return create_dataset({"image": images, "sound": sounds}, labels)


def build_two_branches(shapes, classes, with_present=False):
    image, sound = (keras.Input(shape) for shape in shapes)
    features = layers.Flatten()(image), layers.GlobalAveragePooling1D()(layers.Dense(3)(sound))
    branches = [layers.Dense(classes)(x) for x in features]
    if not with_present:
        return opk.models.GuideBPModel([image, sound], branches[::-1])
    present = keras.Input((2,), dtype="bool")
    return opk.models.GuideBPModel([image, sound, present], branches, present=present)


@pytest.mark.parametrize("with_present", [False, True])
def test_branch_of_an_absent_modality_is_ignored(modalities, tmp_path, with_present):
    def build(shapes, classes):
        return build_two_branches(shapes, classes, with_present)

    results = train_quickly(modalities, tmp_path, build, learning_rate=0.2, batch_size=8)
    with np.load(tmp_path / "predictions.npz") as arrays:
        absent = np.isnan(arrays["branch_logits"]).all(-1)
    np.testing.assert_array_equal(
        absent if with_present else absent[:, ::-1], ~modalities.test.present
    )
    assert results["branch_accuracies"] == [1, 1]
    assert {k: v["accuracy"] for k, v in results["modalities"].items()} == {"image": 1, "sound": 1}


def test_each_modality_is_scaled_and_scored_alone(modalities, tmp_path):
    def build_deaf(shapes, classes):
        inputs = {
            k: keras.Input(s, name=k) for k, s in zip(("image", "sound"), shapes, strict=True)
        }
        silence = ops.mean(inputs["sound"] * 0, axis=1)
        return keras.Model(
            inputs, layers.Dense(classes)(layers.Flatten()(inputs["image"])) + silence
        )

    results = train_quickly(modalities, tmp_path, build_deaf, learning_rate=0.2, batch_size=8)
    assert results["scaling"] == ["standard", "none"]
    assert [scores["roc_auc"] for scores in results["modalities"].values()] == [1, 0.5]


@pytest.mark.integration
def test_volumes_take_every_pooling(tmp_path):
    def build_3d(shape, classes):
        stack = [layers.Conv3D(4, 2, activation="relu"), layers.GlobalMaxPooling3D()]
        return keras.Sequential([keras.Input(shape), *stack, layers.Dense(classes)])

    labels = np.arange(60) % 2
    volumes = np.random.default_rng(0).normal(labels[:, None, None, None], 0.3, (60, 5, 5, 5))
    poolings = ("standard", "ordinal", "top_k", "gem", "attention")
    variants = [Settings(build_3d, name, epochs=4, learning_rate=0.05) for name in poolings]
    rows = compare(create_dataset(volumes, labels), tmp_path, variants, 1, False, False).rows()
    assert [row["accuracy"] for row in rows] == [1] * 5
    assert [row["parameters"] - rows[0]["parameters"] for row in rows[2:]] == [16, 4, 20]
