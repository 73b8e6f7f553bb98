"""Tensor sizes that may be unknown while tracing.

A size is a Python integer, a scalar tensor (TensorFlow graphs, TorchScript) or a symbolic dimension
(`jax.export`, `torch.export`). A symbolic dimension supports only the arithmetic that its framework
can reason about, and a tensor that is computed from one cannot be used in a shape.
"""

from typing import Any

import keras
from keras import ops

Size = Any


def are_known(*sizes: Size) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_symbolic(size: Size) -> bool:
    return not (are_known(size) or ops.is_tensor(size))


def to_operand(size: Size) -> Size:
    """Returns `size` as a Python integer or an int32 tensor, which every op accepts."""
    if is_symbolic(size):  # `convert_to_tensor` would specialize it under `torch.export`.
        return ops.zeros((), "int32") + size
    return size if are_known(size) else ops.cast(size, "int32")


def min_size(first: Size, second: Size) -> Size:
    if are_known(first, second):
        return min(first, second)
    if ops.is_tensor(first) or ops.is_tensor(second):
        return ops.minimum(first, second)
    return _get_symbolic_min_and_max()[0](first, second)


def max_size(first: Size, second: Size) -> Size:
    if are_known(first, second):
        return max(first, second)
    if ops.is_tensor(first) or ops.is_tensor(second):
        return ops.maximum(first, second)
    return _get_symbolic_min_and_max()[1](first, second)


def _get_symbolic_min_and_max() -> tuple[Any, Any]:
    if keras.backend.backend() == "jax":
        import jax

        return jax.core.min_dim, jax.core.max_dim
    import torch

    return torch.sym_min, torch.sym_max
