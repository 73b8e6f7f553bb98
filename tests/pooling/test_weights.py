"""Initializers, the softmax variant and the simplex constraint."""

import numpy as np
import pytest
from scipy import ndimage

import ordpool_keras as opk
from tests.support import draw_tied_values, jit_on_jax, to_numpy

project_to_simplex = jit_on_jax(opk.constraints.Simplex())


def get_initial_weights(size, initializer, **options):
    layer = opk.layers.OrdinalPooling1D(size, weights_initializer=initializer, **options)
    layer.build((None, None, 2))
    return to_numpy(layer.effective_weights)


@pytest.mark.parametrize(
    ("initializer", "row"),
    [
        ("ordinal", [0.6, 0.25, 0.1, 0.05]),
        ("ordinal", [0.85, 0.15]),
        ("max", [1, 0, 0]),
        ("min", [0, 0, 1]),
        ("average", [0.25] * 4),
        ("median", [0, 1, 0]),
        ("median", [0, 0.5, 0.5, 0]),
        (opk.initializers.TopKMean(2), [0.5, 0.5, 0]),
        (opk.initializers.GeometricDecay(0.5), [4 / 7, 2 / 7, 1 / 7]),
        (opk.initializers.GeometricDecay(0), [1, 0]),
    ],
)
def test_initial_weights_with_and_without_softmax(initializer, row):
    np.testing.assert_array_equal(
        get_initial_weights(len(row), initializer), np.float32([row, row])
    )
    fixed = get_initial_weights(len(row), initializer, normalization="softmax", trainable=False)
    np.testing.assert_allclose(fixed, [row, row], atol=1e-6)
    trainable = get_initial_weights(len(row), initializer, normalization="softmax")
    assert abs(trainable - row).sum(axis=1).max() / 2 < (1e-6 if min(row) else 0.05)


@pytest.mark.parametrize("normalization", [None, "softmax"])
@pytest.mark.parametrize("size", [9, 10, 300])
def test_effective_weights_can_be_set(size, normalization):
    layer = opk.layers.OrdinalPooling1D(size, normalization=normalization)
    layer.build((None, None, 2))
    row = np.random.default_rng(0).dirichlet(np.ones(size))
    layer.set_effective_weights(row)
    np.testing.assert_allclose(to_numpy(layer.effective_weights), [row, row], rtol=1e-5)
    assert (layer.weight_scale == 1) == (size == 9 or normalization == "softmax")
    with pytest.raises(ValueError, match=r"weights.shape=\(1, 3\)"):
        layer.set_effective_weights([1, 0, 0])


@pytest.mark.parametrize("initializer", ["max", "average", "ordinal"])
def test_simplex_is_precise_on_long_rows(initializer):
    row = get_initial_weights(250_000, initializer)
    noise = np.random.default_rng(0).normal(0, 1e-7, row.shape).astype("float32")
    projected = to_numpy(project_to_simplex(row + noise))
    np.testing.assert_allclose(projected.sum(axis=1, dtype="float64"), 1, atol=2e-5)
    np.testing.assert_allclose(projected, row, atol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 3, 9, 10, 49, 1000])
def test_ordinal_weights_are_positive_descending_and_sum_to_one(size):
    row = get_initial_weights(size, "ordinal", share_channels=True).reshape(size)
    assert row.min() > 0 and (np.diff(row) <= 0).all()
    assert row.sum() == pytest.approx(1)


def test_nine_ordinal_weights_resample_paper_weights():
    row = get_initial_weights(9, "ordinal", share_channels=True).reshape(9)
    np.testing.assert_allclose(row * 180, [48, 48, 27, 20, 14, 8, 7, 4, 4], rtol=1e-6)


@pytest.mark.parametrize("size", [10, 300, 100_000])
def test_default_global_layer_weights_maximum_at_any_length(size):
    x = np.zeros((1, size, 1), "float32")
    x[0, size // 2] = 1
    layer = opk.layers.GlobalOrdinalPooling1D()
    layer.build(x.shape)
    assert to_numpy(jit_on_jax(layer)(x)).item() > 0.15


@pytest.mark.parametrize("size", [3, 5])
def test_median_weights_match_median_filter(implementation, size):
    x = draw_tied_values((1, 12, 11, 2), levels=50)
    layer = opk.layers.OrdinalPooling2D(size, 1, weights_initializer="median")
    layer.build(x.shape)
    inner = slice(size // 2, -(size // 2))
    expected = ndimage.median_filter(x, (1, size, size, 1))[:, inner, inner]
    np.testing.assert_array_equal(to_numpy(jit_on_jax(layer)(x)), expected)


def test_location_weights_follow_the_tie_order(implementation):
    layer = opk.layers.LocationPooling2D(2)
    layer.build((1, 2, 2, 1))
    layer.set_weights([np.float32([[1000, 100, 10, 1]])])
    assert to_numpy(jit_on_jax(layer)(np.float32([[1, 2], [3, 4]])[None, ..., None])).item() == 1324


def test_location_pooling_rescales_border_windows(implementation):
    layer = opk.layers.LocationPooling2D((1, 3), 1, "same")
    layer.build((1, 1, 3, 1))
    layer.set_weights([np.float32([[100, 10, 1]])])
    pooled = to_numpy(jit_on_jax(layer)(np.float32([1, 2, 3]).reshape(1, 1, 3, 1)))
    assert pooled.ravel().tolist() == [12 * 1.5, 123, 230 * 1.5]


def test_simplex_is_euclidean_projection():
    rows = (
        np.random.default_rng(0).normal(size=(200, 5)).astype("float32")
        - np.linspace(-2, 2, 200, dtype="float32")[:, None]
    )
    projected = to_numpy(project_to_simplex(rows))
    assert projected.min() >= 0
    np.testing.assert_allclose(projected.sum(axis=1), 1, atol=1e-6)
    # Optimal: moving towards any vertex of the simplex does not get closer.
    residual = rows - projected
    assert (residual.max(axis=1) <= (residual * projected).sum(axis=1) + 1e-5).all()


def test_simplex_projects_extreme_rows():
    rows = np.float32([[0, 0], [-1e30, -2e30], [1e30, 1e30], [np.inf, 3], [-np.inf, -np.inf]])
    expected = [[0.5, 0.5], [1, 0], [0.5, 0.5], [1, 0], [0.5, 0.5]]
    assert to_numpy(project_to_simplex(rows)).tolist() == expected
