import keras
import numpy as np
import pytest

from ordpool_keras import layers, models


def count_layers(model, kind):
    return sum(isinstance(layer, kind) for layer in model.layers)


@pytest.mark.parametrize(
    ("builder", "branches", "convolutions", "poolings"),
    [
        (models.resnet_ensemble, 3, 3 * 20, 3),
        (models.googlenet_auxiliary, 3, 3 + 9 * 6 + 2, 3 + 9 + 2 + 1),
        (models.darknet_grid, 16, 18 + 3, 5),
        (models.quadtree_columns, 23, 7 * 3 + 16 * 2, 7 * 3 + 16 * 2),
    ],
)
def test_structure(builder, branches, convolutions, poolings):
    model = builder((9, 14, 1), 7, width=0.05, pooling="ordinal")
    assert isinstance(model, models.GuideBPModel)
    assert model.branch_model().output_shape == (None, branches, 7)
    assert count_layers(model, keras.layers.Conv2D) == convolutions
    assert count_layers(model, layers.OrdinalPooling2D) == poolings


def test_full_width_is_the_published_size():
    weights = models.resnet_ensemble().trainable_weights
    assert sum(np.prod(w.shape) for w in weights) == 3 * 11_173_962  # ResNet-18 for CIFAR-10


def test_quadtree_regions_tile_the_image():
    model = models.quadtree_columns((10, 7, 1), 2, width=0.05)
    crops = [layer for layer in model.layers if isinstance(layer, keras.layers.Cropping2D)]
    positions = np.arange(70, dtype="float32").reshape(1, 10, 7, 1)
    seen = [keras.ops.convert_to_numpy(crop(positions)).ravel() for crop in crops]
    assert len(crops) == 4 + 16
    assert np.bincount(np.concatenate(seen).astype(int)).tolist() == [2] * 70


@pytest.mark.parametrize(
    "arguments",
    [{"input_shape": (3, 8, 1)}, {"num_classes": 1}, {"width": 0}, {"pooling": "median"}],
)
def test_invalid_argument_raises_value_error(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        models.quadtree_columns(**arguments)
