import os

import pytest

from ordpool_keras.native.build import cuda


@pytest.fixture(scope="session")
def nvcc():
    if not (path := cuda.find_nvcc()):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs nvcc")
    return path
