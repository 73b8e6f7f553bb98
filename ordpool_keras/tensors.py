"""Type aliases for tensors of any backend, and conversion to a tensor."""

from collections.abc import Sequence
from typing import Any

import keras

Tensor = Any
Shape = Sequence[int | None]


def as_tensor(value: Any) -> Tensor:
    """Like `keras.ops.convert_to_tensor`, but returns a symbolic tensor unchanged."""
    return value if isinstance(value, keras.KerasTensor) else keras.ops.convert_to_tensor(value)
