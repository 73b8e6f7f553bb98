import keras
import numpy as np
import pytest
from keras import ops
from scipy import special

from ordpool_keras.layers.baseline_pooling import GlobalAttentionPooling, GlobalGeMPooling

LAYER_CLASSES = [GlobalGeMPooling, GlobalAttentionPooling]
VALUES = np.random.default_rng(0).normal(size=(2, 6, 3)).astype("float32")


def call_layer(layer, *args, **kwargs):
    return ops.convert_to_numpy(layer(*args, **kwargs))


def test_gem_is_the_generalized_mean():
    expected = np.mean(np.maximum(VALUES, 0) ** 3, axis=1) ** (1 / 3)
    np.testing.assert_allclose(call_layer(GlobalGeMPooling(), VALUES), expected, atol=1e-5)


def test_signed_gem_with_power_1_is_the_average():
    layer = GlobalGeMPooling(signed=True)
    layer.build(VALUES.shape)
    layer.power.assign(np.ones(3))
    np.testing.assert_allclose(call_layer(layer, VALUES), VALUES.mean(1), atol=1e-5)


def test_attention_is_a_softmax_weighted_mean():
    layer = GlobalAttentionPooling()
    actual, (hidden, score) = call_layer(layer, VALUES), layer.get_weights()
    expected = (special.softmax(np.tanh(VALUES @ hidden) @ score, axis=1) * VALUES).sum(1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_masked_positions_have_no_effect(layer_class):
    layer, mask = layer_class(), np.arange(6) < np.array([[4], [0]])
    padded = np.where(mask[..., None], VALUES, np.float32("nan"))
    actual = call_layer(layer, padded, mask=mask)
    np.testing.assert_allclose(actual[0], call_layer(layer, VALUES[:1, :4])[0], atol=1e-6)
    np.testing.assert_allclose(actual[1], 0, atol=1e-6)


@pytest.mark.parametrize("layer_class", LAYER_CLASSES)
def test_channels_first_model_of_unknown_size_saves_and_loads(layer_class, tmp_path):
    layer = layer_class(keepdims=True, data_format="channels_first")
    keras.Sequential([keras.Input((3, None, None)), layer]).save(tmp_path / "model.keras")
    model, reference = keras.saving.load_model(tmp_path / "model.keras"), layer_class()
    reference.build(VALUES.shape)
    reference.set_weights(layer.get_weights())
    actual = model.predict_on_batch(VALUES.swapaxes(1, 2).reshape(2, 3, 2, 3))
    np.testing.assert_allclose(actual, call_layer(reference, VALUES)[..., None, None], atol=1e-6)
