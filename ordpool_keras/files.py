"""Writes files so that a failure leaves the previous content."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def name_path_on_full_disk(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds `path` to the error of a `write` on a full disk, which has no file name."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` once it is completely written."""
    partial = path.with_name(f".partial-{path.name}")
    try:
        with name_path_on_full_disk(path):
            yield partial
        if partial.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.exists():
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)
