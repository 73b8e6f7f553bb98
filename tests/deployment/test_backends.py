"""A `.keras` file moves from the backend under test to the others.

Those run in this environment, or in that of the interpreter named by ORDPOOL_OTHER_PYTHON.
"""

import importlib.util
import os
import sys

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from tests.pooling.layer_specs import LAYER_SPECS, build_all_layers_model
from tests.support import draw_tied_values, run_python

LOAD = """
    import keras, numpy as np, ordpool_keras
    model = keras.saving.load_model("model.keras")
    np.save("y.npy", model.predict(list(np.load("x.npz").values()), verbose=0))
"""


@pytest.mark.integration
@pytest.mark.parametrize(
    "backend", sorted({"tensorflow", "jax", "torch"} - {keras.backend.backend()})
)
def test_a_file_moves_between_backends(backend, tmp_path):
    python = (
        sys.executable
        if importlib.util.find_spec(backend)
        else os.environ.get("ORDPOOL_OTHER_PYTHON")
    )
    if not python:
        pytest.skip(f"needs {backend}")
    pooling = build_all_layers_model(known_sizes=True)
    branches = [keras.layers.Dense(4)(keras.layers.Flatten()(y)) for y in pooling.outputs]
    model = opk.models.GuideBPModel(pooling.inputs, branches, "strong")
    model.save(tmp_path / "model.keras")
    x = [draw_tied_values((2, *spec.spatial, 3)) for spec in LAYER_SPECS]
    np.savez(tmp_path / "x.npz", *x)
    run_python(LOAD, python=python, cwd=tmp_path, KERAS_BACKEND=backend)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), model.predict(x, verbose=0), atol=1e-5)
