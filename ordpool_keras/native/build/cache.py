"""A per-user cache with a directory for each key.

An entry holds either a file that is named after its checksum, or a state string.
"""

import atexit
import contextlib
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_STATE_FILENAME = "state.txt"
# The temporary directory that this process writes to instead of each unusable cache root.
_fallback_roots: dict[Path, Path] = {}


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def find_file(key: str) -> Path | None:
    """Returns the file for `key`, if its checksum matches. `key` may contain the wildcard `*`."""
    candidates = _glob_private(f"{key}/ordpool-*")
    return next((path for path in candidates if path.name == _compute_filename(path)), None)


def get_or_create_file(key: str, create_file: Callable[[Path], Path]) -> Path:
    """`create_file` takes an empty directory, and returns the file that it wrote there."""
    if cached := find_file(key):
        return cached
    with lock_entry(key) as directory:
        if cached := find_file(key):
            return cached
        for stale_directory in directory.glob("work-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="work-", dir=directory) as work_directory:
            created = create_file(Path(work_directory))
            return created.replace(directory / _compute_filename(created))


@contextlib.contextmanager
def lock_entry(key: str) -> Iterator[Path]:
    """Yields the directory for `key`, locked against other processes and threads."""
    directory = _create_entry_directory(key)
    lock = filelock.FileLock(directory / "lock")
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        print(f"ordpool_keras: waiting for the lock on {directory}", file=sys.stderr)
        lock.acquire()
    try:
        yield directory
    finally:
        lock.release()


def read_state(key: str) -> str:
    return next((path.read_text() for path in _glob_private(f"{key}/{_STATE_FILENAME}")), "")


def write_state(key: str, state: str) -> None:
    (_create_entry_directory(key) / _STATE_FILENAME).write_text(state)


def _get_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ordpool_keras")
    parent = os.path.expanduser(os.environ.get("ORDPOOL_KERAS_CACHE") or default)
    return Path(parent, str(os.geteuid())).absolute()


def _glob_private(pattern: str) -> Iterator[Path]:
    """Yields the matches in those cache roots that no other user can write to."""
    root = _get_root()
    for directory in (_fallback_roots.get(root), root):
        if directory and _is_private(directory):
            yield from directory.glob(pattern)


def _create_entry_directory(key: str) -> Path:
    directory = _get_writable_root() / key
    directory.mkdir(exist_ok=True)
    return directory


def _get_writable_root() -> Path:
    root = _get_root()
    if root in _fallback_roots:
        return _fallback_roots[root]
    try:
        root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(root):
            raise PermissionError(f"{root} is accessible to other users")
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        print(f"ordpool_keras: cannot cache ({error}); see ORDPOOL_KERAS_CACHE", file=sys.stderr)
        directory = Path(tempfile.mkdtemp(prefix="ordpool_keras-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        return _fallback_roots.setdefault(root, directory)
    return root


def _is_private(directory: Path) -> bool:
    try:
        status = directory.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _compute_filename(path: Path) -> str:
    with path.open("rb") as file:
        return f"ordpool-{hashlib.file_digest(file, 'sha256').hexdigest()[:32]}{path.suffix}"
