"""Seeded test cases that reach every CUDA kernel, and their comparison with the oracle."""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ordpool_keras import oracle
from ordpool_keras.geometry import MAX_WINDOW_SIZE, Windows

DTYPES = tuple(map(np.dtype, (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)))
FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = DTYPES
# The scratch limit is the maximum of these three and half the input's size, in bytes.
MIN_SCRATCH_LIMIT = 2**20
SCRATCH_PER_WINDOW_VALUE = 40
SCRATCH_PER_MEAN = 20
LARGE_CASES_MEMORY_BYTES = 12 * 10**9


# Distributions, from normal and uniform samples. All but the first stress the radix select.
_VALUES = {
    # Rounding leaves many ties, zeros of both signs among them.
    "tied": lambda normal, uniform: np.where(uniform < 0.6, normal.round(), normal),
    "constant": lambda normal, uniform: np.full_like(normal, -3.0),
    "mostly zero": lambda normal, uniform: normal * (uniform < 0.02),
    "clustered": lambda normal, uniform: 1000 + normal / 4000,
    "spread": lambda normal, uniform: np.sign(normal) * 2 ** (36 * uniform - 26),
    # In float32 a sum of two overflows, but no mean does.
    "near overflow": lambda normal, uniform: np.sign(normal + 1) * (2 + uniform) * 1e38,
}


class Tensors(NamedTuple):
    inputs: np.ndarray
    weights: np.ndarray | None
    mask: np.ndarray | None
    output_grad: np.ndarray


class Result(NamedTuple):
    scratch_bytes: int
    outputs: np.ndarray
    input_grad: np.ndarray
    weight_grad: np.ndarray


@dataclass(frozen=True)
class Case:
    """One forward and backward pass."""

    batch: int
    spatial: tuple[int, ...]
    channels: int
    windows: Windows
    dtype: np.dtype = FLOAT32
    k: tuple[float, ...] | None = None  # What top-k `windows` were made from.
    ranks: int | None = None
    shared: bool = False
    masked: bool = False
    non_finite: bool = False  # NaN in channel 0, infinities in channel 1.
    values: str = "tied"  # A key of `_VALUES`.
    offset: int = 0  # The tensors' misalignment, in elements.
    copies: int = 1  # The device repeats the batch, and returns the last copy's results.

    @property
    def window(self) -> int:
        return math.prod(self.windows.pool_size or self.spatial)

    @property
    def input_bytes(self) -> int:
        return self.tensors.inputs.nbytes * self.copies

    @cached_property
    def tensors(self) -> Tensors:
        random = np.random.default_rng(zlib.crc32(repr(self).encode()))
        values = random.normal(size=(self.batch, *self.spatial, self.channels))
        values = _VALUES[self.values](values, random.random(values.shape))
        if self.non_finite:
            for channel, value in ((0, np.nan), (1, np.inf), (1, -np.inf)):
                hit = random.random(values.shape[:-1]) < 0.5 / self.window
                values[..., channel][hit] = value
        mask = None
        if self.masked:
            kept = np.linspace(0, 1, self.batch).reshape(-1, *[1] * len(self.spatial))
            mask = random.random(values.shape[:-1]) < kept
            values[~mask] = np.nan
        if self.windows.channels_first:
            values = np.moveaxis(values, -1, 1)
        weights = random.normal(
            size=(1 if self.shared else self.channels, self.ranks or self.window)
        )
        output_shape: Any = self.windows.compute_output_shape(values.shape)
        output_grad = random.normal(size=output_shape)
        if self.values == "near overflow" and not self.windows.counts:
            # Keeps the exact outputs and weight gradients within the range of float32.
            weights, output_grad = weights / 32, output_grad / 8
        return Tensors(
            values.astype(self.dtype),
            None if self.windows.counts else weights.astype(np.promote_types(self.dtype, FLOAT32)),
            mask,
            output_grad.astype(self.dtype),
        )

    @cached_property
    def expected(self) -> oracle.Expected:
        inputs, weights, mask, output_grad = self.tensors
        with np.errstate(invalid="ignore"):
            if weights is None:
                layout = self.windows.data_format
                means = oracle.top_k_means(
                    inputs, output_grad, k=self.k, data_format=layout, mask=mask
                )
                return oracle.Expected(*means, np.empty((0, 0)))
            one = oracle.ordinal_pool(
                inputs,
                weights,
                output_grad,
                mask=mask,
                relu=self.windows.relu,
                **self.windows.arguments,
            )
        return one._replace(weight_grad=one.weight_grad * self.copies)

    def find_errors(self, result: Result) -> list[str]:
        """Returns a message for each difference from the oracle, or excess of scratch memory."""
        actual, expected = oracle.Expected(*result[1:]), self.expected
        errors = []
        if self.non_finite:
            expects_nan, has_nan = (np.isnan(r.weight_grad[:1]).any() for r in (expected, actual))
            if expects_nan and not has_nan:
                errors.append("a NaN does not reach the weight gradient")
            actual, expected = map(self._select_defined, (actual, expected))
        for name, values, reference in zip(expected._fields, actual, expected, strict=True):
            if count := _count_mismatches(values, reference):
                errors.append(
                    f"{count} of {reference.size} values of {name} differ from the oracle"
                )
        one_window = SCRATCH_PER_WINDOW_VALUE * max(self.window, self.ranks or 0)
        means = (
            SCRATCH_PER_MEAN * self.batch * self.copies * self.channels * len(self.windows.counts)
        )
        if result.scratch_bytes > max(self.input_bytes / 2, MIN_SCRATCH_LIMIT, one_window, means):
            errors.append(
                f"{result.scratch_bytes} bytes of scratch for {self.input_bytes} of input"
            )
        return errors

    def _select_defined(self, result: oracle.Expected) -> oracle.Expected:
        """NaN has no rank, and the oracle's running sums cannot carry an infinity."""
        input_grad = np.delete(result.input_grad, 0, 1 if self.windows.channels_first else -1)
        return oracle.Expected(result.outputs, input_grad, result.weight_grad[2:])


