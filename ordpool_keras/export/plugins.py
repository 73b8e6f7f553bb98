"""Builds the serving plug-ins for this machine."""

import sys
from pathlib import Path

from ordpool_keras.native.build import builder, targets, toolchain

# The directory in custom_ops/bindings/ of each format's plug-in.
_DIRECTORIES = {"litert": "litert", "onnx": "onnxruntime"}


def build_plugin(format: str) -> Path:
    """Returns the path of a plug-in library for this machine, and compiles it on first use.

    The library contains the CPU kernel and needs neither Python nor this package. It is compiled
    for this processor, so it may not run on another.

    Args:
        format: `"litert"` for an external delegate, which `load_delegate` takes, or `"onnx"` for
            a custom-op library, which `SessionOptions.register_custom_ops_library` takes.

    Raises:
        OSError: If there is no C++ compiler, or the build fails.
    """
    check_format(format)
    library = targets.create_library_target(cuda_architectures=())
    flags, system = (*toolchain.COMMON_FLAGS, "-O2"), toolchain.get_system()
    sources = sorted((toolchain.SOURCES / "bindings" / _DIRECTORIES[format]).glob("*.cc"))
    units = [targets.TranslationUnit(source, flags, "") for source in sources]
    # Another build of the kernel, with the same symbols, may be loaded in the process.
    link_flags = (*system.link_flags, *(["-Wl,-Bsymbolic"] if sys.platform == "linux" else []))
    plugin = targets.Target(f"plugin-{format}", [*library.units, *units], link_flags)
    return builder.build_targets([plugin], f"the {format} plug-in", retry=True)[0]


def check_format(format: str) -> None:
    if format not in tuple(_DIRECTORIES):
        raise ValueError(f"`format` must be 'litert' or 'onnx'. Received: format={format!r}")
