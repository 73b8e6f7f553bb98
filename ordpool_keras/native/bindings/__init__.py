"""A module for each Keras backend that can run the kernel. Each implements `Binding`."""

import keras

from ordpool_keras.native.bindings.protocol import Binding, ExecutionMode, Kernel
from ordpool_keras.native.build.toolchain import KernelUnavailableError

__all__ = ["BACKENDS", "Binding", "ExecutionMode", "Kernel", "get_binding"]

BACKENDS = ("tensorflow", "jax", "torch")


def get_binding() -> Binding:
    """Returns the binding for Keras' backend, and imports no other framework."""
    match backend := keras.backend.backend():
        case "tensorflow":
            from ordpool_keras.native.bindings import tensorflow

            return tensorflow
        case "jax":
            from ordpool_keras.native.bindings import jax

            return jax
        case "torch":
            from ordpool_keras.native.bindings import torch

            return torch
    raise KernelUnavailableError(
        f"the Keras backend must be one of {BACKENDS}. Received: backend={backend!r}"
    )
