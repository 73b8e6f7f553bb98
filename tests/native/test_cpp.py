"""The CPU kernel alone, on random geometry, under each compiler and instruction set."""

import os
import platform
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from ordpool_keras.native.build import builder, targets, toolchain

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 instruction sets"),
]
PROGRAM = Path(__file__).parents[1] / "cpp/random_geometry.cc"
# Without NDEBUG, so that assertions run.
CHECKED_FLAGS = (*toolchain.LANGUAGE_FLAGS, *toolchain.KERNEL_FLAGS, "-Wall", "-Wextra", "-Werror")
SANITIZER_FLAGS = [
    *("-O1", "-march=native", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    # Checked at every access, these make the unrolled kernels many times as slow to compile. The
    # address sanitizer and the processor catch the accesses that they would.
    "-fno-sanitize=null,pointer-overflow,object-size,alignment",
]


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


def build_program(units, link_flags, executable):
    objects = builder.compile_units(units)
    compiler = toolchain.find_compiler()
    toolchain.run_command([*compiler, *link_flags, *objects, "-pthread", "-o", executable])
    return executable


def assert_cases_pass(command, seeds):
    arguments = [*command, str(len(seeds)), str(seeds.start)]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, f"{len(seeds)} cases passed\n"), result.stderr


def test_the_library_objects_match_the_reference(tmp_path):
    """These are the optimized objects that users run, from the cache that all tests share."""
    sources = toolchain.list_kernel_sources()
    units = [unit for unit in targets.create_library_target(()).units if unit.source in sources]
    units.append(replace(units[0], source=PROGRAM))
    assert_cases_pass([build_program(units, [], tmp_path / "check")], range(300, 800))


# A low optimization level checks the same intrinsics and assertions, and compiles faster.
@pytest.mark.parametrize(
    ("compiler", "flags", "seeds"),
    [
        pytest.param("clang++", SANITIZER_FLAGS, range(300), id="sanitizers"),
        pytest.param("g++", ["-Og", "-march=x86-64-v3"], range(800, 1100), id="avx2"),
        pytest.param(
            "clang++",
            ["-O1", "-march=x86-64"],
            range(1100, 1400),
            id="sse2",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_other_builds_match_the_reference(tmp_path, monkeypatch, compiler, flags, seeds):
    if (
        "-march=x86-64-v3" in flags
        and "avx512bw" not in toolchain.get_system().describe_processor()
    ):
        pytest.skip("without AVX-512, the library's own objects use AVX2 or less")
    require_programs(compiler)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("ORDPOOL_KERAS_CACHE", str(tmp_path))
    sources = [PROGRAM, *toolchain.list_kernel_sources()]
    units = [targets.TranslationUnit(source, (*CHECKED_FLAGS, *flags), "") for source in sources]
    assert_cases_pass([build_program(units, flags, tmp_path / "check")], seeds)


def test_cmake_cross_compiles_for_aarch64(tmp_path):
    require_programs("cmake", "aarch64-linux-gnu-g++", "qemu-aarch64")
    options = {
        "SYSTEM_NAME": "Linux",
        "CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CXX_FLAGS": "-Og -Wall -Wextra -Werror",
        "SHARED_LINKER_FLAGS": "-Wl,--no-undefined",
    }
    definitions = [f"-DCMAKE_{name}={value}" for name, value in options.items()]
    toolchain.run_command(["cmake", "-S", PROGRAM.parent, "-B", tmp_path, *definitions])
    toolchain.run_command(["cmake", "--build", tmp_path, "--parallel", "2"])
    assert_cases_pass(["qemu-aarch64", tmp_path / "random_geometry"], range(60))
    entry_points = {
        "libordpool.so": "ordpool_run_plan",
        "libordpool_litert.so": "tflite_plugin_create_delegate",
        "libordpool_onnxruntime.so": "RegisterCustomOps",
    }
    for name, symbol in entry_points.items():
        command = ["aarch64-linux-gnu-nm", "-D", "--defined-only", tmp_path / "ordpool" / name]
        assert symbol in toolchain.run_command(command).split()


def test_the_avx512_code_compiles_on_any_processor():
    require_programs("g++")
    # Between them, these instantiate all code that is specific to AVX-512.
    names = "sliding/tile_worker.cc", "global/selection.cc", "inference/plans.cc"
    sources = [toolchain.SOURCES / "cpu" / name for name in names]
    toolchain.run_command(["g++", *CHECKED_FLAGS, "-march=x86-64-v4", "-fsyntax-only", *sources])
