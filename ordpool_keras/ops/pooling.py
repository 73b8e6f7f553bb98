"""The pooling functions."""

from collections.abc import Sequence

import keras

from ordpool_keras import top_counts
from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Operands
from ordpool_keras.ops import dispatch
from ordpool_keras.tensors import Tensor, as_tensor


def ordinal_pool(
    inputs: Tensor,
    weights: Tensor,
    pool_size: int | Sequence[int],
    strides: int | Sequence[int] | None = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    """Sorts each window in descending order and takes a weighted sum.

    `outputs[..., c] = sum_k weights[c, k] * sorted(window[..., c])[k]`

    Args:
        inputs: Floating-point tensor with one, two or three spatial axes.
        weights: `(channels, K)`, or `(1, K)` for all channels; column 0 weighs the largest value.
            They are resampled for windows that do not hold exactly `K` valid values.
        pool_size: Size of the window: an integer, or one per spatial axis.
        strides: Step between windows, in the same form. Defaults to `pool_size`.
        padding: `"valid"` or `"same"`. Padding never enters the ranking.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.

    Returns:
        A tensor with the dtype of `inputs` and the shape that max pooling gives.

    Example:
        ```pycon
        >>> x = np.array([[[1.0], [3.0], [4.0], [2.0]]])
        >>> y = opk.ops.ordinal_pool(x, [[0.75, 0.25]], pool_size=2)
        >>> keras.ops.convert_to_numpy(y).ravel().tolist()
        [2.5, 3.5]
        ```
    """
    inputs = as_tensor(inputs)
    windows = Windows.create_sliding(
        _get_spatial_rank(inputs), pool_size, strides, padding, data_format
    )
    return _pool(windows, Operands(inputs, as_tensor(weights)))


def global_ordinal_pool(
    inputs: Tensor,
    weights: Tensor,
    mask: Tensor | None = None,
    keepdims: bool = False,
    data_format: str | None = None,
) -> Tensor:
    """Sorts all positions of each channel in descending order and takes a weighted sum.

    Args:
        inputs: Floating-point tensor with one, two or three spatial axes, or a `tf.RaggedTensor`
            of sequences.
        weights: `(channels, K)`, or `(1, K)` for all channels, resampled to the valid positions.
        mask: Optional `(batch, *spatial)` tensor. Positions where it is false have no effect, and
            a sample without any valid position gives 0.
        keepdims: Whether to keep the spatial axes, with size 1.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.

    Returns:
        A `(batch, channels)` tensor with the dtype of `inputs`.

    Example:
        ```pycon
        >>> x = np.array([[[1.0], [3.0], [9.0]]])
        >>> y = opk.ops.global_ordinal_pool(x, [[0.75, 0.25]], mask=[[True, True, False]])
        >>> keras.ops.convert_to_numpy(y).tolist()
        [[2.5]]
        ```
    """
    inputs, windows = as_tensor(inputs), Windows.create_global(data_format)
    rank = _get_spatial_rank(inputs)
    pooled = _pool(windows, Operands(inputs, as_tensor(weights), _convert_mask(mask)))
    return dispatch.restore_spatial_axes(windows, pooled, rank) if keepdims else pooled


def top_k_means(
    inputs: Tensor,
    k: top_counts.K = None,
    mask: Tensor | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Averages the largest values of each channel over all positions, for one or more counts.

    Args:
        inputs: Floating-point tensor with one, two or three spatial axes, or a `tf.RaggedTensor`
            of sequences.
        k: One entry or a list. Of a sample's `n` valid values, an integer takes the `min(k, n)`
            largest. A float up to 1 takes the `max(1, k * n)` largest, the last with a fractional
            weight. A negative entry takes the smallest. None is four entries, `round(n ** t)` for
            `t` = 0, 1/3, 2/3 and 1.
        mask: Optional `(batch, *spatial)` tensor. Positions where it is false have no effect, and
            a sample without any valid position gives 0.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.

    Returns:
        A `(batch, len(k), channels)` tensor with the dtype of `inputs`, in either format.

    Example:
        ```pycon
        >>> x = np.array([[[1.0], [3.0], [9.0], [7.0]]])
        >>> y = opk.ops.top_k_means(x, k=[1, 2, 1.0, -1])
        >>> keras.ops.convert_to_numpy(y).ravel().tolist()
        [9.0, 8.0, 5.0, 1.0]
        ```
    """
    inputs, windows = as_tensor(inputs), Windows.create_top_k(k, data_format)
    _get_spatial_rank(inputs)
    operands = Operands(inputs, mask=_convert_mask(mask))
    if _is_symbolic(operands):
        entries = None if k is None else top_counts.list_entries(k)
        return _SymbolicTopKMeans(entries, windows.data_format)(*operands)
    return dispatch.pool(windows, operands)


def k_max_pool(
    inputs: Tensor,
    k: int,
    preserve_order: bool = False,
    mask: Tensor | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Selects the `k` largest values of each channel of a sequence.

    Args:
        inputs: Floating-point tensor with one spatial axis, or a `tf.RaggedTensor` of sequences.
        k: A non-zero integer. A positive one gives the largest values in descending order, and a
            negative one the smallest in ascending order.
        preserve_order: Whether to return the same values in sequence order.
        mask: Optional `(batch, steps)` tensor. Steps where it is false have no effect. With fewer
            than `abs(k)` unmasked steps, the remaining outputs are 0.
        data_format: `"channels_last"` or `"channels_first"`. Defaults to Keras' setting.

    Returns:
        A tensor with the dtype of `inputs`: `(batch, abs(k), channels)`, or with `"channels_first"`
        `(batch, channels, abs(k))`.

    Example:
        ```pycon
        >>> x = np.array([[[7.0], [1.0], [9.0], [5.0]]])
        >>> y = opk.ops.k_max_pool(x, k=3, preserve_order=True)
        >>> keras.ops.convert_to_numpy(y).ravel().tolist()
        [7.0, 9.0, 5.0]
        ```
    """
    inputs, windows = as_tensor(inputs), Windows.create_k_max(k, preserve_order, data_format)
    if len(inputs.shape) != 3:
        raise ValueError(
            "`inputs` must have a batch axis, one spatial axis and a channel axis. "
            f"Received: inputs.shape={tuple(inputs.shape)}"
        )
    values = _pool(windows, Operands(inputs, mask=_convert_mask(mask)))
    return keras.ops.transpose(values, (0, 2, 1)) if windows.channels_first else values


def _pool(windows: Windows, operands: Operands) -> Tensor:
    if _is_symbolic(operands):
        return _SymbolicOrdinalPool(windows.spec)(*operands)
    return dispatch.pool(windows, operands)


def _convert_mask(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else as_tensor(mask)


def _is_symbolic(operands: Operands) -> bool:
    return any(isinstance(operand, keras.KerasTensor) for operand in operands)


class _SymbolicPool(keras.Operation):
    """The node of a functional model. Saved models store the arguments of `call` by position."""

    windows: Windows

    def call(self, inputs: Tensor, weights: Tensor | None, mask: Tensor | None) -> Tensor:
        return dispatch.pool(self.windows, Operands(inputs, weights, mask))

    def compute_output_spec(
        self, inputs: Tensor, weights: Tensor | None, mask: Tensor | None
    ) -> Tensor:
        dispatch.check_operands(self.windows, Operands(inputs, weights, mask))
        return keras.KerasTensor(self.windows.compute_output_shape(inputs.shape), inputs.dtype)


@keras.saving.register_keras_serializable(package="ordpool_keras", name="OrdinalPool")
class _SymbolicOrdinalPool(_SymbolicPool):
    def __init__(self, spec: Sequence[int], name: str | None = None) -> None:
        super().__init__(name=name)
        self.windows = Windows.from_spec(spec)


@keras.saving.register_keras_serializable(package="ordpool_keras", name="TopKMeans")
class _SymbolicTopKMeans(_SymbolicPool):
    def __init__(self, k: top_counts.K, data_format: str, name: str | None = None) -> None:
        super().__init__(name=name)
        self.windows = Windows.create_top_k(k, data_format)


def _get_spatial_rank(inputs: Tensor) -> int:
    if len(inputs.shape) not in (3, 4, 5):
        raise ValueError(
            "`inputs` must have a batch axis, one to three spatial axes and a channel axis. "
            f"Received: inputs.shape={tuple(inputs.shape)}"
        )
    return len(inputs.shape) - 2
