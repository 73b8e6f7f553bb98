import keras
import pytest

# The other backends' environments lack the converters. test_backends.py covers them.
_BACKEND_TESTS = "test_backends.py"


def pytest_ignore_collect(collection_path):
    is_test = collection_path.name.startswith("test_") and collection_path.name != _BACKEND_TESTS
    return (is_test and keras.backend.backend() != "tensorflow") or None


@pytest.fixture(autouse=True)
def use_portable_reference(monkeypatch):
    """Keras' results then do not come from the kernel that the plug-ins contain."""
    monkeypatch.setenv("ORDPOOL_KERAS_KERNEL", "portable")
