"""The LiteRT delegate's parser and node, on random input under the sanitizers."""

import subprocess
import sys
from pathlib import Path

import pytest

from ordpool_keras.native.build import builder, targets, toolchain

ITERATION_COUNT = 50_000
SANITIZER_FLAGS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all")


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="needs the linker option --wrap")
def test_random_metadata_is_memory_safe(tmp_path):
    sources = [
        *toolchain.SOURCES.glob("bindings/litert/*.cc"),
        Path(__file__).with_name("fuzz_delegate.cc"),
    ]
    flags = (*toolchain.LANGUAGE_FLAGS, *SANITIZER_FLAGS, "-O1", "-Wall", "-Wextra", "-Werror")
    units = [targets.TranslationUnit(source, flags, "") for source in sources]
    objects = builder.compile_units([*units, *targets.create_library_target(()).units])
    wrap_flag = "-Wl,--wrap=ordpool_create_plan,--wrap=ordpool_run_plan"
    link_flags = [*SANITIZER_FLAGS, "-pthread", wrap_flag]
    program = tmp_path / "fuzz_delegate"
    toolchain.run_command([*toolchain.find_compiler(), *objects, *link_flags, "-o", program])
    result = subprocess.run([program, str(ITERATION_COUNT)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    rejected_count, replaced_count, computed_count = map(int, result.stdout.split())
    # The inputs reach each outcome: a fallback, an error when invoked, and a result.
    outcome_counts = rejected_count, replaced_count - computed_count, computed_count
    assert min(outcome_counts) > ITERATION_COUNT // 20
