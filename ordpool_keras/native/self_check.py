"""Verifies that the kernel runs and matches the oracle, before any model uses it.

Each execution mode of a binding is checked once, and the result is stored in the cache.
"""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from ordpool_keras.native import library
from ordpool_keras.native.bindings import ExecutionMode, Kernel, get_binding
from ordpool_keras.native.build import builder, cache, cuda
from ordpool_keras.native.build.toolchain import KernelUnavailableError
from ordpool_keras.native.c_api import Device
from ordpool_keras.native.check_cases import CASES, SMOKE_CASES, Case
from ordpool_keras.native.library import KernelFiles
from ordpool_keras.operands import Operands

_STARTED, _PASSED = "started", "passed"
_TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 2e-2}


def check_and_enable_modes(files: KernelFiles, device: Device) -> dict[str, str]:
    """Loads `files`, and returns the error of each secondary mode that stays disabled."""
    primary_mode, *secondary_modes = get_binding().EXECUTION_MODES
    _check_and_enable_mode(files, device, primary_mode, CASES)
    errors: dict[str, str] = {}
    for mode in secondary_modes:
        try:
            _check_and_enable_mode(files, device, mode, SMOKE_CASES)
        except KernelUnavailableError as error:
            errors[mode] = str(error)
    return errors


def enable_checked_modes(files: KernelFiles) -> None:
    """Enables the modes that have already passed, and runs no check."""
    for mode in get_binding().EXECUTION_MODES:
        if cache.read_state(_get_state_key(files, mode)) == _PASSED:
            library.load_kernel(files).set_enabled(mode, True)


def clear_crashed_checks(files: KernelFiles) -> None:
    for key in (_get_state_key(files, mode) for mode in get_binding().EXECUTION_MODES):
        if cache.read_state(key) == _STARTED:
            cache.write_state(key, "")


def _check_and_enable_mode(
    files: KernelFiles, device: Device, mode: ExecutionMode, cases: Sequence[Case]
) -> None:
    key = _get_state_key(files, mode)
    if cache.read_state(key) != _PASSED:
        with cache.lock_entry(key):
            state = cache.read_state(key)
            if state == _STARTED:  # A running check would hold the lock.
                raise KernelUnavailableError(
                    f"the previous self-check of {files.library} {mode} crashed "
                    f"({builder.RETRY_HINT})"
                )
            if state != _PASSED:
                cache.write_state(key, _STARTED)
                try:
                    _check_cases(library.load_kernel(files), device, mode, cases)
                    state = _PASSED
                finally:
                    cache.write_state(key, state)
    library.load_kernel(files).set_enabled(mode, True)


def _check_cases(
    kernel: Kernel, device: Device, mode: ExecutionMode, cases: Sequence[Case]
) -> None:
    kernel.set_enabled(mode, True)
    for case in cases:
        try:
            if kernel.library.supports(case.windows.spec, device):
                _check_case(kernel, mode, case)
        except Exception as error:  # Each framework has its own exception types.
            kernel.set_enabled(mode, False)
            raise KernelUnavailableError(
                f"the self-check failed on '{case.name}' {mode}: {error}"
            ) from error


def _check_case(kernel: Kernel, mode: ExecutionMode, case: Case) -> None:
    arrays, output_grad = case.create_arrays()
    operands = Operands(*(None if a is None else ops.convert_to_tensor(a) for a in arrays))
    initial_count = kernel.library.get_pass_count()
    results = kernel.run_both_passes(
        mode, case.windows, operands, ops.convert_to_tensor(output_grad)
    )
    # The conversion waits for asynchronous execution.
    actual = [ops.convert_to_numpy(t) for t in keras.tree.flatten(results) if t is not None]
    if (call_count := kernel.library.get_pass_count() - initial_count) < 2:
        raise AssertionError(f"Expected 2 native kernel calls, got {call_count}")
    tolerance = _TOLERANCES[case.dtype]
    for result, expected in zip(actual, case.compute_expected(arrays, output_grad), strict=True):
        np.testing.assert_allclose(result.astype(float), expected, rtol=tolerance, atol=tolerance)


def _get_state_key(files: KernelFiles, mode: ExecutionMode) -> str:
    versions = [path.name for path in files], get_binding().FRAMEWORK, cuda.get_driver_version()
    return f"check-{cache.compute_digest(versions, mode, CASES)}"
