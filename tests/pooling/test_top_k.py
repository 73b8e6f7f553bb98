"""Top-k pooling: exact counts, ragged inputs and weak labels."""

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from ordpool_keras.ops import dispatch
from ordpool_keras.portable.counting import resolve_count
from ordpool_keras.top_counts import MAX_WINDOW_SIZE, Rule, TopCount
from tests.support import compute_vjp, draw_tied_values, jit_on_jax, list_executed_ops, to_numpy

GLOBAL_1D = {
    "concat": opk.layers.GlobalTopKPooling1D,
    "learned": lambda: opk.layers.GlobalTopKPooling1D([2, -0.5], "learned"),
    "ordinal": lambda: opk.layers.GlobalOrdinalPooling1D(8),
}


def test_counts_are_exact_on_long_input(implementation):
    x = np.arange(10_000, dtype="float32").reshape(1, -1, 1) * [1, -1]
    pooled = to_numpy(jit_on_jax(opk.layers.GlobalTopKPooling1D([8, -0.001]))(x))
    np.testing.assert_allclose(pooled, [[9995.5, -3.5, 4.5, -9994.5]], rtol=1e-6)


def test_infinity_outside_top_k_has_no_effect(implementation):
    x = np.float32([3, 2, 1] + [-np.inf] * 27).reshape(1, 30, 1)
    means = jit_on_jax(lambda x: opk.ops.top_k_means(x, [3, 0.1, 4]))(x)
    assert to_numpy(means).ravel().tolist() == [2, 2, -np.inf]
    contributions = to_numpy(jit_on_jax(opk.layers.GlobalTopKPooling1D(2).contributions)(x))
    assert contributions.ravel().tolist() == [1.5, 1] + [0] * 28


@pytest.mark.parametrize(
    ("values", "expected"),
    [([1, 2, -np.inf], 2), ([np.inf, 1, -np.inf], np.inf), ([1, np.nan, 2], np.nan)],
)
def test_learned_max_weights_equal_max_pooling(implementation, values, expected):
    layer = opk.layers.GlobalTopKPooling1D(merge="learned", weights_initializer="max")
    np.testing.assert_equal(to_numpy(layer(np.float32(values).reshape(1, 3, 1))), [[expected]])


def test_zero_weights_receive_finite_gradients():
    means, weights = np.float32([[[2], [1.5], [-np.inf]]]), np.float32([[1, 0, 0]])
    _, d_means, d_weights = compute_vjp(dispatch.merge_means, (means, weights), np.float32([[1]]))
    assert to_numpy(d_means).ravel().tolist() == [1, 0, 0]
    assert to_numpy(d_weights).ravel().tolist() == [2, 1.5, 0]


@pytest.mark.parametrize("thirds", [1, 2])
def test_default_counts_are_exact_up_to_the_size_limit(thirds):
    sizes = np.r_[
        0:5000, np.random.default_rng(0).integers(MAX_WINDOW_SIZE, size=5000), MAX_WINDOW_SIZE
    ]
    count, expected = TopCount(Rule.POWER, thirds, 3), np.round(sizes ** (thirds / 3))
    actual = resolve_count(count, keras.ops.convert_to_tensor(sizes, "int32")).whole
    np.testing.assert_array_equal(to_numpy(actual), expected)
    assert [resolve_count(count, size).whole for size in sizes.tolist()] == expected.tolist()


def test_custom_layer_builds_for_unknown_length(implementation):
    class Wrapper(keras.layers.Layer):
        def call(self, inputs):
            return opk.ops.top_k_means(opk.ops.ordinal_pool(inputs, np.float32([[2, 1]]), 2))

    assert Wrapper()(keras.Input((None, 3))).shape == (None, 4, 3)


@pytest.mark.tensorflow
def test_graph_accepts_output_as_output_gradient(implementation):
    import tensorflow as tf

    def compute_gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            means = opk.ops.top_k_means(x)
        return tape.gradient(means, x, means)

    x = tf.constant(draw_tied_values((4, 300, 3), levels=50))
    np.testing.assert_allclose(tf.function(compute_gradient)(x), compute_gradient(x), atol=1e-6)


def test_initial_learned_weights_are_equal():
    layer = opk.layers.GlobalTopKPooling1D(merge="learned")
    layer.build((None, None, 2))
    assert to_numpy(layer.effective_weights).tolist() == [[0.25] * 4] * 2


