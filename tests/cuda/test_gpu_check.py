"""The toolkit helpers, and the comparison that `ordpool gpu-check` relies on."""

import dataclasses
import re

import numpy as np
import pytest

from ordpool_cli import main
from ordpool_keras.diagnostics import gpu_benchmark, gpu_cases
from ordpool_keras.diagnostics.workloads import select_workloads
from ordpool_keras.geometry import Windows
from ordpool_keras.native.build import cuda

CASE = gpu_cases.Case(2, (4, 6), 3, Windows((2, 2), (2, 2)))


def make_correct_result(case):
    inputs, weights, *_ = case.tensors
    results = map(np.ndarray.astype, case.expected, (inputs.dtype, inputs.dtype, weights.dtype))
    return gpu_cases.Result(0, *results)


@pytest.mark.parametrize("dtype", gpu_cases.DTYPES, ids=str)
@pytest.mark.parametrize("field", ["outputs", "input_grad", "weight_grad"])
@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_one_wrong_value_is_an_error(dtype, field, factor):
    case = dataclasses.replace(CASE, dtype=dtype)
    result = make_correct_result(case)
    assert case.find_errors(result) == []
    values = getattr(result, field)
    values.flat[np.abs(values).argmax()] *= factor
    assert case.find_errors(result) == [
        f"1 of {values.size} values of {field} differ from the oracle"
    ]


def test_too_much_scratch_memory_is_an_error():
    (error,) = CASE.find_errors(make_correct_result(CASE)._replace(scratch_bytes=2**21))
    assert "2097152 bytes of scratch" in error


def test_flags_request_machine_code_only():
    flags = cuda.get_compile_flags(["sm_75", "sm_90"])
    assert [flag for flag in flags if "code=" in flag] == [
        "-gencode=arch=compute_75,code=sm_75",
        "-gencode=arch=compute_90,code=sm_90",
    ]


@pytest.mark.parametrize("architecture", ["75", "T4", "sm_75,code=compute_75", ""])
def test_invalid_architecture_raises_value_error(architecture):
    with pytest.raises(ValueError, match=f"Received: architecture={architecture!r}"):
        cuda.get_compile_flags([architecture])


def test_cuda_home_takes_precedence_over_path(tmp_path, monkeypatch):
    nvcc = tmp_path / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.touch(0o700)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert cuda.find_nvcc() == nvcc


def test_the_command_fails_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(cuda, "get_local_architectures", tuple)
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(SystemExit) as stop:
        main(["gpu-check"])
    assert stop.value.code == 1
    assert "no NVIDIA GPU is visible" in capsys.readouterr().err


def test_the_benchmark_runs_on_a_cpu(capsys, monkeypatch):
    (workload,) = select_workloads(gpu_benchmark.WORKLOADS, "28×28×24 float16")
    monkeypatch.setattr(gpu_benchmark, "WORKLOADS", [workload])
    gpu_benchmark.print_benchmark(160, copy_bytes_per_second=workload.min_traffic_bytes)
    row = r"\| 2×2/2 1×28×28×24 float16 \| 1000 \| [\d.]+ \|.*\(max pooling\) \|.*\(portable\) \|"
    assert re.search(row, capsys.readouterr().out)
