"""The OpenMP runtime that PyTorch's private extension module links against."""

import ctypes


def find_gomp_parallel() -> int | None:
    """Returns the address of PyTorch's `GOMP_parallel`, or None if it was built without OpenMP."""
    import torch

    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value
