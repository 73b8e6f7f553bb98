"""The CUDA sources, compiled for the CPU under AddressSanitizer, against the oracle."""

import re
from pathlib import Path

import numpy as np
import pytest

from ordpool_keras.diagnostics import gpu_cases, gpu_runner
from ordpool_keras.geometry import Kind
from ordpool_keras.native import check_cases
from ordpool_keras.native.build import targets, toolchain
from ordpool_keras.native.build.toolchain import SOURCES

pytestmark = pytest.mark.integration

EMULATOR = Path(__file__).parents[1] / "cpp/cuda_emulator.h"
SANITIZERS = ("-fsanitize=address", "-fsanitize=alignment", "-fno-sanitize-recover=all")
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas")
# AddressSanitizer cannot follow the emulator from one thread's stack to another's.
HOST_FLAGS = (*SANITIZERS, *WARNINGS, "--param=asan-stack=0", "-fno-strict-aliasing")


@pytest.fixture(scope="module")
def runner(nvcc, tmp_path_factory):
    flags = ("-x", "c++", "-std=c++17", "-DORDPOOL_WITH_CUDA", "-include", str(EMULATOR))
    flags += (f"-I{SOURCES}", f"-Xcompiler={','.join(HOST_FLAGS)}")
    sources = [*SOURCES.glob("cuda/**/*.cu"), *SOURCES.glob("core/*.cc"), SOURCES / "ordpool.cc"]
    sources += [gpu_runner.SOURCE, EMULATOR.with_suffix(".cc")]
    units = [
        targets.TranslationUnit(s, flags, EMULATOR.read_text(), targets.Nvcc(nvcc)) for s in sources
    ]
    # Fixed addresses let `get_kernel_names` look up the launched kernels in the symbol table.
    target = targets.Target("runner", units, (*SANITIZERS, "-no-pie"))
    return [gpu_runner.build_runner(target, tmp_path_factory.mktemp("emulated"))]


@pytest.fixture
def get_kernel_names(runner, tmp_path, monkeypatch):
    """A function that gives the names of all kernels, and of those launched in this test."""
    log = tmp_path / "launches"
    monkeypatch.setenv("ORDPOOL_EMULATOR_LOG", str(log))
    symbols = toolchain.run_command(["nm", "--demangle", *runner])
    found = re.findall(r"^0*(\w+) t void [^<]*::(\w+Kernel<[^{\n]*\))$", symbols, re.M)
    names = {f"0x{address}": name for address, name in found}
    return lambda: (set(names.values()), {names[line] for line in log.read_text().split()})


def test_every_variant_of_every_kernel_matches_the_oracle(runner, get_kernel_names):
    assert gpu_runner.find_errors(runner, gpu_cases.make_variant_cases()) == []
    compiled, launched = get_kernel_names()
    assert compiled - launched == set()


@pytest.mark.parametrize(
    "cases",
    [gpu_cases.make_edge_cases(), gpu_cases.make_random_cases(300)],
    ids=["edges", "random"],
)
def test_kernels_match_the_oracle_and_are_deterministic(runner, cases):
    assert gpu_runner.find_errors(runner, cases) == []


def test_the_self_check_launches_every_kernel_family(runner, get_kernel_names):
    cases = [
        gpu_cases.Case(
            *case.windows.split_shape(case.shape),
            case.windows,
            np.dtype(case.dtype),
            ranks=case.ranks,
            masked=case.masked,
        )
        for case in check_cases.CASES
        if case.windows.kind in (Kind.ORDINAL, Kind.TOP_K_MEANS)
    ]
    gpu_runner.run_cases(runner, cases)
    compiled, launched = ({name.split("<")[0] for name in names} for names in get_kernel_names())
    assert compiled - launched == set()
