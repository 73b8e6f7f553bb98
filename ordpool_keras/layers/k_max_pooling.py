"""k-max pooling, as in text CNNs and CHOWDER."""

from typing import Any

import keras

from ordpool_keras.geometry import Windows
from ordpool_keras.layers.base_pooling import cast_integers
from ordpool_keras.ops.pooling import k_max_pool
from ordpool_keras.tensors import Shape, Tensor


@keras.saving.register_keras_serializable(package="ordpool_keras")
class KMaxPooling1D(keras.layers.Layer):
    """Selects the `k` largest values of each channel of a sequence or a bag.

    Takes a Keras mask or a `tf.RaggedTensor`. With fewer than `abs(k)` unmasked steps, the
    remaining outputs are 0. The output is `(batch, abs(k), channels)`, or with `"channels_first"`
    `(batch, channels, abs(k))`, and has no mask.

    Args:
        k: A non-zero integer. A positive one gives the largest values in descending order, and a
            negative one the smallest in ascending order.
        preserve_order: Whether to return the same values in sequence order.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.

    Example:
        ```pycon
        >>> sentences = keras.Input((None, 32))
        >>> opk.layers.KMaxPooling1D(3, preserve_order=True)(sentences).shape
        (None, 3, 32)
        ```
    """

    def __init__(
        self, k: int, preserve_order: bool = False, data_format: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.windows = Windows.create_k_max(k, preserve_order, data_format)
        self.k = int(k)
        self.preserve_order = bool(preserve_order)
        self.data_format = self.windows.data_format
        self.input_spec = keras.InputSpec(ndim=3)
        self.supports_masking = True

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        inputs = cast_integers(inputs, self.compute_dtype)
        return k_max_pool(inputs, self.k, self.preserve_order, mask, self.data_format)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        batch, count, channels = self.windows.compute_output_shape(input_shape)
        return self.windows.join_shape(batch, (count,), channels)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "k": self.k,
            "preserve_order": self.preserve_order,
            "data_format": self.data_format,
        }
