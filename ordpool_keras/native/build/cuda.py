"""Finds the CUDA toolkit and the local GPUs, and provides nvcc's commands and flags."""

import ctypes
import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ordpool_keras.native.build import toolchain

# CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_CAPABILITY_ATTRIBUTES = (75, 76)
_SYSTEM_NVCC = "/usr/local/cuda/bin/nvcc"


def find_nvcc() -> Path | None:
    """Searches `CUDA_HOME`, `CUDA_PATH`, `PATH`, /usr/local/cuda and pip's packages, in order."""
    toolkits = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    candidates = [*(f"{root}/bin/nvcc" for root in toolkits), "nvcc", _SYSTEM_NVCC]
    for directory in sys.path:  # pip installs nvidia/cu13/bin/nvcc. The latest CUDA comes first.
        candidates += sorted(map(str, Path(directory).glob("nvidia/cu*/bin/nvcc")), reverse=True)
    return next(map(Path, filter(None, map(shutil.which, candidates))), None)


def load_driver() -> ctypes.CDLL | None:
    """Returns NVIDIA's driver library, if it is installed. Does not initialize CUDA."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def get_local_architectures() -> tuple[str, ...]:
    """Returns the visible GPUs' architectures, such as `("sm_75",)`. Creates no CUDA context."""
    driver, count = load_driver(), ctypes.c_int()
    if not driver or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    architectures = set()
    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        failed = driver.cuDeviceGet(ctypes.byref(device), ordinal) or any(
            driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
            for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True)
        )
        if not failed:
            architectures.add(f"sm_{major.value}{minor.value}")
    return tuple(sorted(architectures))


def get_driver_version() -> str:
    """Returns the latest CUDA version that the driver supports, and the driver's release."""
    version, release = ctypes.c_int(), Path("/proc/driver/nvidia/version")
    if driver := load_driver():
        driver.cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value} {release.read_text() if release.exists() else ''}"


def get_nvcc_command(nvcc: Path) -> list[str]:
    """Returns nvcc, with the C++ compiler of the rest of the build as its host compiler."""
    compiler = toolchain.find_compiler()
    # nvcc takes one program, so it cannot use a launcher such as ccache.
    programs = list(itertools.takewhile(lambda word: not word.startswith("-"), compiler))
    # It splits the host compiler's flags at commas, and passes them to a shell.
    flags = (shlex.quote(flag).replace(",", "\\,") for flag in compiler[len(programs) :])
    return [str(nvcc), f"-ccbin={programs[-1]}", *(f"-Xcompiler={flag}" for flag in flags)]


def get_compile_flags(architectures: Sequence[str]) -> list[str]:
    """Returns flags for `nvcc -c`. They emit no PTX, which an older driver could not compile."""
    flags = [
        "-std=c++17",
        "-O2",
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        "-Xcompiler=-fPIC,-fvisibility=hidden",
    ]
    for architecture in architectures:
        match = re.fullmatch(r"sm_([0-9]{2,3}[af]?)", architecture)
        if not match:
            raise ValueError(
                "`architecture` must have the form 'sm_75'. "
                f"Received: architecture={architecture!r}"
            )
        flags.append(f"-gencode=arch=compute_{match[1]},code={architecture}")
    return flags


def get_link_flags(nvcc: Path) -> list[str]:
    """Returns the flags that follow the objects to link a private copy of the CUDA runtime."""
    # `nvcc` is often a wrapper script outside its toolkit, so query it for its library paths.
    dry_run = toolchain.run_command(
        [*get_nvcc_command(nvcc), "--dryrun", "-x", "cu", "-c", os.devnull]
    )
    library_paths = shlex.split(" ".join(re.findall(r"^#\$ LIBRARIES=(.*)", dry_run, re.MULTILINE)))
    hide_runtime = "-Wl,--exclude-libs,libcudart_static.a"
    return [*library_paths, "-lcudart_static", hide_runtime, "-ldl", "-lrt", "-pthread"]
