"""Finds, builds and loads the library together with the shim for Keras' backend."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ordpool_keras.native import c_api
from ordpool_keras.native.bindings import Kernel, get_binding
from ordpool_keras.native.build import builder, cuda, targets
from ordpool_keras.native.build.toolchain import KernelUnavailableError


class KernelFiles(NamedTuple):
    library: Path
    shim: Path


def get_required_architectures() -> tuple[str, ...]:
    """Returns the CUDA architectures of the GPUs that the framework uses."""
    accelerators = get_binding().get_accelerators()
    architectures = cuda.get_local_architectures() if accelerators == {"gpu"} else ()
    if accelerators and not architectures:
        # A CPU-only kernel would copy the tensors to the host and back.
        raise KernelUnavailableError(f"unsupported devices: {sorted(accelerators)}")
    return architectures


def describe_build(cuda_architectures: Sequence[str]) -> str:
    return f"{get_binding().FRAMEWORK} on {', '.join(('CPU', *cuda_architectures))}"


def find_kernel(cuda_architectures: Sequence[str]) -> KernelFiles | None:
    paths = builder.find_targets(_create_targets(cuda_architectures))
    return KernelFiles(*paths) if paths else None


def build_kernel(
    cuda_architectures: Sequence[str] | None = None, retry: bool = False
) -> KernelFiles:
    """Builds the files that are not cached. Repeats a failed build only if `retry` is true."""
    if cuda_architectures is None:
        cuda_architectures = get_required_architectures()
    architectures = sorted(set(cuda_architectures))
    description = f"the pooling kernel for {describe_build(architectures)}"
    return KernelFiles(*builder.build_targets(_create_targets(architectures), description, retry))


# At most one entry, because a process can register its ops only once.
_loaded: list[tuple[KernelFiles, Kernel]] = []


def load_kernel(files: KernelFiles) -> Kernel:
    """Returns the binding's kernel. Graphs do not use it until `Kernel.set_enabled` is called."""
    if not _loaded:
        library = c_api.Library(files.library)
        _loaded.append((files, get_binding().create_kernel(library, files.shim)))
    loaded_files, kernel = _loaded[0]
    if [path.name for path in loaded_files] != [path.name for path in files]:
        raise KernelUnavailableError(
            f"another build is loaded ({loaded_files.library}); restart the process"
        )
    return kernel


def _create_targets(cuda_architectures: Sequence[str]) -> list[targets.Target]:
    return [targets.create_library_target(cuda_architectures), get_binding().create_shim_target()]
