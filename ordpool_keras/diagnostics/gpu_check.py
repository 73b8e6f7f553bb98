"""`ordpool gpu-check`: tests the CUDA kernels, runs compute-sanitizer on them and times them."""

import functools
import shutil
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras

from ordpool_keras.diagnostics import gpu_benchmark, gpu_cases, gpu_runner, gpu_training
from ordpool_keras.native.build import cuda, targets
from ordpool_keras.native.selection import KernelStatus, kernel_status


def run(steps: Collection[str]) -> bool:
    """Prints the results of `steps`, and returns whether all passed. Timings never fail."""
    architectures = cuda.get_local_architectures()
    if not architectures:
        raise OSError("no NVIDIA GPU is visible")
    nvcc = targets.Nvcc(cuda.find_nvcc()).require_path()

    print(f"Compiling the kernels for {', '.join(architectures)} with {nvcc}", flush=True)
    passed = True
    with tempfile.TemporaryDirectory() as directory:
        runner = gpu_runner.build_runner(gpu_runner.create_target(architectures), Path(directory))
        device = gpu_runner.describe_device(runner, gpu_benchmark.MAX_INPUT_BYTES)
        print(f"{device.name} copies {device.copy_bytes_per_second / 1e9:.0f} GB/s", flush=True)
        if "oracle" in steps:
            passed &= _check_results(runner, device.memory_bytes)
        if "sanitizer" in steps:
            passed &= _run_sanitizer(runner, nvcc)

    # The framework comes last, since it does not release GPU memory.
    if "benchmark" in steps or "training" in steps:
        print(f"\nKeras {keras.__version__}, kernel {require_gpu_kernel().reason}", flush=True)
    if "benchmark" in steps:
        gpu_benchmark.print_benchmark(device.memory_bytes, device.copy_bytes_per_second)
    if "training" in steps:
        passed &= _report("training with `fit`", gpu_training.find_errors())
    return passed


def _check_results(runner: Path, memory_bytes: int) -> bool:
    cases = [
        *gpu_cases.make_variant_cases(),
        *gpu_cases.make_edge_cases(),
        *gpu_cases.make_random_cases(300),
    ]
    if memory_bytes > gpu_cases.LARGE_CASES_MEMORY_BYTES:
        cases += gpu_cases.make_large_cases()
    else:
        print("skipped: tensors of over 2^31 elements, which this card cannot hold")
    name = f"{len(cases)} cases against the oracle, each with its residual and without"
    return _report(name, gpu_runner.find_errors([runner], cases))


def _run_sanitizer(runner: Path, nvcc: Path) -> bool:
    sanitizer = shutil.which("compute-sanitizer", path=nvcc.resolve().parent)
    if not (sanitizer := sanitizer or shutil.which("compute-sanitizer")):
        return _report("compute-sanitizer", ["it is neither beside nvcc nor on PATH"])
    variants = gpu_cases.make_variant_cases()
    # Checking for races is too slow for the long-running blocks of the edge cases.
    suites = {
        "memcheck": [*variants, *gpu_cases.make_edge_cases(), *gpu_cases.make_random_cases(100)],
        "racecheck": variants,
        "synccheck": variants,
    }
    with ThreadPoolExecutor() as threads:
        check = functools.partial(_find_sanitizer_errors, sanitizer, runner)
        errors = dict(zip(suites, threads.map(check, suites, suites.values()), strict=True))
    names = {tool: f"compute-sanitizer {tool}, {len(suites[tool])} cases" for tool in suites}
    return sum(not _report(names[tool], errors[tool]) for tool in suites) == 0


def _find_sanitizer_errors(
    sanitizer: str, runner: Path, tool: str, cases: list[gpu_cases.Case]
) -> list[str]:
    log = runner.with_name(f"{tool}.log")
    log.touch()
    options = ["--tool", tool, "--error-exitcode", "1", "--log-file", str(log)]
    try:
        gpu_runner.run_cases([sanitizer, *options, runner], cases)
    except OSError as error:
        return [str(error), *log.read_text().splitlines()]
    return []


def require_gpu_kernel() -> KernelStatus:
    status, backend = kernel_status(), keras.backend.backend()
    if status.implementation != "native" or status.faults:
        raise OSError(f"the kernel is not in full use: {status}")
    if not status.on_gpu:
        raise OSError(f"the {backend} backend does not see the GPU")
    return status


def _report(name: str, errors: list[str]) -> bool:
    print(f"{'FAILED' if errors else 'passed'}: {name}", *errors[:20], sep="\n  ", flush=True)
    return not errors
