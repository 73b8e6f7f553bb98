"""Invalid arguments raise an error that quotes the value; unusual valid arguments work."""

import re

import keras
import numpy as np
import pytest

from ordpool_keras import initializers, layers, models, ops
from tests.support import draw_tied_values, jit_on_jax, to_numpy

X, W = draw_tied_values((1, 4, 4, 3)), draw_tied_values((3, 4), seed=1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.OrdinalPooling2D(0), "pool_size=0"),
        (lambda: layers.OrdinalPooling2D(2.5), "pool_size=2.5"),
        (lambda: layers.OrdinalPooling2D(True), "pool_size=True"),
        (lambda: layers.OrdinalPooling2D((2, 2, 2)), "pool_size=(2, 2, 2)"),
        (lambda: layers.OrdinalPooling2D(2049), "4,194,304 values, not 4,198,401"),
        (lambda: layers.OrdinalPooling2D(strides=(1, -1)), "strides=(1, -1)"),
        (lambda: layers.OrdinalPooling2D(padding="causal"), "padding='causal'"),
        (lambda: layers.OrdinalPooling2D(data_format="NHWC"), "data_format='NHWC'"),
        (lambda: layers.OrdinalPooling2D(normalization="l1"), "normalization='l1'"),
        (lambda: layers.OrdinalPooling2D(weights_initializer="maximum"), "'maximum'"),
        (lambda: layers.OrdinalPooling2D(weights_initializer=None), "weights_initializer=None"),
        (lambda: layers.OrdinalPooling2D(5)(keras.Input((4, 9, 3))), "(None, 4, 9, 3)"),
        (lambda: layers.OrdinalPooling2D()(keras.Input((4, 3))), "(None, 4, 3)"),
        (lambda: layers.OrdinalPooling2D()(keras.Input((4, 4, None))), "(None, 4, 4, None)"),
        (lambda: layers.GlobalOrdinalPooling2D(0), "num_ranks=0"),
        (lambda: layers.GlobalOrdinalPooling2D(2**23), "num_ranks=8388608"),
        (lambda: layers.GlobalOrdinalPooling2D()(keras.Input((None, 4, 3))), "(None, 4)"),
        (lambda: layers.GlobalOrdinalPooling2D()(keras.Input((4096, 4096, 3))), "16,777,216"),
        (lambda: layers.OrdinalPooling2D(pre_activation="gelu"), "pre_activation='gelu'"),
        *(
            (lambda k=k: layers.GlobalTopKPooling1D(k), f"k={k!r}")
            for k in (0, 0.0, 1.5, -2.0, [], True, [1, False], "8", [[1]], float("nan"))
        ),
        (lambda: layers.GlobalTopKPooling1D(merge="sum"), "merge='sum'"),
        (lambda: layers.GlobalTopKPooling1D(weights_initializer="max"), "merge='concat'"),
        (lambda: layers.GlobalTopKPooling2D().contributions(X), "has 4"),
        (lambda: layers.GlobalTopKPooling2D(8, "learned", weights_initializer="max")(X), "k=[8]"),
        (
            lambda: layers.GlobalTopKPooling2D(1, "learned", weights_initializer="median")(X),
            "Median",
        ),
        (lambda: ops.top_k_means(X, mask=np.ones((1, 4))), "mask.shape=(1, 4)"),
        (lambda: initializers.TopKMean(0), "k=0"),
        (lambda: initializers.TopKMean(5)((3, 4)), "k=5"),
        (lambda: initializers.GeometricDecay(1.5), "d=1.5"),
        (lambda: ops.ordinal_pool(X[0, 0], W, 2), "inputs.shape=(4, 3)"),
        (lambda: ops.ordinal_pool(X.astype("int32"), W, 2), "dtype=int32"),
        (lambda: ops.ordinal_pool(X, W.T, 2), "weights.shape=(4, 3)"),
        (lambda: ops.ordinal_pool(X, W[0], 2), "weights.shape=(4,)"),
        (lambda: ops.global_ordinal_pool(X, W, np.ones((1, 4))), "mask.shape=(1, 4)"),
        (lambda: models.opn_cnn(pooling="median"), "pooling='median'"),
        (lambda: models.swap_pooling(keras.Sequential()), "model=<Sequential"),
    ],
)
def test_invalid_argument_raises_value_error(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_unknown_implementation_raises_value_error(monkeypatch):
    monkeypatch.setenv("ORDPOOL_KERAS_KERNEL", "fast")
    with pytest.raises(ValueError, match="Received: ORDPOOL_KERAS_KERNEL='fast'"):
        ops.ordinal_pool(X, W, 2)


def test_layer_accepts_integer_images_and_numpy_sizes():
    layer = layers.OrdinalPooling2D(
        np.array([2, 2]), np.int64(2), "SAME", weights_initializer="max"
    )
    assert to_numpy(layer(np.arange(4, dtype="uint8").reshape(1, 2, 2, 1))).item() == 3


def test_ops_build_and_reload_in_functional_model(tmp_path):
    def pool_twice(x, w):
        return ops.global_ordinal_pool(ops.ordinal_pool(x, w, 2), w, keepdims=True)

    x, w = keras.Input((4, 4, 3)), keras.Input((4,), batch_size=3)
    model = keras.Model([x, w], pool_twice(x, w))
    model.save(tmp_path / "model.keras")
    expected = jit_on_jax(pool_twice)(X, W)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(
        to_numpy(jit_on_jax(loaded)([X, W])), to_numpy(expected), strict=True
    )
