"""The portable path under JAX, with support for symbolic dimensions and `shard_map`.

JAX cannot prove that a product of dimensions such as `floordiv(n - 2, 2) + 1` is positive, which
reshapes and gathers require. So each symbolic dimension is padded to `max(dimension, 1)`, and the
results are cropped. For a non-empty input, both steps are the identity.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from ordpool_keras import portable
from ordpool_keras.geometry import Windows
from ordpool_keras.operands import Gradients, Operands
from ordpool_keras.private_api import lowering
from ordpool_keras.sizes import Size, is_symbolic, max_size
from ordpool_keras.tensors import Tensor


def pool(windows: Windows, operands: Operands) -> Tensor:
    return _pool(windows, unify_varying_axes(operands))


def forward(windows: Windows, operands: Operands) -> Tensor:
    outputs = portable.forward(windows, _pad_operands(operands))
    return _resize(outputs, windows.compute_output_shape(operands.inputs.shape))


def backward(windows: Windows, operands: Operands, output_grad: Tensor) -> Gradients:
    padded = _pad_operands(operands)
    output_shape = _get_positive_shape(windows.compute_output_shape(padded.inputs.shape))
    gradients = portable.backward(windows, padded, _resize(output_grad, output_shape))
    return Gradients(_resize(gradients.inputs, operands.inputs.shape), gradients.weights)


def unify_varying_axes[Tree](tensors: Tree) -> Tree:
    """Casts a pytree's leaves to vary over the same axes of a `shard_map`.

    The cast's gradient sums the gradient of replicated weights over the devices.
    """
    axes = frozenset().union(*map(lowering.get_varying_axes, jax.tree.leaves(tensors)))
    if not axes:
        return tensors
    return jax.tree.map(functools.partial(lowering.cast_to_varying, axes), tensors)


# Unlike `portable.pool`, this passes the mask as an argument. A traced mask in a closure leaks when
# `jax2tf` exports the gradient.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pool(windows: Windows, operands: Operands) -> Tensor:
    return forward(windows, operands)


_pool.defvjp(
    lambda windows, operands: (forward(windows, operands), operands),
    lambda windows, operands, output_grad: (Operands(*backward(windows, operands, output_grad)),),
)


def _pad_operands(operands: Operands) -> Operands:
    return Operands(_pad_tensor(operands.inputs), operands.weights, _pad_tensor(operands.mask))


def _pad_tensor(tensor: Tensor | None) -> Tensor:
    return None if tensor is None else _resize(tensor, _get_positive_shape(tensor.shape))


def _get_positive_shape(shape: Sequence[Size]) -> list[Size]:
    return [max_size(size, 1) if is_symbolic(size) else size for size in shape]


def _resize(tensor: Tensor, shape: Sequence[Size]) -> Tensor:
    if tuple(shape) == tensor.shape:
        return tensor
    padding = [(0, new - old, 0) for new, old in zip(shape, tensor.shape, strict=True)]
    return jax.lax.pad(tensor, np.zeros((), tensor.dtype), padding)
