"""k-max pooling matches its definition, on both implementations."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ordpool_keras as opk
from ordpool_keras import oracle
from tests.support import compute_vjp, draw_tied_values, jit_on_jax, list_executed_ops, to_numpy

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("sequence", "k", "preserve_order", "mask", "expected"),
    [
        ([7, 1, 9, 5], 3, False, None, [9, 7, 5]),
        ([7, 1, 9, 5], 3, True, None, [7, 9, 5]),
        ([7, 1, 9, 5], -3, False, None, [1, 5, 7]),
        ([7, 1, 9, 5], -3, True, None, [7, 1, 5]),
        ([-2, -1], 3, False, None, [-1, -2, 0]),
        ([NAN, -INF, INF, -1], 3, True, [0, 1, 0, 1], [-INF, -1, 0]),
        ([1, NAN, 3, 4], 2, False, None, [NAN, NAN]),
        ([1, NAN, 3, 4], -3, True, [1, 1, 0, 0], [NAN, NAN, 0]),
        ([1, 2], 1, False, [0, 0], [0]),
    ],
)
def test_known_values(sequence, k, preserve_order, mask, expected, implementation):
    x = np.array([sequence, np.zeros(len(sequence))], "float32").T[None]
    y = to_numpy(jit_on_jax(lambda x: opk.ops.k_max_pool(x, k, preserve_order, mask and [mask]))(x))
    np.testing.assert_array_equal(y[0].T, [expected, np.zeros(abs(k))])


@pytest.mark.parametrize(("k", "expected"), [(2, [10, 20, 0]), (-2, [0, 20, 10])])
def test_ties_route_gradients_by_position(k, expected, implementation):
    x, dy = np.ones((1, 3, 1), "float32"), np.array([[[10], [20]]], "float32")
    _, dx = jit_on_jax(lambda x: compute_vjp(lambda x: opk.ops.k_max_pool(x, k), [x], dy))(x)
    assert to_numpy(dx).ravel().tolist() == expected


@settings(max_examples=8 if keras.backend.backend() == "jax" else 25)  # JAX compiles each.
@given(
    shape=st.tuples(st.integers(1, 5), st.sampled_from([1, 7, 70, 700]), st.integers(1, 19)),
    k=st.sampled_from([1, 3, -3, 20, -40]),
    preserve_order=st.booleans(),
    is_masked=st.booleans(),
    channels_first=st.booleans(),
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]),
    levels=st.sampled_from([2, 100]),
)
def test_matches_oracle(
    shape, k, preserve_order, is_masked, channels_first, dtype, levels, implementation
):
    x, dy = (
        draw_tied_values(shape, levels=levels),
        draw_tied_values((shape[0], abs(k), shape[2]), seed=1),
    )
    x[x == 0.25] = -INF if k > 0 else INF
    rng = np.random.default_rng(0)
    mask = rng.random(shape[:2]) < rng.random((shape[0], 1)) if is_masked else None
    expected = oracle.k_max_pool(x, dy, k=k, preserve_order=preserve_order, mask=mask)
    axes = (0, 2, 1) if channels_first else (0, 1, 2)
    data_format = "channels_first" if channels_first else "channels_last"

    def run_both_passes(x, dy, mask):
        return compute_vjp(
            lambda x: opk.ops.k_max_pool(x, k, preserve_order, mask, data_format), [x], dy
        )

    x, dy = (keras.ops.cast(array.transpose(axes).copy(), dtype) for array in (x, dy))
    for actual, expected_value in zip(
        jit_on_jax(run_both_passes)(x, dy, mask), expected, strict=True
    ):
        assert keras.backend.standardize_dtype(actual.dtype) == dtype
        np.testing.assert_array_equal(to_numpy(actual).transpose(axes), expected_value)


def test_second_derivative(implementation):
    def compute_gradient(x):
        return compute_vjp(lambda x: opk.ops.k_max_pool(x, 2) ** 3, [x], np.ones((1, 2, 1), "f"))[1]

    x = np.array([[[2], [1], [3]]], "float32")
    _, second = jit_on_jax(lambda x: compute_vjp(compute_gradient, [x], np.ones((1, 3, 1), "f")))(x)
    assert to_numpy(second).ravel().tolist() == [12, 0, 18]


def test_text_cnn_trains_saves_and_ignores_padding(implementation, tmp_path):
    tokens = keras.Input((None,), dtype="int32")
    features = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    selected = opk.layers.KMaxPooling1D(3, preserve_order=True)(features)
    both = keras.ops.concatenate([selected, opk.ops.k_max_pool(selected, -1)], 1)
    model = keras.Model(tokens, keras.layers.Dense(1)(keras.layers.Flatten()(both)))
    model.compile(keras.optimizers.Adam(0.05), "mse")
    x = np.array([[1, 2, 0, 0, 0], [3, 4, 5, 6, 7]])
    losses = model.fit(x, np.array([0.0, 1.0]), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    unpadded, padded = jit_on_jax(lambda x: (loaded(x[:1, :2]), model(x)))(x)
    np.testing.assert_allclose(to_numpy(unpadded), to_numpy(padded)[:1], atol=1e-6)


def test_layer_keeps_the_data_format():
    layer = opk.layers.KMaxPooling1D(np.int64(-2), data_format="channels_first")
    assert layer(keras.Input((5, None))).shape == (None, 5, 2)
    assert to_numpy(layer(np.array([[[3, 1, 2]]], "uint8"))).tolist() == [[[1, 2]]]


@pytest.mark.parametrize("k", [0, 1.0, True, None, [1], 2**22 + 1])
def test_invalid_k_raises_value_error(k):
    with pytest.raises(ValueError, match="`k` must be a non-zero integer"):
        opk.layers.KMaxPooling1D(k)


def test_image_input_raises_value_error():
    with pytest.raises(ValueError, match=r"inputs.shape=\(1, 2, 2, 1\)"):
        opk.ops.k_max_pool(np.zeros((1, 2, 2, 1)), 1)


@pytest.mark.tensorflow
def test_ragged_input(implementation):
    import tensorflow as tf

    bags = tf.ragged.constant([[[1.0], [5.0], [3.0]], [[-2.0]]], ragged_rank=1)
    assert to_numpy(opk.layers.KMaxPooling1D(2)(bags)).tolist() == [[[5], [3]], [[-2], [0]]]


@pytest.mark.tensorflow
def test_graph_runs_the_kernel(native):
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((None, None, 3))])
    def run_both_passes(x):
        return compute_vjp(lambda x: opk.ops.k_max_pool(x, 2), [x], x[:, :2])

    operations = list_executed_ops(run_both_passes, draw_tied_values((2, 9, 3)))
    assert {"OrdinalPool", "OrdinalPoolGrad"} <= operations
    assert "TopKV2" not in operations
