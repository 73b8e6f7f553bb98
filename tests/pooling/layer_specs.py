"""A configuration of each pooling layer class, with the Keras layer that it replaces."""

import re
from typing import NamedTuple

import keras

import ordpool_keras as opk


class LayerSpec(NamedTuple):
    name: str
    spatial: tuple
    arguments: dict

    @property
    def is_global(self):
        return self.name.startswith("Global")

    @property
    def is_top_k(self):
        return "TopK" in self.name

    def create_layer(self, **options):
        return getattr(opk.layers, self.name)(**self.arguments | options)

    def create_keras_layer(self, kind="Max", **options):
        name = re.sub("Ordinal|Location|TopK", kind, self.name)
        own_keys = ("num_ranks", "k", "merge")
        arguments = {key: value for key, value in self.arguments.items() if key not in own_keys}
        return getattr(keras.layers, name)(**arguments | options)

    def __str__(self):
        return f"{self.name}-{self.arguments.get('pool_size', '')}"


LAYER_SPECS = [
    LayerSpec("OrdinalPooling1D", (11,), {"pool_size": 3, "strides": 2, "padding": "same"}),
    LayerSpec("OrdinalPooling2D", (7, 6), {"pool_size": 2}),
    LayerSpec("OrdinalPooling2D", (7, 6), {"pool_size": (4, 3), "strides": 2, "padding": "same"}),
    LayerSpec("OrdinalPooling3D", (5, 4, 6), {"pool_size": (2, 1, 2), "strides": (1, 2, 3)}),
    LayerSpec("GlobalOrdinalPooling1D", (11,), {"num_ranks": 16}),
    LayerSpec("GlobalOrdinalPooling2D", (4, 3), {"num_ranks": 12, "keepdims": True}),
    LayerSpec("GlobalOrdinalPooling3D", (2, 3, 2), {"num_ranks": 13}),
    LayerSpec("GlobalTopKPooling1D", (11,), {"merge": "learned"}),
    LayerSpec("GlobalTopKPooling2D", (4, 3), {"k": [-2, 1, 0.3, 1.0], "merge": "learned"}),
    LayerSpec("GlobalTopKPooling3D", (2, 3, 2), {"merge": "learned", "keepdims": True}),
    LayerSpec("LocationPooling2D", (7, 6), {"pool_size": (3, 2), "strides": 2, "padding": "same"}),
]


def build_all_layers_model(specs=LAYER_SPECS, known_sizes=False, batch_size=None):
    """Applies each layer to its own input, with random weights, and global ones also masked."""
    inputs, outputs = [], []
    for spec in specs:
        spatial = spec.spatial if known_sizes else [None] * len(spec.spatial)
        inputs.append(x := keras.Input((*spatial, 3), batch_size, name=f"input_{len(inputs)}"))
        layer = spec.create_layer(weights_initializer="glorot_uniform")
        outputs.append(layer(x))
        if spec.is_global:
            outputs.append(layer(x, mask=x[..., 0] > 0))
    return keras.Model(inputs, outputs)
