"""A model with every form of the portable path, non-finite inputs, and the oracle's results."""

import functools
from typing import NamedTuple

import keras
import numpy as np

import ordpool_keras as opk
from ordpool_keras import oracle
from tests.support import draw_tied_values, to_numpy

LOWEST = np.finfo("float32").min
# The values in the last two channels of each sample. The mask is derived from the first channel.
VALUE_SETS = [
    [0.0, -0.0],
    [0.0, -0.0, 1, -1],
    [np.inf, 1, 2, 3, 4, 5],
    [-np.inf, 1, 2, 3, 4, 5],
    [-np.inf, LOWEST],
    [-np.inf, LOWEST, 1],
    [LOWEST, 1, 2, 3],
    [np.inf, -np.inf, 1, 2, 3, 4, 5, 6],
    [-np.inf],
    [np.inf],
]
NAN_SAMPLE_COUNT = 4
BATCH_SIZE = len(VALUE_SETS) + NAN_SAMPLE_COUNT + 1


def initialize_same_sign_rows(shape, dtype=None):
    """Returns rows that neither cancel an infinity nor overflow with the lowest float."""
    rows = np.random.default_rng(0).uniform(0.5, 1, shape) * 0.9 / shape[1]
    return (rows * [[1], [1], [-1]]).astype("float32")


class Case(NamedTuple):
    name: str
    spatial: tuple
    arguments: dict
    masked: bool = False

    @property
    def family(self):
        return "sliding" if "pool_size" in self.arguments else "global"

    def build_layer(self):
        has_weights = "Ordinal" in self.name or "Location" in self.name
        weights = {"weights_initializer": initialize_same_sign_rows} if has_weights else {}
        return getattr(opk.layers, self.name)(**weights | self.arguments)

    def make_inputs(self):
        random = np.random.default_rng(1)
        x = draw_tied_values((BATCH_SIZE, *self.spatial, 3))
        for sample, values in zip(x, VALUE_SETS, strict=False):
            sample[..., 1:] = random.choice(values, (*self.spatial, 2))
        with_nan = x.reshape(len(x), -1, 3)[len(VALUE_SETS) : -1]
        indices = np.linspace(0, with_nan.shape[1] - 1, 2 * NAN_SAMPLE_COUNT).astype(int)
        with_nan[np.arange(NAN_SAMPLE_COUNT)[:, None], indices.reshape(-1, 2), [1, 2]] = np.nan
        if "TopK" in self.name:  # Rounding would take a mean of lowest floats to -inf.
            rows = x.reshape(len(x), -1, 3)
            rows[(rows == LOWEST) & (np.cumsum(rows == LOWEST, axis=1) > 1)] = -np.inf
        x[-1] = [0, np.nan, np.inf]  # Under a mask, an empty sample.
        return x

    def apply(self, layer, x):
        return layer(x, mask=x[..., 0] > 0.0) if self.masked else layer(x)

    def compute_expected(self, layer):
        """Returns the outputs, and the gradient of their sum. Location pooling has no oracle."""
        x = self.make_inputs()
        options = {"mask": x[..., 0] > 0} if self.masked else {}
        if "Location" in self.name:
            return to_numpy(layer(x)), None
        if "KMax" in self.name:
            return oracle.k_max_pool(x, **self.arguments | options)
        with np.errstate(invalid="ignore"):
            if "TopK" in self.name:  # The learned case is max pooling.
                k = [1] if "merge" in self.arguments else self.arguments.get("k")
                y, dx = oracle.top_k_means(x, k=k, **options)
                return y.reshape(len(x), -1), dx
            options |= {} if "Global" in self.name else layer.windows.arguments
            return oracle.ordinal_pool(x, to_numpy(layer.effective_weights), **options)[:2]

    def __str__(self):
        return f"{self.name} {self.arguments} masked={self.masked}"


def pad_same(pool_size, strides):
    return {"pool_size": pool_size, "strides": strides, "padding": "same"}


# Forms that differ from the other cases in TensorFlow graphs only.
GRAPH_CASES = [
    Case("OrdinalPooling1D", (11,), pad_same(3, 1)),
    Case("OrdinalPooling2D", (7, 6), {"pool_size": 2, "weights_initializer": "min"}),
    Case("OrdinalPooling2D", (6, 6), {"pool_size": 3, "weights_initializer": "median"}),
    Case("OrdinalPooling2D", (5, 4), pad_same((5, 2), 2)),
    Case("OrdinalPooling3D", (5, 4, 5), pad_same((2, 1, 2), (1, 2, 3))),
]
CASES = [
    *(GRAPH_CASES if keras.backend.backend() == "tensorflow" else []),
    Case("OrdinalPooling2D", (6, 4), {"pool_size": 2}),
    Case("OrdinalPooling2D", (7, 6), pad_same(3, 2)),
    Case("OrdinalPooling1D", (60,), pad_same(50, 9)),
    Case("LocationPooling2D", (7, 6), pad_same((3, 2), 2)),
    Case("GlobalOrdinalPooling3D", (2, 3, 2), {"num_ranks": 12}),
    Case("GlobalOrdinalPooling1D", (19,), {"num_ranks": 4}),
    Case("GlobalOrdinalPooling2D", (4, 3), {"num_ranks": 16}, masked=True),
    Case("GlobalTopKPooling2D", (4, 3), {"k": [-2, 1, 0.3, 1.0]}),
    Case("GlobalTopKPooling1D", (11,), {"k": [-0.4, 3]}, masked=True),
    Case("GlobalTopKPooling3D", (2, 3, 2), {}, masked=True),
    Case(
        "GlobalTopKPooling1D",
        (5,),
        {"k": [1, 1.0], "merge": "learned", "weights_initializer": "max"},
    ),
    Case("KMaxPooling1D", (7,), {"k": -3}),
    Case("KMaxPooling1D", (9,), {"k": 4, "preserve_order": True}, masked=True),
]


def build_inputs(cases, sizes):
    """`sizes` is "known", "unknown batch" or "unknown". The last includes the spatial sizes."""
    return [
        keras.Input(
            (*(None if sizes == "unknown" else size for size in case.spatial), 3),
            BATCH_SIZE if sizes == "known" else None,
            name=f"input_{index}",
        )
        for index, case in enumerate(cases)
    ]


class EdgeModel(NamedTuple):
    cases: list
    model: keras.Model
    inputs: list
    outputs: tuple
    input_grads: tuple

    def assert_equal(self, actual, expected, skipped_samples=()):
        """Names every case that differs."""
        errors = []
        for case, a, b in zip(self.cases, map(to_numpy, actual), expected, strict=True):
            if b is None:
                continue
            assert a.shape == b.shape, case
            differs = ~np.isclose(a, b, rtol=2e-5, atol=2e-5, equal_nan=True).reshape(len(b), -1)
            if samples := set(np.flatnonzero(differs.any(axis=1)).tolist()) - set(skipped_samples):
                errors.append(f"{case}: samples {sorted(samples)}")
        assert not errors, "\n".join(errors)


@functools.cache
def build_edge_model(sizes, family=None):
    cases = [case for case in CASES if family in (None, case.family)]
    layers, inputs = [case.build_layer() for case in cases], build_inputs(cases, sizes)
    model = keras.Model(inputs, list(map(Case.apply, cases, layers, inputs)))
    expected = zip(*map(Case.compute_expected, cases, layers), strict=True)
    return EdgeModel(cases, model, [case.make_inputs() for case in cases], *expected)
