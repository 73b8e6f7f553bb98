"""The interface that each framework's binding implements."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Protocol

from ordpool_keras.geometry import Windows
from ordpool_keras.native.build.targets import Target
from ordpool_keras.native.c_api import Library
from ordpool_keras.operands import Gradients, Implementation, Operands
from ordpool_keras.tensors import Tensor

# These are the keys of `KernelStatus.faults`.
ExecutionMode = Literal["eagerly", "in a graph", "under XLA"]


class Kernel(Implementation, Protocol):
    """The loaded library, registered with a framework."""

    library: Library

    def set_enabled(self, mode: ExecutionMode, enabled: bool) -> None:
        """Sets whether the framework replaces markers with the kernel in `mode`."""

    def run_both_passes(
        self, mode: ExecutionMode, windows: Windows, operands: Operands, output_grad: Tensor
    ) -> tuple[Tensor, Gradients]:
        """Returns the output and the gradients, by the framework's automatic differentiation."""


class Binding(Protocol):
    """A module of this package. mypy checks each against this protocol in `get_binding`."""

    FRAMEWORK: str  # Its name and version.
    # The kernel is used only if the first passes the self-check. The others fall back separately.
    EXECUTION_MODES: tuple[ExecutionMode, ...]
    FALLBACK: Implementation  # The portable path, adapted to the framework.

    def create_shim_target(self) -> Target: ...

    def create_kernel(self, library: Library, shim: Path) -> Kernel:
        """Registers the ops. Called at most once per process."""

    def get_accelerators(self) -> set[str]:
        """Returns the device types in use besides the CPU. An NVIDIA GPU is `"gpu"`."""

    def exclude_from_tracing(self, function: Callable[..., Any], /) -> Callable[..., Any]:
        """Returns `function` in a form that a tracer calls instead of converting it."""
