"""Keras layers."""

from ordpool_keras.layers.branches import (
    CombineBranches,
    MaskBranches,
    StackBranches,
    WeakestLogitRouting,
)
from ordpool_keras.layers.global_pooling import (
    GlobalOrdinalPooling1D,
    GlobalOrdinalPooling2D,
    GlobalOrdinalPooling3D,
)
from ordpool_keras.layers.k_max_pooling import KMaxPooling1D
from ordpool_keras.layers.location_pooling import LocationPooling2D
from ordpool_keras.layers.ordinal_pooling import (
    OrdinalPooling1D,
    OrdinalPooling2D,
    OrdinalPooling3D,
)
from ordpool_keras.layers.top_k_pooling import (
    GlobalTopKPooling1D,
    GlobalTopKPooling2D,
    GlobalTopKPooling3D,
)

__all__ = [
    "CombineBranches",
    "GlobalOrdinalPooling1D",
    "GlobalOrdinalPooling2D",
    "GlobalOrdinalPooling3D",
    "GlobalTopKPooling1D",
    "GlobalTopKPooling2D",
    "GlobalTopKPooling3D",
    "KMaxPooling1D",
    "LocationPooling2D",
    "MaskBranches",
    "OrdinalPooling1D",
    "OrdinalPooling2D",
    "OrdinalPooling3D",
    "StackBranches",
    "WeakestLogitRouting",
]
