"""Ordinal pooling over all positions."""

import math
from typing import Any

import keras

from ordpool_keras.geometry import Windows, check_window_size, is_positive_int
from ordpool_keras.layers.base_global import GlobalPooling
from ordpool_keras.operands import Operands
from ordpool_keras.ops import dispatch
from ordpool_keras.tensors import Shape, Tensor


class _GlobalOrdinalPooling(GlobalPooling):
    def __init__(
        self,
        num_ranks: int | None = None,
        keepdims: bool = False,
        data_format: str | None = None,
        weights_initializer: Any = "ordinal",
        weights_regularizer: Any = None,
        weights_constraint: Any = None,
        share_channels: bool = False,
        normalization: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            Windows.create_global(data_format),
            keepdims,
            weights_initializer,
            weights_regularizer,
            weights_constraint,
            share_channels,
            normalization,
            **kwargs,
        )
        if num_ranks is not None:
            if not is_positive_int(num_ranks):
                raise ValueError(
                    "`num_ranks` must be None or a positive integer. "
                    f"Received: num_ranks={num_ranks!r}"
                )
            check_window_size(num_ranks := int(num_ranks), f"num_ranks={num_ranks}")
        self.num_ranks = num_ranks

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"num_ranks": self.num_ranks}

    def _pool(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        return dispatch.pool(self.windows, Operands(inputs, self.effective_weights, mask))

    def _compute_contributions(self, inputs: Tensor, mask: Tensor | None) -> Tensor:
        return dispatch.compute_contributions(
            self.windows, Operands(inputs, self.effective_weights, mask), 1.0
        )

    def _count_weights(self, spatial: Shape) -> int:
        count = self.num_ranks or math.prod(size or 0 for size in spatial)
        if not count:
            raise ValueError(
                "One weight per position needs known spatial sizes; set `num_ranks` for inputs "
                f"of varying size. Received: num_ranks=None, spatial sizes {tuple(spatial)}"
            )
        return count


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalOrdinalPooling1D(_GlobalOrdinalPooling):
    """Ordinal pooling over all steps, also of a `tf.RaggedTensor`. See `GlobalOrdinalPooling2D`.

    Example:
        ```pycon
        >>> tokens = keras.Input((None,), dtype="int32")
        >>> embedded = keras.layers.Embedding(1000, 32, mask_zero=True)(tokens)
        >>> opk.layers.GlobalOrdinalPooling1D(num_ranks=8)(embedded).shape
        (None, 32)
        ```
    """

    rank = 1


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalOrdinalPooling2D(_GlobalOrdinalPooling):
    """Sorts all positions of each channel and takes a learned weighted sum.

    Replaces `GlobalMaxPooling2D` or `GlobalAveragePooling2D`. Positions that a Keras mask
    leaves out have no effect; a sample with none left gives 0.

    Args:
        num_ranks: Weights per channel, resampled to each sample's number of unmasked positions.
            Each weighs a fraction of the input; `GlobalTopKPooling2D` has exact counts. Up to 16
            take linear time. None gives one per position, and needs known spatial sizes.
        keepdims: Whether to keep the spatial axes, with size 1.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.
        weights_initializer: As for `OrdinalPooling2D`.
        weights_regularizer: As for `OrdinalPooling2D`.
        weights_constraint: As for `OrdinalPooling2D`.
        share_channels: As for `OrdinalPooling2D`.
        normalization: As for `OrdinalPooling2D`.
    """

    rank = 2


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GlobalOrdinalPooling3D(_GlobalOrdinalPooling):
    """Ordinal pooling over a whole volume. See `GlobalOrdinalPooling2D`."""

    rank = 3
