"""The paper's network against what the author's script computes."""

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from ordpool_keras.models.opn import ScheduledDropout
from tests.support import to_numpy


def load_mnist(shared, split_name):
    from ordpool_keras.experiments import load_dataset

    split = getattr(load_dataset(shared / "data/mnist"), split_name)
    return split.images / np.float32(256), split.labels


@pytest.fixture
def model(shared):
    return opk.models.load_reference_checkpoint(shared / "reference/OrdPoolNN_model.ckpt")


@pytest.fixture
def reference(shared):
    return np.load(shared / "reference/trajectory.npz")


# Other tests compare the portable path with the oracle.
each_implementation = pytest.mark.parametrize(
    "implementation",
    ["native", pytest.param("portable", marks=pytest.mark.exhaustive)],
    indirect=True,
)


@pytest.mark.tensorflow
@each_implementation
def test_predictions_match_reference(implementation, shared, model, reference):
    logits = model.predict(load_mnist(shared, "test")[0], batch_size=500, verbose=0)
    np.testing.assert_array_equal(logits.argmax(axis=1), reference["test_predictions"])
    probabilities = to_numpy(keras.ops.softmax(logits[:200]))
    np.testing.assert_allclose(probabilities, reference["test_probabilities"], atol=1e-5)
    assert to_numpy(model.get_layer("dropout1").step.value) == 600


@pytest.mark.tensorflow
@each_implementation
def test_ten_training_steps_match_reference(implementation, shared, model, reference):
    images, labels = load_mnist(shared, "train")
    layers = [layer for layer in model.layers if not isinstance(layer, ScheduledDropout)]
    rate = keras.optimizers.schedules.ExponentialDecay(0.08 * 0.8 ** (600 / 8000), 8000, 0.8)
    deterministic = keras.Sequential(layers)
    deterministic.compile(
        keras.optimizers.SGD(rate), keras.losses.SparseCategoricalCrossentropy(True)
    )
    losses = []
    for offset in reference["offsets"]:
        deterministic.reset_metrics()
        losses.append(deterministic.train_on_batch(images[offset:][:800], labels[offset:][:800]))
    np.testing.assert_allclose(losses, reference["losses"], rtol=0, atol=1e-4)
    for name, layer in {"pool1": "pool1", "pool2": "pool2", "conv1_kernel": "conv1"}.items():
        weights = model.get_layer(layer).get_weights()[0]
        np.testing.assert_allclose(
            weights, reference[name].reshape(weights.shape), rtol=0, atol=1e-4
        )


@pytest.mark.tensorflow
def test_other_checkpoints_raise(tmp_path):
    import tensorflow as tf

    with pytest.raises(FileNotFoundError, match=r"missing\.index"):
        opk.models.load_reference_checkpoint(tmp_path / "missing")
    other = tf.train.Checkpoint(v=tf.Variable(1.0)).write(str(tmp_path / "other"))
    with pytest.raises(ValueError, match=r"whose Variable has shape .*, not None"):
        opk.models.load_reference_checkpoint(other)


def test_dropout_follows_schedule_and_is_identity_at_inference():
    layer, ones = ScheduledDropout(decay_steps=1), np.ones((200, 200), "float32")
    layer.step.assign(19)
    dropped = to_numpy(layer(ones, training=True))
    assert dropped.max() == pytest.approx(0.98**-20, rel=1e-5)
    assert np.mean(dropped > 0) == pytest.approx(0.98**20, abs=0.01)
    np.testing.assert_array_equal(to_numpy(layer(ones)), ones)
    assert to_numpy(layer.step.value) == 20
