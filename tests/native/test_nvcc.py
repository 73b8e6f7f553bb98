"""The nvcc that pip installs is found, and compiles and links CUDA code."""

import ctypes
import sys

import pytest

from ordpool_keras.native.build import cuda, targets, toolchain


@pytest.fixture
def no_system_nvcc(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setattr(cuda, "_SYSTEM_NVCC", str(tmp_path / "absent"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        yield patch


def write_executable(path):
    path.parent.mkdir(parents=True)
    path.touch(0o700)
    return path


def test_search_order(no_system_nvcc, tmp_path):
    no_system_nvcc.setattr(sys, "path", [str(tmp_path)])
    write_executable(tmp_path / "nvidia/cuda_nvcc/bin/ptxas")  # TensorFlow installs only this.
    assert cuda.find_nvcc() is None
    for version in ("cu13", "cu14"):
        expected = write_executable(tmp_path / f"nvidia/{version}/bin/nvcc")
        assert cuda.find_nvcc() == expected
    no_system_nvcc.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    expected = write_executable(tmp_path / "toolkit/bin/nvcc")
    assert cuda.find_nvcc() == expected


@pytest.mark.integration
@pytest.mark.tensorflow
@pytest.mark.skipif(sys.platform != "linux", reason="pip has nvcc for Linux only")
def test_pip_nvcc_compiles_and_links(no_system_nvcc, tmp_path):
    nvcc = cuda.find_nvcc()
    no_system_nvcc.undo()
    assert nvcc.is_relative_to(sys.prefix)
    source = toolchain.SOURCES / "cuda/runtime/partial_sums.cu"
    flags = [*cuda.get_compile_flags(["sm_75"]), f"-I{toolchain.SOURCES}"]
    toolchain.run_command(
        [*cuda.get_nvcc_command(nvcc), *flags, "-c", source, "-o", tmp_path / "unit.o"]
    )
    link_flags = ["-shared", *cuda.get_link_flags(nvcc), "-o", tmp_path / "unit.so"]
    toolchain.run_command([*toolchain.find_compiler(), tmp_path / "unit.o", *link_flags])
    ctypes.CDLL(tmp_path / "unit.so")  # Raises if the CUDA runtime is unresolved.


def test_missing_nvcc_error_names_the_package():
    with pytest.raises(toolchain.KernelUnavailableError, match="pip install nvidia-cuda-nvcc"):
        targets.Nvcc(None).require_path()
