"""The cases of the self-check: a small one for each kernel family."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ordpool_keras import oracle
from ordpool_keras.geometry import Kind, Windows
from ordpool_keras.operands import Operands


class Case(NamedTuple):
    name: str
    windows: Windows
    shape: tuple[int, ...]
    ranks: int | None = None  # By default, a weight for each value of a window.
    dtype: str = "float32"
    masked: bool = False

    def create_arrays(self) -> tuple[Operands, np.ndarray]:
        """Returns the operands and the output gradient: with many ties, exact in every dtype."""
        random, windows = np.random.default_rng(0), self.windows

        def draw_array(*shape: Any, dtype: str = self.dtype) -> np.ndarray:
            return (random.integers(-8, 9, shape) / 8).astype(dtype)

        batch, spatial, channels = windows.split_shape(self.shape)
        inputs = draw_array(*self.shape)
        output_grad = draw_array(*windows.compute_output_shape(self.shape))
        ranks = self.ranks or math.prod(windows.pool_size or spatial)
        weights = None if windows.counts else draw_array(channels, ranks, dtype="float32")
        if windows.kind is Kind.LOCATION:
            # Ascending in tie order, so that weights by position equal reversed weights by rank.
            indices = np.arange(inputs.size, dtype=inputs.dtype)
            inputs = indices.reshape(inputs.shape, order="F") / inputs.size
        mask = draw_array(batch, *spatial) > -0.7 if self.masked else None
        return Operands(inputs, weights, mask), output_grad

    def compute_expected(self, operands: Operands, output_grad: Any) -> tuple[np.ndarray, ...]:
        """Returns the oracle's output, input gradient and, if there are weights, their gradient."""
        windows, inputs, mask = self.windows, operands.inputs, operands.mask
        if windows.kind.is_k_max:
            (count,), in_order = windows.counts, windows.kind is Kind.K_MAX_IN_ORDER
            k = -count.numerator if count.smallest else count.numerator
            return oracle.k_max_pool(inputs, output_grad, k=k, preserve_order=in_order, mask=mask)
        if operands.weights is None:
            data_format = windows.data_format
            return oracle.top_k_means(inputs, output_grad, data_format=data_format, mask=mask)
        step = -1 if windows.kind is Kind.LOCATION else 1
        options = {"mask": mask, "relu": windows.relu, **windows.arguments}
        expected = oracle.ordinal_pool(inputs, operands.weights[:, ::step], output_grad, **options)
        return expected.outputs, expected.input_grad, expected.weight_grad[:, ::step]


_2X2, _GLOBAL = Windows((2, 2), (2, 2)), Windows()
_TOP_K = Windows.create_top_k(None, "channels_last")

# Enough to verify that a graph calls the kernel: one has weights, and one has a residual.
SMOKE_CASES = (
    Case("2x2", _2X2, (2, 6, 6, 32)),
    Case("masked top-k", _TOP_K, (2, 300, 20), masked=True),
)
CASES = (
    *SMOKE_CASES,
    Case("2x2 after ReLU", replace(_2X2, relu=True), (1, 7, 6, 32), dtype="float16"),
    Case("2x2 channels first", replace(_2X2, data_format="channels_first"), (2, 8, 4, 36)),
    Case("2x2 by position", replace(_2X2, kind=Kind.LOCATION), (1, 4, 6, 20)),
    Case("3x3", Windows((3, 3), (1, 1), "same"), (1, 6, 5, 20)),
    Case(
        "3x3/2", Windows((3, 3), (2, 2), "same", "channels_first"), (2, 3, 7, 8), dtype="bfloat16"
    ),
    Case("4x4", Windows((4, 4), (1, 1), "same"), (1, 6, 5, 4)),
    Case("5x5/2", Windows((5, 5), (2, 2), "same"), (1, 9, 8, 20)),
    Case("11x11", Windows((11, 11), (11, 11)), (1, 11, 11, 20)),
    Case("global", _GLOBAL, (2, 7, 7, 20)),
    Case("global with 100 weights", _GLOBAL, (1, 100, 3)),
    Case("global with 5,000 weights", _GLOBAL, (1, 5000, 2)),
    Case("masked global with 6 weights", _GLOBAL, (2, 700, 20), 6, masked=True),
    Case("long top-k", replace(_TOP_K, data_format="channels_first"), (1, 2, 20000)),
    Case("k-max", Windows.create_k_max(3, False, "channels_last"), (2, 300, 20)),
    Case(
        "k-max in order", Windows.create_k_max(-20, True, "channels_last"), (2, 90, 3), masked=True
    ),
)
