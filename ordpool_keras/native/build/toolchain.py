"""The C++ compiler, its flags and the sources."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ordpool_keras.native.build.systems import SYSTEMS, System

_PACKAGE = Path(__file__).parents[2]
# A wheel has the sources inside the package, and a clone has them beside it.
SOURCES = (_PACKAGE if (_PACKAGE / "custom_ops").is_dir() else _PACKAGE.parent) / "custom_ops"
LANGUAGE_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", f"-I{SOURCES}")
COMMON_FLAGS = (*LANGUAGE_FLAGS, "-DNDEBUG")
# The kernels view one buffer both as vectors and as their elements.
KERNEL_FLAGS = ("-O2", "-fno-strict-aliasing")


class KernelUnavailableError(OSError):
    """The kernel cannot be built or loaded, or has failed its self-check."""


def get_system() -> System:
    if sys.platform not in SYSTEMS:
        raise KernelUnavailableError(
            f"the build requires Linux or macOS. Received: sys.platform={sys.platform!r}"
        )
    return SYSTEMS[sys.platform]


def get_processor_flags() -> tuple[str, ...]:
    machine = platform.machine()
    if machine == "x86_64":
        # Tuned for a Zen core, GCC spills addresses to the vector registers that the networks need.
        return "-march=native", "-mtune=generic"
    return ("-mcpu=native",) if machine == "aarch64" else ()


def list_kernel_sources() -> list[Path]:
    """Returns the sources of the CPU back end, without the C interface."""
    return sorted([*SOURCES.glob("core/*.cc"), *SOURCES.glob("cpu/**/*.cc")])


def find_compiler() -> list[str]:
    """Returns the compiler command, with any flags in `CXX`."""
    try:
        configured = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise KernelUnavailableError(
            f"`CXX` must be a shell command ({error}). Received: CXX={os.environ['CXX']!r}"
        ) from error
    candidates = [configured] if configured else [["g++"], ["clang++"], ["c++"]]
    for program, *flags in candidates:
        if path := shutil.which(program):
            return [path, *flags]
    names = ", ".join(command[0] for command in candidates)
    raise KernelUnavailableError(
        f"no C++ compiler was found (tried {names}); install g++ or set CXX"
    )


def run_command(command: Sequence[str | Path]) -> str:
    """Returns the command's stdout and stderr. If it fails, raises with its error lines."""
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        lines = result.stdout.strip().splitlines()
        errors = [line for line in lines if re.search(r"\b(error|fatal|undefined)\b", line)]
        summary = f"{Path(command[0]).name} failed with status {result.returncode}"
        raise KernelUnavailableError("\n".join([summary, *(errors[:3] or lines[-3:])]))
    return result.stdout
