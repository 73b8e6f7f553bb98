"""Files that each release wrote with Keras 3.13 load completely. Never rewrite them."""

import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

import ordpool_keras as opk
from tests.guidebp.examples import build_guidebp_model, create_blobs, use_dtype_policy
from tests.support import to_numpy

pytestmark = pytest.mark.filterwarnings("error:Skipping variable loading")


def extract_release(version, tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    with tarfile.open(Path(__file__).parent / f"saved/{version}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def release_0_1(tmp_path_factory):
    return extract_release("0.1.0", tmp_path_factory)


@pytest.fixture(scope="module")
def release_0_2(tmp_path_factory):
    return extract_release("0.2.0", tmp_path_factory)


def assert_resumes(model, recorded):
    """`recorded` holds the outputs, one more training step, and the outputs after it."""
    x = recorded["x"] if "x" in recorded else [recorded[f"x{i}"] for i in range(len(model.inputs))]
    y = recorded["y"]
    assert_allclose(to_numpy(model(x)), recorded["before"], atol=1e-5)
    assert model.train_on_batch(x, y, return_dict=True)["loss"] == pytest.approx(
        recorded["loss"], abs=1e-5
    )
    assert_allclose(to_numpy(model(x)), recorded["after"], atol=1e-5)


@pytest.mark.parametrize("name", ["strong", "nested", "masked", "softmax_heads", "plain"])
def test_0_1_model_resumes(release_0_1, name):
    model = keras.saving.load_model(release_0_1 / f"{name}.keras")
    assert_resumes(model, np.load(release_0_1 / f"{name}.npz"))


def test_compiled_metrics_keep_their_values(release_0_1):
    recorded = np.load(release_0_1 / "strong.npz")
    results = keras.saving.load_model(release_0_1 / "strong.keras").test_on_batch(*create_blobs())
    assert_allclose(results, recorded["results"], atol=1e-5)


def test_loss_scaled_optimizer_keeps_its_state(release_0_1):
    with use_dtype_policy("mixed_float16"):  # Keras scales the loss again only under this policy
        optimizer = keras.saving.load_model(release_0_1 / "mixed.keras").optimizer
    values = np.concatenate([variable.numpy().ravel() for variable in optimizer.variables])
    assert_allclose(values, np.load(release_0_1 / "mixed.npz")["optimizer"])


def test_weights_and_optimizer_state_load_into_a_new_model(release_0_1):
    model = build_guidebp_model("strong", count=2)
    model.compile(opk.optimizers.AdaBound(1e-2, gamma=0.5))
    model.optimizer.build(model.trainable_variables)
    model.load_weights(release_0_1 / "strong.weights.h5")
    assert_resumes(model, np.load(release_0_1 / "strong.npz"))


@pytest.mark.parametrize("name", ["present", "batch_norm", "plain_present"])
def test_0_2_model_with_absent_branches_resumes(release_0_2, name):
    recorded = np.load(release_0_2 / f"{name}.npz")
    model = keras.saving.load_model(release_0_2 / f"{name}.keras")
    state = np.concatenate([to_numpy(v.value).ravel() for v in model.optimizer.variables])
    assert_allclose(state, recorded["optimizer"])
    assert_resumes(model, recorded)
    x = [recorded[f"x{i}"] for i in range(3)]
    model.load_weights(release_0_2 / f"{name}.weights.h5")
    legacy = keras.saving.load_model(release_0_2 / f"{name}.h5", compile=False)
    for restored in (model, legacy):
        assert_allclose(to_numpy(restored(x)), recorded["before"], atol=1e-5)
