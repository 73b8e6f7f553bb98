"""`swap_pooling` fuses a ReLU into the pooling layer that is its only consumer."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import ordpool_keras as opk
from tests.pooling.saved_swap_models import build_batch_norm_cnn
from tests.pooling.swap_support import list_pooling_layers, swap_and_compare
from tests.support import compute_vjp, draw_tied_values, to_numpy

X = draw_tied_values((4, 12, 3), levels=50)


def build_model(function):
    inputs = keras.Input((12, 3))
    return keras.Model(inputs, function(inputs))


def list_pre_activations(model):
    return [getattr(layer, "pre_activation", None) for layer in list_pooling_layers(model)]


@pytest.mark.parametrize(
    "create_relu",
    [
        layers.ReLU,
        lambda: layers.Activation("relu"),
        lambda: ops.relu,
        lambda: keras.activations.relu,
    ],
    ids=["layer", "activation_layer", "op", "activation_function"],
)
def test_relu_is_applied_once_by_the_pooling_layer(create_relu, tmp_path):
    model = build_model(lambda x: layers.MaxPooling1D(name="pool")(create_relu()(x)))
    swap_and_compare(model, X).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert list_pre_activations(loaded) == ["relu"] and len(loaded.layers) == len(model.layers)
    pooling_inputs = keras.Model(loaded.input, loaded.get_layer("pool").input)(X)
    np.testing.assert_array_equal(to_numpy(pooling_inputs), X)
    np.testing.assert_array_equal(to_numpy(loaded(X)), to_numpy(model(X)))


def test_fused_relu_removes_negative_infinity():
    model = build_model(lambda x: layers.MaxPooling1D()(ops.relu(ops.where(x > 0, x, -np.inf))))
    assert list_pre_activations(swap_and_compare(model, X)) == ["relu"]


def test_fusion_preserves_weight_order_and_gradients():
    model = build_batch_norm_cnn()
    fused, unfused = (swap_and_compare(model, X, pre_activation=x) for x in ("auto", None))
    assert list_pre_activations(fused).count("relu") == 2 and not any(list_pre_activations(unfused))
    assert [w.path for w in fused.weights] == [w.path for w in unfused.weights]
    output_gradient = draw_tied_values((4, 2), levels=9)
    actual, expected = (compute_vjp(x, [X], output_gradient)[1] for x in (fused, unfused))
    np.testing.assert_allclose(to_numpy(actual), to_numpy(expected), atol=1e-6)


def test_named_relu_stays_readable_unless_fusion_is_requested(capsys):
    parts = [layers.ReLU(name="features"), layers.MaxPooling1D()]
    model = keras.Sequential([keras.Input((12, 3)), *parts])
    swapped = swap_and_compare(model, X)
    features = keras.Model(swapped.inputs[0], swapped.get_layer("features").output)(X)
    np.testing.assert_array_equal(to_numpy(features), np.maximum(X, 0))

    fused = swap_and_compare(model, X, pre_activation="relu")
    assert list_pre_activations(fused) == ["relu"]
    assert "fused with features" in capsys.readouterr().out
    with pytest.raises(ValueError, match="No such layer: features"):
        fused.get_layer("features")


def pool(x):
    return layers.MaxPooling1D(1)(x)


def add_second_consumer(x):
    rectified = layers.ReLU()(x)
    return pool(rectified) + rectified


def expose_relu_output(x):
    rectified = layers.ReLU()(x)
    return layers.Add()(keras.Model(x, [rectified, pool(rectified)])(x))


def share_pooling(x):
    pooling = layers.MaxPooling1D()
    return pooling(layers.ReLU()(x)) + pooling(x)


def share_relu(x):
    relu = layers.ReLU()
    return pool(relu(x)) + relu(-x)


def share_relu_with_nested_model(x):
    relu = layers.ReLU()
    return pool(relu(x)) + keras.Sequential([relu])(-x)


def chain_shared_layers(x):
    rectified, pooling = layers.ReLU()(x), layers.MaxPooling1D(1)
    return pool(rectified) + pooling(rectified) + pooling(x)


@pytest.mark.parametrize(
    "function",
    [
        pool,
        add_second_consumer,
        expose_relu_output,
        share_pooling,
        share_relu,
        share_relu_with_nested_model,
        chain_shared_layers,
        pytest.param(lambda x: pool(layers.Dense(2, "relu")(x)), id="dense_activation"),
        pytest.param(lambda x: pool(layers.ReLU(max_value=2)(x)), id="max_value"),
        pytest.param(lambda x: pool(layers.ReLU(threshold=1)(x)), id="threshold"),
        pytest.param(lambda x: pool(keras.activations.relu(x, 0.1)), id="negative_slope"),
        pytest.param(lambda x: pool(layers.ReLU(activity_regularizer="l1")(x)), id="regularizer"),
        pytest.param(lambda x: pool(layers.ReLU(dtype="float16")(x / 3)), id="dtype"),
        pytest.param(lambda x: layers.GlobalMaxPooling1D()(layers.ReLU()(x)), id="global"),
    ],
)
def test_relu_with_another_effect_is_not_fused(function):
    swapped = swap_and_compare(build_model(function), X, pre_activation="relu")
    assert not any(list_pre_activations(swapped))


def test_relu_shared_only_by_pooling_layers_is_fused():
    relu = layers.ReLU()
    model = build_model(lambda x: pool(relu(x)) + layers.AveragePooling1D(1)(relu(1 - x)))
    assert list_pre_activations(swap_and_compare(model, X)) == ["relu", "relu"]


def test_invalid_pre_activation_raises_value_error():
    with pytest.raises(ValueError, match="Received: pre_activation='gelu'"):
        opk.models.swap_pooling(build_model(pool), pre_activation="gelu")
