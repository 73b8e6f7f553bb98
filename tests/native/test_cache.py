"""The cache, with a fake compiler. tests/deployment/test_install.py uses a real one."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ordpool_keras.native.build import cache


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ORDPOOL_KERAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class FakeCompiler:
    call_count = 0

    def __call__(self, directory):
        self.call_count += 1
        time.sleep(0.05)
        (directory / "library.so").write_bytes(b"machine code")
        return directory / "library.so"


def test_concurrent_first_uses_build_once_in_a_private_directory():
    compiler = FakeCompiler()
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(lambda _: cache.get_or_create_file("key", compiler), range(4)))
    assert compiler.call_count == 1
    assert library.parents[1].stat().st_mode & 0o777 == 0o700


def test_corrupt_file_is_rebuilt():
    library = cache.get_or_create_file("key", FakeCompiler())
    library.write_bytes(b"machine")
    assert cache.find_file("key") is None
    assert cache.get_or_create_file("key", FakeCompiler()).read_bytes() == b"machine code"


def test_interrupted_build_leaves_no_file():
    def interrupt_build(directory):
        FakeCompiler()(directory)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.get_or_create_file("key", interrupt_build)
    assert cache.find_file("key") is None


def test_world_writable_cache_is_ignored(root):
    cache.get_or_create_file("key", FakeCompiler()).parents[1].chmod(0o777)
    assert not cache.get_or_create_file("key", FakeCompiler()).is_relative_to(root)


def test_cache_owned_by_another_user_is_ignored(root, monkeypatch):
    directory, other = cache.get_or_create_file("key", FakeCompiler()).parents[1], os.geteuid() + 1
    directory.rename(root / str(other))
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert cache.find_file("key") is None


def test_unwritable_cache_falls_back_to_a_temporary_directory(root, capsys):
    root.write_text("A regular file, so that mkdir fails even for the superuser.")
    assert cache.get_or_create_file("key", FakeCompiler()).read_bytes() == b"machine code"
    assert "ORDPOOL_KERAS_CACHE" in capsys.readouterr().err


def test_read_only_cache_is_read(root, monkeypatch):
    library = cache.get_or_create_file("key", FakeCompiler())

    def raise_read_only(**_):
        raise PermissionError("Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_read_only)
    cache.write_state("other", "temporary state")
    assert cache.read_state("other") == "temporary state" and not list(root.glob("*/other"))
    assert cache.find_file("key") == library


def test_waiting_for_the_lock_prints_a_message(capsys):
    with ThreadPoolExecutor(1) as pool:
        with cache.lock_entry("key") as directory:
            waiting = pool.submit(cache.get_or_create_file, "key", FakeCompiler())
            stderr, deadline = "", time.monotonic() + 60
            while not stderr.endswith("\n") and time.monotonic() < deadline:
                time.sleep(0.05)
                stderr += capsys.readouterr().err
            assert f"waiting for the lock on {directory}" in stderr and not waiting.done()
        assert waiting.result().read_bytes() == b"machine code"
