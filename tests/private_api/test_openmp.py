import keras
import pytest

from ordpool_keras.private_api import openmp


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs the PyTorch backend")
def test_gomp_parallel_is_found_if_pytorch_has_openmp():
    import torch

    assert (openmp.find_gomp_parallel() is not None) == torch.backends.openmp.is_available()
