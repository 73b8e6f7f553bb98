"""Constraints for the weights of ordinal pooling."""

import keras
from keras import ops

from ordpool_keras.tensors import Tensor

__all__ = ["Simplex"]


@keras.saving.register_keras_serializable(package="ordpool_keras")
class Simplex(keras.constraints.Constraint):
    """Keeps each channel's weights non-negative with sum 1.

    This is the Euclidean projection onto the probability simplex, so a row that is already on it
    is unchanged, and an all-negative row is no special case.

    Example:
        ```pycon
        >>> projected = opk.constraints.Simplex()(np.array([[-1.0, -1.5, -9.0]]))
        >>> keras.ops.convert_to_numpy(projected).tolist()
        [[0.75, 0.25, 0.0]]
        ```
    """

    def __call__(self, w: Tensor) -> Tensor:
        w = ops.convert_to_tensor(w)
        maximum = ops.max(w, axis=-1, keepdims=True)
        # The projection ignores a common offset and zeroes entries more than 1 below the
        # maximum. Removing both keeps huge and infinite rows exact, but rounds small weights.
        shifted = ops.where(ops.equal(w, maximum), 0, ops.maximum(w - maximum, -1))
        w = ops.where(ops.abs(maximum) > 2, shifted, ops.maximum(w, maximum - 1))
        sums = ops.cumsum(-ops.sort(-w, axis=-1), axis=-1)
        counts = ops.arange(1, w.shape[-1] + 1, dtype=w.dtype)
        w = w - ops.max((sums - 1) / counts, axis=-1, keepdims=True)
        # Newton steps remove the running sum's rounding error, which grows with the row.
        for _ in range(2):
            excess = ops.sum(ops.maximum(w, 0), axis=-1, keepdims=True) - 1
            w = w - excess / ops.maximum(ops.sum(ops.cast(w >= 0, w.dtype), -1, keepdims=True), 1)
        return ops.maximum(w, 0)
