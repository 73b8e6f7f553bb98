import pytest

from ordpool_keras.native import library, selection
from ordpool_keras.native.bindings import get_binding


@pytest.fixture
def kernel(native):
    """The binding's kernel, from the cache that all tests share."""
    return library.load_kernel(library.build_kernel())


@pytest.fixture
def fresh_selection(request, monkeypatch, tmp_path):
    """Resets the selection and the cache. With the `kernel` fixture, its built files are reused."""
    if "kernel" in request.fixturenames:
        kernel, files = request.getfixturevalue("kernel"), library.build_kernel()
        monkeypatch.setattr(library, "build_kernel", lambda *_, **__: files)
        for mode in get_binding().EXECUTION_MODES:
            request.addfinalizer(lambda mode=mode: type(kernel).set_enabled(kernel, mode, True))
    monkeypatch.setattr(selection, "_selection", selection._Selection())
    monkeypatch.setenv("ORDPOOL_KERAS_CACHE", str(tmp_path))
    monkeypatch.delenv("ORDPOOL_KERAS_KERNEL", raising=False)
