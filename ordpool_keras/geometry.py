"""The geometry of a pooling operation: its validated arguments and its output shape."""

import enum
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import keras

from ordpool_keras import top_counts
from ordpool_keras.sizes import is_symbolic, max_size
from ordpool_keras.tensors import Shape
from ordpool_keras.top_counts import MAX_WINDOW_SIZE, Rule, TopCount

# Rows of up to this many weights are initialized and trained as the paper's four are.
SMALL_WINDOW_SIZE = 9
_SAME_PADDING, _RELU, _EXPLICIT_PADDING = 1, 2, 4  # The option bits of a spec.


class Kind(enum.IntEnum):
    """The reduction of a window's values."""

    ORDINAL = 0  # A weighted sum by rank.
    LOCATION = 1  # A weighted sum by position, with no sort.
    TOP_K_MEANS = 2  # Global only, and without weights: a mean for each of `Windows.counts`.
    K_MAX = 3  # Global 1D only, and without weights: the values of one fixed count, by rank.
    K_MAX_IN_ORDER = 4  # The same values, by position.

    @property
    def is_k_max(self) -> bool:
        return self in (Kind.K_MAX, Kind.K_MAX_IN_ORDER)


@dataclass(frozen=True)
class Windows:
    """The windows of one pooling operation. An empty `pool_size` means global pooling."""

    pool_size: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    padding: str | tuple[tuple[int, int], ...] = "valid"  # Or (before, after) for each axis.
    data_format: str = "channels_last"
    kind: Kind = Kind.ORDINAL
    relu: bool = False  # Sliding windows only: pools `relu(inputs)`.
    counts: tuple[TopCount, ...] = ()
    # The serialized form, which `ordpool_read_spec` reads and saved models store.
    spec: tuple[int, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        options = _SAME_PADDING * (self.padding == "same") + _RELU * self.relu
        padding = [] if isinstance(self.padding, str) else [*zip(*self.padding, strict=True)]
        options += _EXPLICIT_PADDING * bool(padding)
        sizes = itertools.chain(self.pool_size, self.strides, *padding, *self.counts)
        spec = tuple(map(operator.index, (int(self.channels_first), options, self.kind, *sizes)))
        object.__setattr__(self, "spec", spec)

    @classmethod
    def create_sliding(
        cls,
        rank: int,
        pool_size: int | Sequence[int],
        strides: int | Sequence[int] | None,
        padding: str,
        data_format: str | None,
    ) -> Self:
        """Validates and normalizes the arguments of Keras' pooling layers."""
        window = _normalize_tuple(pool_size, rank, "pool_size")
        # `torch.compile` cannot format a symbolic `pool_size`, so only an error does that.
        if (size := math.prod(window)) > MAX_WINDOW_SIZE:
            check_window_size(size, f"pool_size={pool_size!r}")
        if str(padding).lower() not in ("valid", "same"):
            raise ValueError(f"`padding` must be 'valid' or 'same'. Received: padding={padding!r}")
        strides = window if strides is None else _normalize_tuple(strides, rank, "strides")
        return cls(window, strides, padding.lower(), _normalize_data_format(data_format))

    @classmethod
    def create_global(cls, data_format: str | None) -> Self:
        return cls(data_format=_normalize_data_format(data_format))

    @classmethod
    def create_top_k(cls, k: top_counts.K, data_format: str | None) -> Self:
        counts = top_counts.parse_k(k)
        return cls(
            data_format=_normalize_data_format(data_format), kind=Kind.TOP_K_MEANS, counts=counts
        )

    @classmethod
    def create_k_max(cls, k: int, preserve_order: bool, data_format: str | None) -> Self:
        if not (
            isinstance(k, Integral) and not isinstance(k, bool) and 0 < abs(k) <= MAX_WINDOW_SIZE
        ):
            raise ValueError(
                f"`k` must be a non-zero integer of magnitude at most {MAX_WINDOW_SIZE:,}. "
                f"Received: k={k!r}"
            )
        kind = Kind.K_MAX_IN_ORDER if preserve_order else Kind.K_MAX
        return cls(
            data_format=_normalize_data_format(data_format), kind=kind, counts=top_counts.parse_k(k)
        )

    @classmethod
    def from_spec(cls, spec: Sequence[int]) -> Self:
        channels_first, options, kind, *sizes = spec
        data_format = "channels_first" if channels_first else "channels_last"
        if kind not in (Kind.ORDINAL, Kind.LOCATION):
            fields = (sizes[start : start + 4] for start in range(0, len(sizes), 4))
            counts = tuple(TopCount(Rule(rule), n, d, bool(end)) for rule, n, d, end in fields)
            return cls(data_format=data_format, kind=Kind(kind), counts=counts)
        rank = len(sizes) // (4 if options & _EXPLICIT_PADDING else 2)
        window, strides, before, after = (tuple(sizes[i * rank : (i + 1) * rank]) for i in range(4))
        named_padding = "same" if options & _SAME_PADDING else "valid"
        padding = tuple(zip(before, after, strict=True)) or named_padding
        return cls(window, strides, padding, data_format, Kind(kind), bool(options & _RELU))

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments of Keras' pooling layers and functions."""
        names = ("pool_size", "strides", "padding", "data_format")
        return {name: getattr(self, name) for name in names}

    @property
    def channels_first(self) -> bool:
        return self.data_format == "channels_first"

    @property
    def is_global(self) -> bool:
        return not self.pool_size

    def split_shape(self, shape: Sequence[Any]) -> tuple[Any, tuple[Any, ...], Any]:
        """Returns the batch size, the spatial sizes and the channel count."""
        if self.channels_first:
            return shape[0], tuple(shape[2:]), shape[1]
        return shape[0], tuple(shape[1:-1]), shape[-1]

    def join_shape(self, batch: Any, spatial: Sequence[Any], channels: Any) -> tuple[Any, ...]:
        return (batch, channels, *spatial) if self.channels_first else (batch, *spatial, channels)

    def count_windows(self, axis: int, size: Any) -> Any:
        """Returns the number of windows along a spatial axis. `size` may be a scalar tensor."""
        extent = 1 if self.padding == "same" else self.pool_size[axis]
        extent -= 0 if isinstance(self.padding, str) else sum(self.padding[axis])
        count = (size - extent) // self.strides[axis] + 1
        return max_size(count, 0) if is_symbolic(count) else count  # A shape must be non-negative.

    def compute_output_shape(self, input_shape: Shape) -> tuple[int | None, ...]:
        """Raises `ValueError` if no window fits. Global pooling drops the spatial axes."""
        batch, spatial, channels = self.split_shape(input_shape)
        known = {axis: size for axis, size in enumerate(spatial) if isinstance(size, int)}
        if self.is_global:
            # Formatting the shape specializes `torch.compile` to it, so only an error does that.
            if (positions := math.prod([*known.values()])) > MAX_WINDOW_SIZE:
                check_window_size(positions, f"inputs.shape={tuple(input_shape)}")
            if self.kind.is_k_max:
                return batch, self.counts[0].numerator, channels
            return (batch, len(self.counts), channels) if self.counts else (batch, channels)
        if any(self.count_windows(axis, size) < 1 for axis, size in known.items()):
            raise ValueError(
                f"No window of pool_size={self.pool_size} fits the spatial size {spatial} with "
                f"padding={self.padding!r}. Received: inputs.shape={tuple(input_shape)}"
            )
        counts = [
            None if s is None else self.count_windows(axis, s) for axis, s in enumerate(spatial)
        ]
        return self.join_shape(batch, counts, channels)


def check_window_size(size: int, received: str) -> None:
    if size > MAX_WINDOW_SIZE:
        raise ValueError(
            f"A window may hold at most {MAX_WINDOW_SIZE:,} values, not {size:,}. "
            f"Received: {received}"
        )


def is_positive_int(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _normalize_tuple(value: Any, rank: int, name: str) -> tuple[int, ...]:
    values = tuple(value) if hasattr(value, "__len__") else (value,) * rank
    if len(values) != rank or not all(map(is_positive_int, values)):
        raise ValueError(
            f"`{name}` must be a positive integer or a tuple of {rank}. Received: {name}={value!r}"
        )
    return tuple(map(operator.index, values))


def _normalize_data_format(value: str | None) -> str:
    name = keras.config.image_data_format() if value is None else str(value).lower()
    if name not in ("channels_last", "channels_first"):
        raise ValueError(
            "`data_format` must be 'channels_last' or 'channels_first'. "
            f"Received: data_format={value!r}"
        )
    return name
