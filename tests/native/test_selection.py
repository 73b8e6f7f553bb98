"""The selection between the kernel and the portable path."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import ordpool_keras as opk
from ordpool_keras import native
from ordpool_keras.geometry import Kind, Windows
from ordpool_keras.native.bindings import get_binding
from ordpool_keras.native.build import cuda
from tests.support import draw_tied_values, run_python, to_numpy


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-c++", "no C++ compiler"),
        ("false", "false failed"),
        ("g++ '-O1", "No closing quotation"),
    ],
)
def test_missing_compiler_warns_once_with_the_cause(fresh_selection, monkeypatch, compiler, cause):
    monkeypatch.setenv("CXX", compiler)
    x = draw_tied_values((1, 4, 1))
    with pytest.warns(RuntimeWarning) as caught:
        results = [opk.ops.ordinal_pool(x, [[1.0, 0, 0, 0]], 4) for _ in range(2)]
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert to_numpy(results[0]).item() == x.max()
    assert cause in str(opk.kernel_status())
    monkeypatch.setenv("ORDPOOL_KERAS_KERNEL", "native")
    with pytest.raises(OSError, match="ORDPOOL_KERAS_KERNEL=native, but"):
        opk.ops.ordinal_pool(x, [[1.0]], 4)


@pytest.mark.parametrize(
    ("device", "nvcc", "cause"),
    [
        ("gpu", None, "needs nvcc"),
        ("gpu", Path(shutil.which("false")), "false failed with status 1"),
        ("tpu", None, "unsupported devices"),
    ],
)
def test_unsupported_accelerator_selects_the_portable_path(
    fresh_selection, monkeypatch, device, nvcc, cause
):
    monkeypatch.setattr(get_binding(), "get_accelerators", lambda: {device})
    monkeypatch.setattr(cuda, "get_local_architectures", lambda: ("sm_75",))
    monkeypatch.setattr(cuda, "find_nvcc", lambda: nvcc)
    with pytest.warns(RuntimeWarning, match=cause):
        assert opk.kernel_status().implementation == "portable"


def test_library_decides_which_operations_use_the_kernel(kernel, monkeypatch):
    location = Windows((2,), (2,), kind=Kind.LOCATION, relu=True)  # No self-check case has these.
    assert native.get_implementation(location) is kernel
    monkeypatch.setattr(kernel.library, "supports", lambda spec, device: spec != location.spec)
    assert native.get_implementation(location) is get_binding().FALLBACK
    assert native.get_implementation(dataclasses.replace(location, pool_size=(3,))) is kernel


@pytest.mark.integration
@pytest.mark.tensorflow
def test_import_and_the_portable_setting_compile_nothing(tmp_path):
    code = """
        import os, sys, numpy as np, ordpool_keras as opk
        os.environ["ORDPOOL_KERAS_KERNEL"] = "portable"
        opk.layers.OrdinalPooling1D()(np.ones((1, 2, 1)))
        print(opk.kernel_status(), "ordpool_keras.experiments" in sys.modules)
    """
    stdout, _ = run_python(code, ORDPOOL_KERAS_CACHE=tmp_path, ORDPOOL_KERAS_KERNEL="auto")
    assert stdout.strip() == "portable (ORDPOOL_KERAS_KERNEL=portable) False"
    assert not list(tmp_path.iterdir())
