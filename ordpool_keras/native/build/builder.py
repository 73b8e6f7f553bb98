"""Builds targets into the cache: in parallel, under a lock, and recording failures."""

import functools
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from ordpool_keras.native.build import cache, toolchain
from ordpool_keras.native.build.targets import Target, TranslationUnit
from ordpool_keras.native.build.toolchain import KernelUnavailableError

RETRY_HINT = "run `ordpool build` to retry"


def find_targets(targets: Sequence[Target]) -> list[Path] | None:
    """Returns the cached file of each target, or None if any is missing."""
    paths = [path for target in targets if (path := cache.find_file(target.key))]
    return paths if len(paths) == len(targets) else None


def build_targets(targets: Sequence[Target], description: str, retry: bool = False) -> list[Path]:
    """Returns the file of each target, and builds those that are not cached.

    Args:
        targets: Each is linked against those before it.
        description: Names the targets in the message that is printed before a build.
        retry: Whether to repeat a build that has already failed with the same compiler.
    """
    if paths := find_targets(targets):
        return paths
    for target in targets:
        if target.nvcc:
            target.nvcc.require_path()
    compiler = os.path.realpath(toolchain.find_compiler()[0])
    target_keys = (target.key for target in targets)
    build_key = f"build-{cache.compute_digest(*target_keys, compiler, os.path.getmtime(compiler))}"
    with cache.lock_entry(build_key):
        if paths := find_targets(targets):
            return paths
        if not retry and (failure := cache.read_state(build_key)):
            raise KernelUnavailableError(f"the previous build failed ({RETRY_HINT}): {failure}")
        cache.write_state(build_key, "")
        print(f"ordpool_keras: compiling {description} (once)", file=sys.stderr)
        try:
            return _compile_and_link(targets)
        except KernelUnavailableError as error:
            cache.write_state(build_key, str(error))
            raise


def compile_units(units: Sequence[TranslationUnit]) -> list[Path]:
    """Returns the object file of each unit. The first error cancels the pending compilations."""
    executor = ThreadPoolExecutor(toolchain.get_system().count_cores())
    try:
        jobs = [executor.submit(cache.get_or_create_file, unit.key, unit.compile) for unit in units]
        for job in as_completed(jobs):
            job.result()
    finally:
        executor.shutdown(cancel_futures=True)
    return [job.result() for job in jobs]


def _compile_and_link(targets: Sequence[Target]) -> list[Path]:
    # Reversed, because TensorFlow's shim is the slowest unit and should start first.
    missing = [target for target in reversed(targets) if not cache.find_file(target.key)]
    compile_units([unit for target in missing for unit in target.units])
    paths: list[Path] = []
    for target in targets:
        paths.append(cache.get_or_create_file(target.key, functools.partial(_link, target, paths)))
    return paths


def _link(target: Target, libraries: Sequence[Path], directory: Path) -> Path:
    return target.link([*compile_units(target.units), *libraries], directory)
