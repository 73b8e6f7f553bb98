"""The tensors of a pooling operation, and the interface of the code that pools them."""

from typing import NamedTuple, Protocol

from ordpool_keras.geometry import Windows
from ordpool_keras.tensors import Tensor


class Operands(NamedTuple):
    inputs: Tensor
    weights: Tensor | None = None  # (channels or 1, ranks). None for top-k means and k-max.
    mask: Tensor | None = None  # (batch, *spatial), true at valid positions. Global pooling only.


class Gradients(NamedTuple):
    inputs: Tensor
    weights: Tensor | None


class Implementation(Protocol):
    """The kernel or the portable path. Both methods are differentiable.

    `operands` have been checked: the weights have the accumulation dtype, and the mask is boolean.
    """

    def pool(self, windows: Windows, operands: Operands) -> Tensor: ...

    def backward(self, windows: Windows, operands: Operands, output_grad: Tensor) -> Gradients: ...
