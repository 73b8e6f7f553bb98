"""Checks an operation's operands and dispatches them to the kernel or the portable path."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence

import keras
from keras import ops

from ordpool_keras import native
from ordpool_keras.geometry import Windows, check_window_size
from ordpool_keras.operands import Operands
from ordpool_keras.ops import ragged
from ordpool_keras.portable import merging
from ordpool_keras.tensors import Tensor

_ACCUMULATION_DTYPES = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
}

# Takes checked operands. Returns the result of a pooling call, or None to leave the call as it is.
type Interceptor = Callable[[Windows, Operands], Tensor | None]

_interceptor = contextvars.ContextVar[Interceptor | None]("interceptor", default=None)
_CAN_INTERCEPT = (
    keras.backend.backend() == "tensorflow"
)  # `torch.compile` cannot trace a ContextVar.


def pool(windows: Windows, operands: Operands) -> Tensor:
    """Runs the forward pass of every pooling layer and function, on the kernel if possible."""
    operands = _prepare_operands(windows, operands)
    interceptor = _interceptor.get() if _CAN_INTERCEPT else None
    if interceptor and (result := interceptor(windows, operands)) is not None:
        return result
    return native.get_implementation(windows).pool(windows, operands)


@contextlib.contextmanager
def intercept_pooling(interceptor: Interceptor | None) -> Iterator[None]:
    """Passes this thread's pooling calls to `interceptor`, on the TensorFlow backend."""
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


def compute_contributions(windows: Windows, operands: Operands, output_grad: Tensor) -> Tensor:
    """Splits `pool(...) * output_grad` by position. For a fixed ranking, pooling is linear."""
    dense = _prepare_operands(windows, operands)
    values = dense.inputs
    shape = windows.compute_output_shape(values.shape)[1:-1]
    batch, _, channels = windows.split_shape(ops.shape(values))
    output_grad = ops.broadcast_to(ops.cast(output_grad, values.dtype), (batch, *shape, channels))
    coefficients = native.get_implementation(windows).backward(windows, dense, output_grad).inputs
    # A value whose coefficient is zero is ignored even if infinite, but an unmasked NaN propagates.
    is_nan = ops.isnan(values)
    if dense.mask is not None:
        valid = ops.expand_dims(dense.mask, 1 if windows.channels_first else -1)
        is_nan = ops.logical_and(is_nan, valid)
    is_used = ops.logical_or(ops.not_equal(coefficients, 0), is_nan)
    result = coefficients * ops.where(is_used, values, 0)
    is_ragged = ragged.is_ragged(operands.inputs)
    return ragged.remove_padding(operands.inputs, result) if is_ragged else result


def merge_means(means: Tensor, weights: Tensor) -> Tensor:
    """Sums `(batch, len(k), channels)` top-k means with `(channels or 1, len(k))` weights.

    A mean whose weight is zero has no effect, even if it is not finite.
    """
    weights = ops.cast(ops.transpose(weights), get_accumulation_dtype(means))
    return ops.cast(merging.merge_means(ops.cast(means, weights.dtype), weights), means.dtype)


def restore_spatial_axes(windows: Windows, pooled: Tensor, rank: int) -> Tensor:
    """Inserts `rank` spatial axes of size 1 into the result of global pooling."""
    first = 2 if windows.channels_first else 1
    return ops.expand_dims(pooled, tuple(range(first, first + rank)))


def get_accumulation_dtype(inputs: Tensor) -> str:
    dtype = keras.backend.standardize_dtype(inputs.dtype)
    if dtype not in _ACCUMULATION_DTYPES:
        raise ValueError(
            f"`inputs` must have a dtype in {', '.join(_ACCUMULATION_DTYPES)}. "
            f"Received: dtype={dtype}"
        )
    return _ACCUMULATION_DTYPES[dtype]


def check_operands(windows: Windows, operands: Operands) -> None:
    """Raises `ValueError` for an invalid dtype or shape. Also accepts symbolic tensors."""
    inputs, weights, mask = operands.inputs, operands.weights, operands.mask
    get_accumulation_dtype(inputs)
    windows.compute_output_shape(inputs.shape)
    batch, spatial, channels = windows.split_shape(inputs.shape)
    if weights is not None:
        shape = tuple(weights.shape)
        if len(shape) != 2 or not shape[1] or (channels and shape[0] not in (1, channels)):
            raise ValueError(
                f"`weights` must have shape ({channels}, ranks) or (1, ranks) for inputs of shape "
                f"{tuple(inputs.shape)}. Received: weights.shape={shape}"
            )
        check_window_size(shape[1], f"weights.shape={shape}")
    if mask is not None and not _are_compatible_shapes(mask.shape, (batch, *spatial)):
        raise ValueError(
            f"`mask` must have shape {(batch, *spatial)}. Received: mask.shape={tuple(mask.shape)}"
        )


def _prepare_operands(windows: Windows, operands: Operands) -> Operands:
    """Returns the checked, dense operands that an `Implementation` requires."""
    inputs, weights, mask = operands.inputs, operands.weights, operands.mask
    if ragged.is_ragged(inputs):
        inputs, mask = ragged.pad_sequences(windows, inputs, mask)
    mask = None if mask is None else ops.cast(mask, "bool")
    check_operands(windows, Operands(inputs, weights, mask))
    weights = None if weights is None else ops.cast(weights, get_accumulation_dtype(inputs))
    return Operands(inputs, weights, mask)


def _are_compatible_shapes(first: Sequence[int | None], second: Sequence[int | None]) -> bool:
    return len(first) == len(second) and all(
        None in sizes or sizes[0] == sizes[1] for sizes in zip(first, second, strict=True)
    )
