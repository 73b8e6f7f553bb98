"""Exact counts in int32: JAX has no int64, and an int8 conversion would quantize floats.

Counts are Python integers or tensors.
"""

import bisect
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from ordpool_keras.sizes import are_known, max_size, min_size
from ordpool_keras.top_counts import Rule, TopCount

# Entry `i` is the smallest integer whose cube root rounds to `i + 1`.
_CUBE_ROOT_THRESHOLDS = [(2 * root + 1) ** 3 // 8 + 1 for root in range(256)]
_MAX_SHORT_FACTOR = 256  # Its product with a count fits in int32.


class Selection(NamedTuple):
    """The values in a mean: `whole` of them, and `remainder / denominator` of the next."""

    whole: Any
    remainder: Any = 0
    denominator: int = 1

    @property
    def rank_count(self) -> Any:
        return self.whole + min_size(self.remainder, 1)


def resolve_count(count: TopCount, size: Any) -> Selection:
    """Returns the values that `count` selects from `size` valid values."""
    if count.rule is Rule.FIXED:
        return Selection(min_size(size, count.numerator))
    if count.numerator in (0, count.denominator):
        return Selection(size if count.numerator else min_size(size, 1))
    if count.rule is Rule.POWER:
        return Selection((_round_cube_root, _round_two_thirds_power)[count.numerator - 1](size))
    whole, remainder = divmod_product(size, count.numerator, count.denominator)
    has_whole = min_size(whole, 1)
    return Selection(max_size(whole, min_size(size, 1)), remainder * has_whole, count.denominator)


def divmod_product(a: Any, b: Any, divisor: Any) -> tuple[Any, Any]:
    """`divmod(a * b, divisor)` for operands up to 2**22."""
    if isinstance(b, int | np.ndarray) and np.all(b <= _MAX_SHORT_FACTOR):
        return _divmod(a * b, divisor)
    quotient = remainder = 0
    for unit in (2**16, 2**8, 1):  # Long multiplication, one byte of `a` at a time.
        byte, a = _divmod(a, unit)
        digit, remainder = _divmod(remainder * 256 + byte * b, divisor)
        quotient = quotient * 256 + digit
    return quotient, remainder


def _divmod(dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """`divmod` for non-negative operands."""
    if keras.backend.backend() == "jax" and (ops.is_tensor(dividend) or ops.is_tensor(divisor)):
        import jax  # The operators use `rem`, which jax2onnx rejects for unknown sizes.

        quotient = jax.lax.div(*(ops.convert_to_tensor(x, "int32") for x in (dividend, divisor)))
    else:
        quotient = dividend // divisor
    return quotient, dividend - quotient * divisor


def _round_cube_root(size: Any) -> Any:
    if are_known(size):
        return bisect.bisect_right(_CUBE_ROOT_THRESHOLDS, size)
    thresholds = ops.convert_to_tensor(_CUBE_ROOT_THRESHOLDS, "int32")
    return ops.sum(ops.cast(ops.expand_dims(size, -1) >= thresholds, "int32"), axis=-1)


def _round_two_thirds_power(size: Any) -> Any:
    """`round(size ** (2 / 3))`. One Newton step finds that or one less, and a test decides."""
    cube_root = max_size(_round_cube_root(size), 1)
    root = max_size(_divmod(2 * size + cube_root * cube_root * cube_root, 3 * cube_root)[0], 1)
    quotient, remainder = divmod_product(size, size, root)
    # size ** 2 > (root + 1/2) ** 3, less root ** 3 + root ** 2 on both sides to stay within int32.
    excess = (
        (quotient - root * (root + 1)) * root + remainder - _divmod(root * (2 * root + 3), 4)[0]
    )
    return min_size(root + min_size(max_size(excess, 0), 1), size)
