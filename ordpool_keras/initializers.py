"""Initial weights for ordinal pooling, one row per channel, column 0 for the largest value.

The layers also take them by name: `"ordinal"`, `"max"`, `"min"`, `"average"` and `"median"`.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from ordpool_keras.geometry import SMALL_WINDOW_SIZE, is_positive_int
from ordpool_keras.tensors import Tensor

__all__ = ["Average", "GeometricDecay", "Max", "Median", "Min", "Ordinal", "TopKMean", "get"]

_register = keras.saving.register_keras_serializable(package="ordpool_keras")


class _RankProfile(keras.initializers.Initializer):
    """Gives every channel the same weights, scaled to sum to 1."""

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        profile = self._compute_profile(np.arange(shape[-1])).astype("float64")
        weights = np.tile(profile / profile.sum(), (*shape[:-1], 1))
        return keras.ops.convert_to_tensor(weights, dtype or keras.config.floatx())

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@_register
class Ordinal(_RankProfile):
    """The paper's `[0.6, 0.25, 0.1, 0.05]`, for windows of any size.

    Up to nine values that row is resampled. For more it is continued as `0.2 / rank` and scaled to
    sum to 1, so that the few largest values have weight at any input length.
    """

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        # Integers, so that ranks inside one quarter get exactly equal weights.
        size, row = len(ranks), np.array([12, 5, 2, 1])
        if size > SMALL_WINDOW_SIZE:
            return np.concatenate([row, 4 / (ranks[4:] + 1)])
        edges, quarters = np.arange(size + 1) * 4, np.arange(4)[:, None] * size
        return row @ np.diff(np.clip(edges, quarters, quarters + size))


@_register
class Max(_RankProfile):
    """All weight on the largest value: max pooling."""

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        return ranks == 0


@_register
class Min(_RankProfile):
    """All weight on the smallest value."""

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        return ranks == ranks[-1]


@_register
class Average(_RankProfile):
    """Equal weights: average pooling."""

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        return np.ones_like(ranks)


@_register
class Median(_RankProfile):
    """All weight on the middle value, or half on each of the two middle ones."""

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        return abs(2 * ranks - ranks[-1]) <= 1


@_register
class TopKMean(_RankProfile):
    """The mean of the `k` largest values.

    Under `num_ranks` it is a fraction, the largest `k / num_ranks` of the values. For a fixed count
    on inputs of varying size, use `layers.GlobalTopKPooling1D(k)` or its 2D or 3D form.

    Args:
        k: How many values to average; at most the number of ranks.
    """

    def __init__(self, k: int) -> None:
        if not is_positive_int(k):
            raise ValueError(f"`k` must be a positive integer. Received: k={k!r}")
        self.k = int(k)

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        if self.k > len(ranks):
            raise ValueError(f"`k` must not exceed the {len(ranks)} ranks. Received: k={self.k}")
        return ranks < self.k

    def get_config(self) -> dict[str, Any]:
        return {"k": self.k}


@_register
class GeometricDecay(_RankProfile):
    """Weights proportional to `d ** rank`: global weighted rank pooling.

    Args:
        d: The decay, from 0 (max pooling) to 1 (average pooling).
    """

    def __init__(self, d: float) -> None:
        if not 0 <= d <= 1:
            raise ValueError(f"`d` must be between 0 and 1. Received: d={d!r}")
        self.d = float(d)

    def _compute_profile(self, ranks: np.ndarray) -> np.ndarray:
        return self.d**ranks

    def get_config(self) -> dict[str, Any]:
        return {"d": self.d}


_NAMED_CLASSES = {cls.__name__.lower(): cls for cls in (Ordinal, Max, Min, Average, Median)}


def get(identifier: Any) -> keras.initializers.Initializer:
    """Like `keras.initializers.get`, but also accepts this module's names."""
    if isinstance(identifier, str) and identifier in _NAMED_CLASSES:
        return _NAMED_CLASSES[identifier]()
    try:
        return keras.initializers.get("" if identifier is None else identifier)
    except ValueError as error:
        raise ValueError(
            f"`weights_initializer` must be one of {list(_NAMED_CLASSES)} or a Keras initializer. "
            f"Received: weights_initializer={identifier!r}"
        ) from error
