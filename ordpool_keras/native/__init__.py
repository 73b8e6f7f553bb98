"""The compiled kernel: built on first use, cached, self-checked, and bound to Keras' backend."""

from ordpool_keras.native.selection import (
    KernelStatus,
    get_implementation,
    kernel_status,
    preload_kernel,
)

__all__ = ["KernelStatus", "get_implementation", "kernel_status", "preload_kernel"]
