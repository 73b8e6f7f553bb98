"""Builds and drives custom_ops/gpu_check/runner.cc, which runs the kernels with no framework."""

import io
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ordpool_keras.diagnostics.gpu_cases import Case, Result
from ordpool_keras.native import c_api
from ordpool_keras.native.build import builder, cuda, targets
from ordpool_keras.native.build.toolchain import SOURCES

SOURCE = SOURCES / "gpu_check/runner.cc"
Command = Sequence[str | Path]


class Device(NamedTuple):
    name: str
    memory_bytes: int
    copy_bytes_per_second: float  # Read plus written.


def run(command: Command, stdin: bytes = b"") -> bytes:
    """Returns the command's output, or raises `OSError` with its standard error."""
    result = subprocess.run(command, input=stdin, capture_output=True)
    if result.returncode:
        stderr = result.stderr.decode(errors="replace")[:4000]
        raise OSError(f"{Path(command[0]).name} exited with {result.returncode}:\n{stderr}")
    return result.stdout


def create_target(architectures: Sequence[str]) -> targets.Target:
    """Returns the runner's target, which is linked from the library's own object files."""
    library = targets.create_library_target(architectures)
    flags = (*cuda.get_compile_flags(architectures), f"-I{SOURCES}")
    units = [*library.units, targets.TranslationUnit(SOURCE, flags, "", library.nvcc)]
    return targets.Target("runner", units, (), library.nvcc)


def build_runner(target: targets.Target, directory: Path) -> Path:
    return target.link(builder.compile_units(target.units), directory)


def describe_device(runner: Path, copy_bytes: int) -> Device:
    seconds, memory, name = run([runner, str(copy_bytes)]).decode().strip().split(maxsplit=2)
    return Device(name, int(memory), 2 * copy_bytes / float(seconds))


def run_cases(runner: Command, cases: Sequence[Case], keep_residuals: bool = True) -> list[Result]:
    stdout = io.BytesIO(run(runner, b"".join(_encode_case(case, keep_residuals) for case in cases)))

    def read_array(like: np.ndarray | None) -> np.ndarray:
        like = np.empty((0, 0)) if like is None else like
        return np.frombuffer(stdout.read(like.nbytes), like.dtype).reshape(like.shape)

    def read_result(case: Case) -> Result:
        inputs, weights, _, output_grad = case.tensors
        scratch_bytes = int(read_array(np.zeros((), np.int64)))
        return Result(scratch_bytes, *map(read_array, (output_grad, inputs, weights)))

    return [read_result(case) for case in cases]


def find_errors(runner: Command, cases: Sequence[Case]) -> list[str]:
    """Runs `cases` with residuals and without. Both runs must match the oracle and each other."""
    errors = []
    runs = run_cases(runner, cases), run_cases(runner, cases, keep_residuals=False)
    for case, first, second in zip(cases, *runs, strict=True):
        messages = case.find_errors(first._replace(scratch_bytes=max(first[0], second[0])))
        if any(a.tobytes() != b.tobytes() for a, b in zip(first[1:], second[1:], strict=True)):
            messages.append("the runs with and without a residual are not bit-identical")
        errors += [f"{message} in {case}" for message in messages]
    return errors


def _encode_case(case: Case, keep_residual: bool) -> bytes:
    inputs, weights, mask, output_grad = case.tensors
    offset, spec = case.offset * case.dtype.itemsize, case.windows.spec
    return b"".join(
        [
            np.array([keep_residual, len(spec), *spec], np.int64).tobytes(),
            _encode_operand(inputs, case.copies, offset),
            _encode_operand(weights),
            _encode_operand(mask, case.copies),
            _encode_operand(output_grad, case.copies, offset),
        ]
    )


def _encode_operand(array: np.ndarray | None, copies: int = 1, offset: int = 0) -> bytes:
    tensor, values = c_api.Tensor(), b""
    if array is not None:
        tensor = c_api.Tensor.create(array.dtype.name, (len(array) * copies, *array.shape[1:]))
        values = array.tobytes()
    return bytes(tensor) + np.array([len(values), copies, offset], np.int64).tobytes() + values
