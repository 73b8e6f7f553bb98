"""Selects, once per process, between the compiled kernel and the portable path."""

import contextlib
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import keras

from ordpool_keras import portable
from ordpool_keras.geometry import Windows
from ordpool_keras.native import library, self_check
from ordpool_keras.native.bindings import BACKENDS, Kernel, get_binding
from ordpool_keras.native.build import cuda
from ordpool_keras.native.build.toolchain import KernelUnavailableError
from ordpool_keras.native.c_api import Device
from ordpool_keras.operands import Implementation

_VARIABLE = "ORDPOOL_KERAS_KERNEL"
_SETTINGS = ("auto", "native", "portable")


@dataclass(frozen=True)
class KernelStatus:
    """Which implementation ordinal pooling uses.

    Attributes:
        implementation: `"native"` or `"portable"`.
        reason: Why that implementation was selected.
        library: The compiled library in use, if any.
        on_gpu: Whether the library contains the CUDA kernels.
        faults: The reason for each execution mode (`"in a graph"`, `"under XLA"`) that falls back
            to built-in ops although the kernel is in use.
    """

    implementation: str
    reason: str
    library: Path | None = None
    on_gpu: bool = False
    faults: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        faults = (f"; portable {mode}, as {reason}" for mode, reason in self.faults.items())
        return f"{self.implementation} ({self.reason}{''.join(faults)})"


class _Selection:
    """The result of the first use."""

    status: KernelStatus | None = None
    kernel: Kernel | None = None
    device = Device.CPU


_selection, _lock = _Selection(), threading.Lock()
_binding = get_binding() if keras.backend.backend() in BACKENDS else None
_fallback: Implementation = _binding.FALLBACK if _binding else portable


def kernel_status() -> KernelStatus:
    """Returns which implementation is in use and why. Builds the kernel if necessary.

    Example:
        ```pycon
        >>> opk.kernel_status().implementation in ("native", "portable")
        True
        ```
    """
    if (setting := _get_setting()) == "portable":
        return KernelStatus("portable", f"{_VARIABLE}=portable")
    return _select_once(setting)


def get_implementation(windows: Windows) -> Implementation:
    """Returns the kernel if it is in use and supports `windows`, and otherwise the fallback."""
    setting = _get_setting()
    if setting == "portable" or not _is_supported(setting, windows.spec):
        return _fallback
    assert _selection.kernel is not None
    return _selection.kernel


def preload_kernel() -> None:
    """Loads a library that is already built and checked, so that SavedModels run on it."""
    if os.environ.get(_VARIABLE) == "portable" or keras.backend.backend() != "tensorflow":
        return
    # Querying the GPUs would initialize CUDA before the program has chosen its devices.
    if not cuda.load_driver():
        with contextlib.suppress(Exception):  # The first use reports any error.
            if files := library.find_kernel(cuda_architectures=()):
                self_check.enable_checked_modes(files)


def _get_setting() -> str:
    setting = os.environ.get(_VARIABLE) or "auto"
    if setting not in _SETTINGS:
        raise ValueError(
            f"`{_VARIABLE}` must be one of {_SETTINGS}. Received: {_VARIABLE}={setting!r}"
        )
    return setting


def _is_supported(setting: str, spec: tuple[int, ...]) -> bool:
    _select_once(setting)
    kernel = _selection.kernel
    return kernel is not None and kernel.library.supports(spec, _selection.device)


if _binding:
    _is_supported = _binding.exclude_from_tracing(_is_supported)


def _select_once(setting: str) -> KernelStatus:
    with _lock:
        is_first_use = _selection.status is None
        status = _selection.status = _selection.status or _select_kernel()
    if setting == "native" and not status.library:
        raise KernelUnavailableError(f"{_VARIABLE}=native, but {status.reason}")
    if is_first_use and _binding and (status.faults or not status.library):
        faults = "".join(f" {mode}, because {reason}" for mode, reason in status.faults.items())
        cause = faults or f", because {status.reason}"
        warnings.warn(f"Pooling uses its slower, portable path{cause}", RuntimeWarning, 1)
    return status


def _select_kernel() -> KernelStatus:
    """Builds and checks the kernel, and on success stores it in `_selection`."""
    try:
        architectures = library.get_required_architectures()
        files = library.build_kernel(architectures)
        device = Device.CUDA if architectures else Device.CPU
        # A new thread is outside the caller's trace, gradient tape and distribution strategy.
        with ThreadPoolExecutor(1) as executor:
            faults = executor.submit(self_check.check_and_enable_modes, files, device).result()
    except Exception as error:  # No error here may stop a program that built-in ops can run.
        return KernelStatus("portable", f"the compiled kernel is unavailable: {error}")
    _selection.kernel, _selection.device = library.load_kernel(files), device
    reason = f"compiled for {library.describe_build(architectures)}"
    return KernelStatus("native", reason, files.library, bool(architectures), faults)