def _count_mismatches(actual: np.ndarray, expected: np.ndarray) -> int:
    """Allows for sums in float32 or float64, and for one rounding to the result's type."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    absolute_tolerance = scale * (1e-10 if actual.dtype == FLOAT64 else 2e-5)
    relative_tolerance = float(ml_dtypes.finfo(actual.dtype).eps) / 2
    close = np.isclose(
        actual.astype(FLOAT64), expected, relative_tolerance, absolute_tolerance, equal_nan=True
    )
    return int(np.count_nonzero(~close))


def _make_windows(
    pool_size: tuple[int, ...], strides: Any = None, padding: str = "valid"
) -> Windows:
    return Windows.create_sliding(len(pool_size), pool_size, strides, padding, "channels_last")


def _make_padded_windows(
    window: int, stride: int, before: int, after: int, rank: int = 2
) -> Windows:
    return Windows((window,) * rank, (stride,) * rank, ((before, after),) * rank)


def _with_channels_first(case: Case) -> Case:
    return replace(case, windows=replace(case.windows, data_format="channels_first"))


def _with_relu(case: Case) -> Case:
    return replace(case, windows=replace(case.windows, relu=True))


def _with_top_k(case: Case, k: tuple[float, ...] | None = None) -> Case:
    return replace(case, k=k, windows=Windows.create_top_k(k, case.windows.data_format), ranks=None)


def _with_every_dtype(*cases: Case) -> list[Case]:
    return [replace(case, dtype=dtype) for case in cases for dtype in DTYPES]


def make_variant_cases() -> list[Case]:
    """Every compiled variant of every kernel."""
    shapes = [
        ((16,), _make_windows((2,))),
        ((7,), _make_windows((2,))),
        ((5,), _make_windows((2,), 1)),
        ((13,), _make_windows((3,), 2, "same")),
        ((9,), _make_windows((3,), 1, "same")),
        ((4, 8), _make_windows((2, 2))),
        ((5, 7), _make_windows((2, 2), 2, "same")),
        ((4, 5), _make_windows((2, 2), 1, "same")),
        ((6, 7), _make_windows((3, 3), 2, "same")),
        ((4, 5), _make_windows((3, 3), 1, "same")),
        ((3, 4, 5), _make_windows((2, 2, 2))),
        ((6, 7), _make_windows((5, 5), 2, "same")),
        ((6, 5), _make_windows((5, 5), 1, "same")),
        ((7, 8), _make_windows((6, 6), 6, "same")),
        ((5, 6), _make_windows((4, 4), 2, "same")),
        ((9, 8), _make_windows((8, 8), 7, "same")),
    ]
    packed = [Case(2, spatial, 8, windows, non_finite=True) for spatial, windows in shapes]
    odd = [replace(_with_channels_first(case), channels=3) for case in packed]
    sliding = [*packed, *odd, Case(1, (150,), 3, _make_windows((70,)), non_finite=True)]
    planes = Case(3, (19, 23), 3, Windows(), masked=True, non_finite=True)
    small_planes = Case(3, (7, 7), 5, Windows(), non_finite=True)
    return _with_every_dtype(
        *sliding,
        *map(_with_relu, sliding),
        _with_relu(Case(1, (2100,), 1, _make_windows((2100,)))),
        small_planes,
        _with_top_k(small_planes),
        _with_top_k(small_planes, (-2, 0.3)),
        planes,
        replace(planes, ranks=3),
        replace(planes, ranks=16),
        _with_top_k(planes),
        _with_channels_first(_with_top_k(planes, (1, -1, 0.1, -0.25, 8, 8, 1000))),
        # Several blocks share these planes.
        _with_top_k(Case(1, (70, 65), 9, Windows(), non_finite=True)),
        _with_channels_first(Case(3, (70, 65), 1, Windows(), masked=True)),
    )


def _make_selection_cases() -> list[Case]:
    """Thresholds among tied or clustered values, in planes of one block and of several."""
    short, long = Case(2, (300,), 5, Windows()), Case(1, (4200,), 9, Windows())
    distributions = [
        replace(case, values=values, dtype=dtype)
        for values, dtype in zip(
            _VALUES, (FLOAT16, FLOAT64, BFLOAT16, FLOAT32, FLOAT32, FLOAT32), strict=True
        )
        for plane in (short, long)
        for case in (_with_top_k(plane, (1, -1, 0.37)), replace(plane, ranks=16))
    ]
    return [
        *distributions,
        _with_top_k(Case(2, (7, 7), 3, Windows(), BFLOAT16, values="near overflow")),
        _with_top_k(Case(5, (3,), 2, Windows(), masked=True)),
        _with_top_k(Case(2, (0,), 3, Windows())),
        _with_top_k(Case(3, (40,), 3, Windows(), masked=True), tuple(range(-20, 20, 3)) * 3),
        _with_top_k(Case(3, (9, 11, 13), 40, Windows(), masked=True), (-0.5, 1.0, -1.0)),
        _with_channels_first(_with_top_k(Case(3, (9000,), 3, Windows(), masked=True))),
        _with_top_k(Case(1, (300_000,), 1, Windows(), values="clustered")),
        Case(40, (90,), 1, Windows(), ranks=5, masked=True, shared=True),
        Case(2, (70,), 3, Windows(), ranks=1),
        Case(2, (256,), 16, Windows(), FLOAT16, ranks=16, copies=3),
    ]


def make_edge_cases() -> list[Case]:
    """Empty and misaligned tensors, looping blocks, and scratch memory that has to be reused."""
    two, three = _make_windows((2, 2)), _make_windows((3, 3), 1, "same")
    return [
        Case(0, (4, 4), 3, two),
        Case(0, (4, 4), 3, Windows(), shared=True),
        Case(2, (0, 4), 3, Windows(), ranks=4),
        Case(2, (1, 1), 4, three),
        Case(2, (1, 1), 4, _make_windows((3, 3), 2, "same")),
        Case(2, (8, 10), 4, _make_windows((3, 3), 2)),
        Case(2, (4, 8), 8, two, FLOAT16, offset=1),
        Case(2, (4, 8), 8, three, offset=2),
        _with_channels_first(Case(2, (4, 8), 2, two, offset=2)),
        Case(2, (5, 8), 1, two, copies=300),
        Case(2, (5, 8), 1, _make_windows((2, 2), (1, 2))),
        Case(2, (5, 5), 300, two, shared=True, copies=9),
        Case(2, (5, 5), 132, _make_windows((3, 3), 2, "same"), copies=5),
        Case(2, (4, 4), 3, Windows(), copies=400),
        Case(1, (3, 3), 3300, three, shared=True),
        Case(2, (6,), 5, _make_windows((3,)), ranks=70_000),
        Case(2, (6,), 5, _make_windows((3,)), ranks=70_000, shared=True),
        Case(1, (32, 64), 2, Windows()),
        Case(1, (64, 64), 2, Windows()),
        Case(1, (17, 17, 17), 13, Windows(), ranks=17, shared=True),
        Case(1, (9, 9), 2, _make_windows((8, 8), 1, "same")),
        *(
            Case(1, (size, 10), 2, _make_windows((5, 5), stride, "same"))
            for size in range(1, 6)
            for stride in (1, 2)
        ),
        Case(1, (9, 12), 2, _make_windows((5, 5), 2)),
        *(
            Case(1, spatial, 4, _make_padded_windows(*arguments, rank=len(spatial)))
            for arguments in [(2, 2, 1, 1), (3, 2, 1, 1), (3, 1, 1, 2), (3, 2, 1, 2), (5, 2, 2, 3)]
            for spatial in [(6,), (6, 8), (1, 2), (2, 3, 4)]
        ),
        Case(1, (9, 10), 2, _make_padded_windows(8, 1, 4, 4)),
        *_make_selection_cases(),
        Case(1, (20_000,), 3, Windows(), non_finite=True),
        Case(3, (30_000,), 1, Windows(), FLOAT64, masked=True),
        Case(7, (4100,), 2, Windows()),
        Case(1, (4300,), 1, _make_windows((4200,), 4000, "same"), FLOAT16),
    ]


def make_random_cases(count: int, seed: int = 0) -> list[Case]:
    return list(itertools.islice(_generate_random_cases(np.random.default_rng(seed)), count))


def _generate_random_cases(random: np.random.Generator) -> Iterator[Case]:
    while True:
        rank = int(random.integers(1, 4))
        longest = (24, 9, 5)[rank - 1]
        spatial = tuple(random.integers(1, longest + 1, rank).tolist())
        window = tuple(random.integers(1, random.integers(2, longest + 1), rank, endpoint=True))
        padding = "same" if np.greater(window, spatial).any() or random.random() < 0.4 else "valid"
        strides = window if random.random() < 0.3 else random.integers(1, 5, rank)
        is_global = random.random() < 0.35
        if is_global and random.random() < 0.5:
            spatial = (*spatial[1:], int(random.integers(1, 300 // rank**2)))
        case = Case(
            batch=int(random.integers(1, 4)),
            spatial=spatial,
            channels=int(random.choice([1, 2, 3, 4, 8, 17])),
            windows=Windows() if is_global else _make_windows(window, strides, padding),
            dtype=DTYPES[random.integers(len(DTYPES))],
            ranks=int(random.integers(1, 13)) if random.random() < 0.3 else None,
            shared=random.random() < 0.3,
            masked=is_global and random.random() < 0.5,
            offset=int(random.random() < 0.15),
        )
        if padding == "same" and not is_global and random.random() < 0.5:
            sizes = [int(size) for size in window]
            pads = tuple((size // 2, int(random.integers((size - 1) // 2, size))) for size in sizes)
            case = replace(case, windows=replace(case.windows, padding=pads))
        if random.random() < 0.4:
            count, percent, smallest, entries = random.integers(
                [1, 1, 1, 0], [30, 100, 9, 5]
            ).tolist()
            k = (count, percent / -100, -smallest, 0.5)[:entries] or None
            case = _with_top_k(case, k) if is_global else _with_relu(case)
        yield _with_channels_first(case) if random.random() < 0.4 else case


def make_large_cases() -> list[Case]:
    """The largest window, and tensors of over 2^31 elements."""

    def repeat_past_32_bits(case: Case) -> Case:
        copies = 2**31 // case.tensors.inputs.size + 2
        return replace(case, dtype=FLOAT16, copies=copies)

    return [
        Case(1, (512, 512), 4, Windows()),
        Case(1, (MAX_WINDOW_SIZE,), 1, Windows()),
        Case(3, (MAX_WINDOW_SIZE,), 1, Windows(), BFLOAT16, ranks=16, masked=True),
        _with_top_k(Case(1, (MAX_WINDOW_SIZE,), 2, Windows())),
        repeat_past_32_bits(_with_top_k(Case(1, (128, 128), 64, Windows()))),
        repeat_past_32_bits(Case(1, (16, 16), 64, _make_windows((5, 5), 2, "same"))),
        repeat_past_32_bits(Case(1, (17, 17), 64, _make_windows((2, 2)))),
        repeat_past_32_bits(Case(1, (16, 16), 64, _make_windows((3, 3), 2, "same"))),
        repeat_past_32_bits(_with_channels_first(Case(1, (16, 16), 64, _make_windows((2, 2))))),
        repeat_past_32_bits(Case(1, (16, 16), 64, _make_windows((4, 4), 3, "same"))),
        repeat_past_32_bits(Case(1, (7, 7), 512, Windows())),
        repeat_past_32_bits(Case(1, (128, 128), 64, Windows())),
    ]
