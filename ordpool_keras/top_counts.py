"""The `k` of top-k pooling: validated, and as integers, so that all implementations agree."""

import enum
from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

K = int | float | Sequence[int | float] | None

# The maximum number of values in a window, weights in a row, or counts.
# Mirrors core/geometry.h.
MAX_WINDOW_SIZE = 2**22


class Rule(enum.IntEnum):
    """How many of a sample's `n` valid values enter a mean, for `q = numerator / denominator`."""

    FIXED = 0  # min(q, n)
    FRACTION = 1  # max(1, q * n), where the last value has a fractional weight
    POWER = 2  # round(n ** q), where q is in thirds


class TopCount(NamedTuple):
    """One entry of `k`. `smallest` selects the smallest values instead of the largest."""

    rule: Rule
    numerator: int
    denominator: int = 1
    smallest: bool = False


def parse_k(k: K) -> tuple[TopCount, ...]:
    if k is None:
        return tuple(TopCount(Rule.POWER, thirds, 3) for thirds in range(4))
    counts = tuple(map(_parse_entry, list_entries(k)))
    if not counts or None in counts:
        raise ValueError(
            "`k` must be None, or one or more of: a non-zero integer (a number of values) and a "
            f"non-zero float from -1 to 1 (a fraction of them). Received: k={k!r}"
        )
    return tuple(filter(None, counts))


def list_entries(k: Any) -> list[Any]:
    """Returns `k` as a list of Python numbers."""
    listed = k.tolist() if isinstance(k, np.ndarray) else k
    listed = listed if isinstance(listed, Sequence) else [listed]
    return [entry.item() if isinstance(entry, np.generic) else entry for entry in listed]


def _parse_entry(entry: Any) -> TopCount | None:
    if isinstance(entry, bool) or not isinstance(entry, Real) or entry == 0:
        return None
    if isinstance(entry, Integral):
        return TopCount(Rule.FIXED, min(abs(int(entry)), MAX_WINDOW_SIZE), 1, entry < 0)
    if not abs(float(entry)) <= 1:
        return None
    # As 1/10, the fraction 0.1 of 30 values is exactly 3, and excludes the fourth value.
    fraction = Fraction(abs(float(entry))).limit_denominator(MAX_WINDOW_SIZE)
    return TopCount(Rule.FRACTION, fraction.numerator, fraction.denominator, entry < 0)
