"""Global pooling by the means of the largest values, exact at every input size."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from ordpool_keras import initializers, top_counts
from ordpool_keras.geometry import Windows
from ordpool_keras.layers.base_global import GlobalPooling
from ordpool_keras.operands import Operands
from ordpool_keras.ops import dispatch
from ordpool_keras.tensors import Shape, Tensor

# The entries of `k` that compute each named function at every size.
_ENTRIES: dict[type, list[float]] = {
    initializers.Max: [1],
    initializers.Min: [-1],
    initializers.Average: [1.0, -1.0],
}
_ENDS_OF_DEFAULT_K = {initializers.Max: 0, initializers.Average: -1}


class _GlobalTopKPooling(GlobalPooling):
    def __init__(
        self,
        k: top_counts.K = None,
        merge: str = "concat",
        keepdims: bool = False,
        data_format: str | None = None,
        weights_initializer: Any = None,
        weights_regularizer: Any = None,
        weights_constraint: Any = None,
        share_channels: bool = False,
        normalization: str | None = None,
        **kwargs: Any,
    ) -> None:
        if merge not in ("concat", "learned"):
            raise ValueError(f"`merge` must be 'concat' or 'learned'. Received: merge={merge!r}")
        options = {
            "weights_initializer": weights_initializer,
            "weights_regularizer": weights_regularizer,
            "weights_constraint": weights_constraint,
            "share_channels": share_channels,
            "normalization": normalization,
        }
        if merge == "concat" and (given := {name: v for name, v in options.items() if v}):
            raise ValueError(f"Only merge='learned' has weights. Received: merge='concat', {given}")
        super().__init__(
            Windows.create_top_k(k, data_format), keepdims, *options.values(), **kwargs
        )
        self.k = None if k is None else tuple(top_counts.list_entries(k))
        self.merge = merge

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"k": self.k and list(self.k), "merge": self.merge}

    @property
    def _outputs_per_channel(self) -> int:
        return len(self.windows.counts) if self.merge == "concat" else 1

    def _pool(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        means = dispatch.pool(self.windows, Operands(inputs, mask=mask))
        if self.merge == "concat":
            # A batch size read at run time would take what follows off LiteRT's fast delegate.
            return ops.reshape(means, (-1, len(self.windows.counts) * ops.shape(means)[2]))
        return dispatch.merge_means(means, self.effective_weights)

    def _compute_contributions(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        weights = ops.transpose(self.effective_weights) if self.merge == "learned" else 1.0
        return dispatch.compute_contributions(self.windows, Operands(inputs, mask=mask), weights)

    def _count_weights(self, spatial: Shape) -> int:
        return len(self.windows.counts) if self.merge == "learned" else 0

    def _get_initializer(self, identifier: Any) -> keras.initializers.Initializer | None:
        return None if identifier is None else initializers.get(identifier)

    def _compute_initial_weights(self, shape: Sequence[int], dtype: str) -> Tensor:
        initializer = self.weights_initializer
        if initializer is None:
            return initializers.Average()(shape, dtype)
        if not isinstance(initializer, (*_ENTRIES, initializers.TopKMean, initializers.Median)):
            return initializer(shape, dtype=dtype)
        row = np.eye(shape[1])[self._find_column(initializer)]
        return ops.convert_to_tensor(np.tile(row, (shape[0], 1)), dtype)

    def _find_column(self, initializer: keras.initializers.Initializer) -> int:
        """Returns the index of the mean that equals the function that `initializer` names."""
        kind = type(initializer)
        if self.k is None and kind in _ENDS_OF_DEFAULT_K:
            return _ENDS_OF_DEFAULT_K[kind]
        entries = [initializer.k] if kind is initializers.TopKMean else _ENTRIES.get(kind, [])
        for column, count in enumerate(self.windows.counts):
            if entries and count in top_counts.parse_k(entries):
                return column
        hint = f"; add {entries[0]} to `k`" if entries else ""
        raise ValueError(
            f"None of the top-k means is what weights_initializer={kind.__name__} names{hint}. "
            f"Received: k={self.k and list(self.k)}"
        )


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalTopKPooling1D(_GlobalTopKPooling):
    """Top-k means over the steps of a sequence or the instances of a bag.

    Also takes a `tf.RaggedTensor`. See `GlobalTopKPooling2D`.

    Example:
        ```pycon
        >>> bags = keras.Input((None, 32))
        >>> opk.layers.GlobalTopKPooling1D(k=[1, 8, 1.0])(bags).shape
        (None, 96)
        ```
    """

    rank = 1


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalTopKPooling2D(_GlobalTopKPooling):
    """Averages the largest values of each channel, for one or more counts, in linear time.

    Replaces `GlobalMaxPooling2D` or `GlobalAveragePooling2D` on inputs of any size.
    Positions that a Keras mask leaves out have no effect; a sample with none left gives 0.

    Args:
        k: The counts, as for `ops.top_k_means`. The default is four, from the maximum to the
            average.
        merge: `"concat"` has no weights and gives `(batch, len(k) * channels)`, all channels of the
            first mean first. `"learned"` gives `(batch, channels)`, a weighted sum of the means,
            and alone takes the weight options.
        keepdims: Whether to keep the spatial axes, with size 1.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.
        weights_initializer: None gives equal weights. `"max"`, `"min"`, `"average"` and
            `TopKMean` give exactly that function at every size, and need its entry in `k`. Other
            initializers fill the columns, one for each entry.
        weights_regularizer: As for `OrdinalPooling2D`.
        weights_constraint: As for `OrdinalPooling2D`.
        share_channels: As for `OrdinalPooling2D`.
        normalization: As for `OrdinalPooling2D`.
    """

    rank = 2


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalTopKPooling3D(_GlobalTopKPooling):
    """Top-k means over a whole volume. See `GlobalTopKPooling2D`."""

    rank = 3