def test_means_and_contributions_survive_saving(tmp_path):
    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(9, 3, mask_zero=True)(tokens)
    layer = opk.layers.GlobalTopKPooling1D(merge="learned")
    outputs = layer(x), layer.contributions(x), opk.ops.top_k_means(x, [1, 1.0], tokens > 0)
    keras.Model(tokens, outputs).save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    pooled, contributions, means = map(to_numpy, jit_on_jax(model)(np.array([[3, 1, 0, 0]])))
    assert len(model.weights) == 2 and not contributions[0, 2:].any()
    np.testing.assert_allclose(contributions.sum(axis=1), pooled, atol=1e-7)
    embedded = model.get_weights()[0][[3, 1]]
    np.testing.assert_allclose(means[0], [embedded.max(axis=0), embedded.mean(axis=0)], atol=1e-7)


@pytest.mark.tensorflow
@pytest.mark.parametrize("kind", GLOBAL_1D)
def test_ragged_input_matches_separate_rows(implementation, kind):
    import tensorflow as tf

    values, lengths, layer = draw_tied_values((12, 3), levels=20), [5, 0, 7], GLOBAL_1D[kind]()
    ragged = tf.RaggedTensor.from_row_lengths(values, lengths)
    expected = np.concatenate([layer(row[None]) for row in np.split(values, [5, 5])])
    model = keras.Sequential([keras.Input((None, 3), ragged=True), layer])
    np.testing.assert_allclose(layer(ragged), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(ragged, verbose=0), expected, atol=1e-6)
    if kind != "concat":
        contributions = layer.contributions(ragged)
        assert contributions.row_lengths().numpy().tolist() == lengths
        np.testing.assert_allclose(tf.reduce_sum(contributions, axis=1), expected, atol=1e-6)


@pytest.mark.tensorflow
def test_ragged_tokens_train_embedding(implementation):
    import tensorflow as tf

    tokens, y = tf.ragged.constant([[1, 2, 3], [4]]), np.array([[0.0], [1.0]])
    layers = [keras.layers.Embedding(5, 3), opk.layers.GlobalTopKPooling1D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((None,), dtype="int32", ragged=True), *layers])
    model.compile("sgd", "mse")
    before = layers[0].get_weights()[0]
    model.train_on_batch(tokens, y)
    assert (layers[0].get_weights()[0] != before).any(axis=1).tolist() == [False] + [True] * 4


@pytest.mark.tensorflow
def test_variable_size_bags_train_in_one_trace_and_localize_instances(native):
    import tensorflow as tf

    rng = np.random.default_rng(0)

    def create_bags(size):
        """In the second bag, the first three instances are positive."""
        x = rng.normal(size=(2, size, 4)).astype("float32")
        x[1, :3, 0] += 12
        return x, np.float32([[0], [1]])

    encoder, head = keras.layers.Dense(8, "relu"), keras.layers.Dense(1)
    pool = opk.layers.GlobalTopKPooling1D(merge="learned")
    model = keras.Sequential([keras.Input((None, 4)), encoder, pool, head])
    model.compile(keras.optimizers.Adam(0.03), keras.losses.BinaryCrossentropy(from_logits=True))
    spec = tf.TensorSpec((2, None, 4)), tf.TensorSpec((2, 1))
    data = tf.data.Dataset.from_generator(
        lambda: map(create_bags, [10, 100, 1000, 10_000, 100_000] * 30), output_signature=spec
    )
    traces, train_step = [], model.train_step
    model.train_step = lambda batch: traces.append(batch[0].shape[1]) or train_step(batch)
    model.fit(data, shuffle=False, verbose=0)
    assert traces.count(None) == 1 and set(traces) <= {10, None}  # Keras builds on the first batch.

    for size in (10, 100_000):
        x, _ = create_bags(size)
        assert (model.predict(x, verbose=0).ravel() > 0).tolist() == [False, True]
        instance_scores = to_numpy(pool.contributions(encoder(x)))[1] @ head.get_weights()[0][:, 0]
        assert (
            instance_scores.argmax() < 3
            and instance_scores[:3].sum() > np.maximum(instance_scores[3:], 0).sum()
        )
    assert "TopKV2" not in list_executed_ops(tf.function(model), x)
