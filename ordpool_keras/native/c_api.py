"""The ctypes declarations of custom_ops/ordpool.h."""

import ctypes
import enum
import functools
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, POINTER, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Self

import numpy as np

_VERSION = 2
_OK = 0
_ERRORS = {1: ValueError, 2: NotImplementedError, 3: MemoryError, 4: RuntimeError, 5: RuntimeError}
_DTYPES = {"float32": 1, "float64": 2, "float16": 3, "bfloat16": 4, "bool": 5, "uint8": 6}
_OTHER_TYPE = 7

Task = CFUNCTYPE(None, c_void_p)
ParallelFor = CFUNCTYPE(None, c_void_p, c_int32, Task, c_void_p)
Allocate = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
Release = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)


class Device(enum.IntEnum):
    CPU = 0
    CUDA = 1


class Operation(ctypes.Structure):
    _fields_ = (
        ("kind", c_int32),
        ("channels_first", c_int32),
        ("same_padding", c_int32),
        ("relu", c_int32),
        ("sliding_axes", c_int32),
        ("window", c_int64 * 3),
        ("strides", c_int64 * 3),
        ("pad_before", c_int64 * 3),
        ("pad_after", c_int64 * 3),
        ("num_counts", c_int64),
        ("counts", c_void_p),
    )


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("rank", c_int32), ("dims", c_int64 * 5))

    @classmethod
    def create(cls, dtype: str, shape: Sequence[int], address: int | None = None) -> Self:
        return cls(address, _DTYPES.get(dtype, _OTHER_TYPE), len(shape), tuple(shape[:5]))


class Buffers(ctypes.Structure):
    _fields_ = (
        ("input", Tensor),
        ("weights", Tensor),
        ("mask", Tensor),
        ("output", Tensor),
        ("output_grad", Tensor),
        ("input_grad", Tensor),
        ("weight_grad", Tensor),
        ("residual", Tensor),
    )

    @classmethod
    def from_arrays(cls, **arrays: np.ndarray) -> Self:
        """Refers to C-contiguous `arrays` without keeping them alive."""
        fields = {n: Tensor.create(a.dtype.name, a.shape, a.ctypes.data) for n, a in arrays.items()}
        return cls(**fields)


class Runtime(ctypes.Structure):
    _fields_ = (
        ("device", c_int32),
        ("threads", c_int32),
        ("context", c_void_p),
        ("parallel_for", ParallelFor),
        ("allocate", Allocate),
        ("release", Release),
        ("stream", c_void_p),
    )
    allocation_errors: Sequence[BaseException] = ()

    def set_allocator(self, allocate: Callable[[int], int]) -> None:
        """Sets the `allocate` callback. If `allocate(size)` raises, the pass raises that error."""
        errors: list[BaseException] = []

        def try_allocate(context: int | None, size: int) -> int | None:
            try:
                return allocate(size)
            except BaseException as error:  # ctypes would return an uninitialized pointer.
                errors.append(error)
                return None

        self.allocate, self.allocation_errors = Allocate(try_allocate), errors


class Library:
    """A loaded library. `spec` is `Windows.spec`. An error status raises an exception."""

    def __init__(self, path: Path) -> None:
        self._symbols = symbols = ctypes.CDLL(str(path))
        if (version := symbols.ordpool_version()) != _VERSION:
            raise OSError(
                f"{path} must implement version {_VERSION} of the C interface. "
                f"Received: version={version}"
            )
        operation, buffers = POINTER(Operation), POINTER(Buffers)
        signatures: list[tuple[Any, list[Any]]] = [
            (symbols.ordpool_read_spec, [POINTER(c_int64), c_size_t, operation]),
            (symbols.ordpool_supports, [operation, c_int32]),
            (symbols.ordpool_residual_bytes, [operation, buffers, c_int32, POINTER(c_int64)]),
            (symbols.ordpool_forward, [operation, buffers, POINTER(Runtime)]),
            (symbols.ordpool_backward, [operation, buffers, POINTER(Runtime)]),
        ]
        for function, arguments in signatures:
            function.argtypes, function.errcheck = arguments, self._check_status
        symbols.ordpool_last_error.restype = ctypes.c_char_p
        symbols.ordpool_passes_run.restype = c_int64
        self._get_operation = functools.lru_cache(1024)(self._read_spec)
        self._supports = functools.lru_cache(1024)(self._query_support)

    def supports(self, spec: tuple[int, ...], device: Device) -> bool:
        return self._supports(spec, device)

    def get_residual_bytes(self, spec: tuple[int, ...], buffers: Buffers, device: Device) -> int:
        size = c_int64()
        self._symbols.ordpool_residual_bytes(self._get_operation(spec), buffers, device, size)
        return size.value

    def run_forward(self, spec: tuple[int, ...], buffers: Buffers, runtime: Runtime) -> None:
        self._run_pass(self._symbols.ordpool_forward, spec, buffers, runtime)

    def run_backward(self, spec: tuple[int, ...], buffers: Buffers, runtime: Runtime) -> None:
        self._run_pass(self._symbols.ordpool_backward, spec, buffers, runtime)

    def get_pass_count(self) -> int:
        return self._symbols.ordpool_passes_run()

    def _query_support(self, spec: tuple[int, ...], device: Device) -> bool:
        try:
            self._symbols.ordpool_supports(self._get_operation(spec), device)
        except NotImplementedError:
            return False
        return True

    def _run_pass(
        self, function: Any, spec: tuple[int, ...], buffers: Buffers, runtime: Runtime
    ) -> None:
        try:
            function(self._get_operation(spec), buffers, runtime)
        except MemoryError:
            if runtime.allocation_errors:
                raise runtime.allocation_errors[-1] from None
            raise

    def _read_spec(self, spec: tuple[int, ...]) -> Operation:
        operation = Operation()
        operation.spec = (c_int64 * len(spec))(*spec)  # `counts` points into this array.
        self._symbols.ordpool_read_spec(operation.spec, len(spec), operation)
        return operation

    def _check_status(self, status: Any, *_: Any) -> Any:
        if status != _OK:
            raise _ERRORS[status](self._symbols.ordpool_last_error().decode(errors="replace"))
        return status
