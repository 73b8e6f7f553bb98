"""Input beyond a stated limit is rejected before it takes memory, disk space or time."""

import contextlib
import gzip
import re
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ordpool_keras.experiments import load_dataset
from ordpool_keras.experiments.data import read_samples

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_DATA")


@contextlib.contextmanager
def limit_resources(extra_memory=100 << 20, file_size=1 << 20):
    """Caps the growth of this process's private memory, and the size of the files it writes."""
    import resource

    used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    limits = {resource.RLIMIT_DATA: used + extra_memory, resource.RLIMIT_FSIZE: file_size}
    with contextlib.ExitStack() as stack:
        for kind, limit in limits.items():
            stack.callback(resource.setrlimit, kind, previous := resource.getrlimit(kind))
            resource.setrlimit(kind, (limit, previous[1]))
        yield


def assert_rejected(message, source, **options):
    with pytest.raises(ValueError, match=message), limit_resources():
        load_dataset(source, **options)


@pytest.fixture
def root(tmp_path):
    for index in range(4):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), index).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    return tmp_path


def test_memory_cap_is_effective():
    with pytest.raises(MemoryError), limit_resources():
        np.ones(400 << 20, "uint8")


def test_pixel_limit(root):
    Image.new("1", (9000, 9000)).save(root / "a/large.png")
    assert_rejected(r"large\.png: the limit is 67,108,864 pixels.*9000×9000", root)


def test_pixel_limit_of_16_bit_color(root):
    (root / "a/large.ppm").write_bytes(b"P6 9000 9000 65535\n" + bytes(100))
    assert_rejected(r"large\.ppm: the limit is", root)


def test_image_size_limit():
    assert_rejected("each from 1 to 4096", "digits", image_size=(60000, 60000))


def test_class_limit(tmp_path):
    labels = np.arange(20_000)
    np.savez(tmp_path / "data.npz", x=labels[:, None], y=labels)
    assert_rejected("at most 5,000 classes.*20,000", tmp_path / "data.npz")


def test_sample_limit(tmp_path):
    zeros = np.zeros((10_000_001, 1), "uint8")
    np.savez_compressed(tmp_path / "data.npz", x=zeros, y=zeros)
    with pytest.raises(ValueError, match="1 to 10,000,000"), limit_resources(file_size=20 << 20):
        load_dataset(tmp_path / "data.npz")


def test_nesting_limit(root):
    root.joinpath(*"a" * 40).mkdir(parents=True)
    assert_rejected("at most 32 deep", root)


def test_directories_linked_in_pairs_are_listed_once(root):
    for level in range(30):  # 2**30 paths
        (root / f".{level}").mkdir()
        for link in "xy":
            (root / (f".{level - 1}" if level else "a") / link).symlink_to(root / f".{level}")
    Image.new("L", (4, 4), 9).save(root / ".29/last.png")
    with limit_resources():
        dataset = load_dataset(root)
    assert len(dataset.train) + len(dataset.test) == 5


def test_npz_expansion_limit(tmp_path):
    np.savez(path := tmp_path / "data.npz", y=[0, 1])
    header = {"descr": "|u1", "fortran_order": False, "shape": (2, 150 << 20)}
    options = {"compression": zipfile.ZIP_DEFLATED, "compresslevel": 1}
    with zipfile.ZipFile(path, "a", **options) as archive, archive.open("x.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(stream, header)
        stream.writelines([bytes(1 << 20)] * 300)
    assert_rejected("may expand to 100 times", path)


def test_data_beyond_the_declared_shape_is_not_expanded(tmp_path):
    for kind in ("images", "labels"):
        content = struct.pack(">HBBI", 0, 8, 1, 2) + bytes(4 << 20)
        (tmp_path / f"train-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    assert_rejected("truncated or damaged", tmp_path)


def test_memory_for_bags_follows_the_batch(tmp_path):
    lengths = [20_000] * 12 + [50] * 288  # 63 MB, but 1.5 GB if padded to the longest
    for index, length in enumerate(lengths):
        np.save(tmp_path / f"{index}.npy", np.full((length, 64), index, "float32"))
    (table := tmp_path / "bags.csv").write_text("".join(f"{i}.npy,{i % 2}\n" for i in range(300)))
    with limit_resources(extra_memory=40 << 20, file_size=100 << 20):
        dataset = load_dataset(table)
        assert sum(len(fold.test) for fold in dataset.iter_folds(3)) == 300
        assert dataset.train.get_batch([0, -1]).inputs[0].shape == (2, 20_000, 64)
        assert read_samples(table, dataset.describe()).lengths.tolist() == lengths
