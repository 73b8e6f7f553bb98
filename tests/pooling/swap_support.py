"""Assertions shared by the tests of `swap_pooling`."""

import numpy as np

import ordpool_keras as opk
from ordpool_keras.private_api.layer_graph import list_sublayers
from tests.support import to_numpy


def swap_and_compare(model, x, **options):
    """Returns the swapped model, after checking that its outputs on `x` equal the original's."""
    swapped = opk.models.swap_pooling(model, **options)
    expected = to_numpy(model(x))
    assert np.std(expected) > 1e-3
    np.testing.assert_allclose(to_numpy(swapped(x)), expected, rtol=1e-4, atol=1e-5)
    return swapped


def list_pooling_layers(model):
    return [layer for layer in list_sublayers(model) if "Pooling" in type(layer).__name__]


def list_pooling_classes(model):
    return [type(layer).__name__ for layer in list_pooling_layers(model)]
