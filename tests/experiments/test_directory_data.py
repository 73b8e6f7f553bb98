"""Data sets with one directory for each class."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from ordpool_keras.experiments import load_dataset


@pytest.fixture
def write_tree(tmp_path):
    """Writes `count` distinct images into each directory."""
    rng = np.random.default_rng(0)

    def write(*directories, count=2, suffix=".png", size=(6, 6)):
        for directory in directories:
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                image = Image.fromarray(rng.integers(0, 256, size, "uint8"))
                image.save(tmp_path / directory / f"{index}{suffix}")
        return tmp_path

    return write


def get_sizes(dataset):
    return {name: len(split) for name, split in dataset.splits.items()}


def test_a_fifth_of_each_class_is_held_out(write_tree):
    root = write_tree("a", "b/nested", "c", count=10, suffix=".PNG")
    dataset = load_dataset(root)
    assert np.bincount(dataset.test.labels).tolist() == [2, 2, 2]
    assert len({*dataset.train.files, *dataset.test.files}) == 30
    for split in (dataset.train, dataset.test):
        for file, image, label in zip(split.files, split.images, split.labels, strict=True):
            np.testing.assert_array_equal(image[..., 0], Image.open(root / file))
            assert file[0] == dataset.class_names[label]


def test_every_unused_file_is_reported(write_tree):
    root = write_tree("Train/stop", "Train/yield", "Test", "runs/first", ".ipynb_checkpoints")
    for name in ("labels.csv", "Train/stop/Thumbs.db", "Train/stop/._0.png"):
        (root / name).write_text("not an image")
    for name in ("settings.json", "results.json"):
        (root / "runs/first" / name).write_text("{}")
    assert load_dataset(root).notes == (
        "Not used, no labels or split (1): Test/ (2 files)",
        "Not used, other files (3): Train/stop/Thumbs.db, labels.csv, runs/first/",
        "The train split is Train/",
        "No test split was given: 20% is held out.",
    )


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (("Train", "Test"), {"train": 2, "test": 4}),
        (("trainset", "testset"), {"train": 2, "test": 4}),
        (("seg_train", "val"), {"train": 2, "test": 4}),
        (("training", "dev", "testing", "extra"), {"train": 2, "validation": 4, "test": 6}),
    ],
)
def test_split_directories(write_tree, directories, expected):
    for count, name in enumerate(directories, start=1):
        root = write_tree(f"{name}/a", f"{name}/b", count=count, suffix=".bmp")
    assert get_sizes(load_dataset(root)) == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train/a train/b holdout/a", r"one directory for each split.*'holdout'"),
        ("train/a train/b test/a testing/a", r"one directory for each split.*'testing'"),
        ("learn/a learn/b test/a", "named like splits"),
        ("a/train a/test b/train b/test", "named like splits"),
        ("train test", "no class directories in them"),
        ("", "contains no IDX files"),
    ],
)
def test_ambiguous_layout_raises_value_error(write_tree, directories, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_tree(*directories.split()))


def test_class_absent_from_test_split_shifts_no_label(write_tree):
    root = write_tree("train/a", "train/b", "train/c", "test/b", "test/c")
    assert load_dataset(root).test.labels.tolist() == [1, 1, 2, 2]


def test_class_may_be_named_train(write_tree):
    assert load_dataset(write_tree("bus", "train")).class_names == ("bus", "train")


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="Other systems require UTF-8 names.")
def test_class_name_need_not_be_utf8(write_tree):
    assert load_dataset(write_tree("a", os.fsdecode(b"\xe9"))).class_names == ("\\xe9", "a")


def test_mixed_sizes_and_colors(write_tree):
    root = write_tree("a", "b", size=(90, 180))
    Image.new("RGB", (7, 500), "red").save(root / "a/red.JPEG")
    assert load_dataset(root).input_shape == (32, 64, 3)
    assert load_dataset(root, image_size=(100, 20)).input_shape == (100, 20, 3)


def test_class_directories_of_arrays(tmp_path):
    for length in range(1, 9):
        (tmp_path / "ab"[length % 2]).mkdir(exist_ok=True)
        np.save(tmp_path / "ab"[length % 2] / f"{length}.npy", np.ones((length, 3)))
    dataset = load_dataset(tmp_path)
    assert dataset.input_shape == (None, 3)
    assert [int(file[2]) for file in dataset.train.files] == dataset.train.lengths.tolist()


def test_nested_copy_raises_value_error(write_tree):
    root = write_tree("sick", "well", count=5)
    for name in ("sick", "well"):
        shutil.copytree(root / name, root / "zcells" / name)
    with pytest.raises(ValueError, match="zcells/ repeats other class directories: 10 of its 10"):
        load_dataset(root)
    assert load_dataset(root, exclude=["zcells/*"]).class_names == ("sick", "well")


def test_copies_within_a_class_stay_in_one_split(write_tree):
    root = write_tree("a/first", "b/first", count=10)
    for name in "ab":
        shutil.copytree(root / name / "first", root / name / "second")
    dataset = load_dataset(root)
    assert get_sizes(dataset) == {"train": 32, "test": 8}
    assert not set(map(bytes, dataset.train.images)) & set(map(bytes, dataset.test.images))


def test_unsupported_image_type_raises_value_error(write_tree):
    root = write_tree("a", "b", suffix=".jfif")
    (root / "phone").mkdir()
    (root / "phone/1.HEIC").write_text("unsupported")
    with pytest.raises(ValueError, match=r"1\.HEIC .* --exclude '\*\.HEIC'"):
        load_dataset(root)
    assert "phone/1.HEIC" in load_dataset(root, exclude=["*.heic"]).summarize()


def test_links_add_no_samples(write_tree):
    root = write_tree("data/a", "elsewhere", count=10) / "data"
    links = {"b": "../elsewhere", "a/up": "..", "here": ".", "a/again.png": "1.png"}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert get_sizes(load_dataset(root)) == {"train": 16, "test": 4}
    (root / "a/other").symlink_to("../b")
    with pytest.raises(ValueError, match="one file, reached through a link"):
        load_dataset(root)


@pytest.mark.parametrize(
    ("mask", "pattern"),
    [("0.png", "*.png"), ("0_mask.png", "*_mask.png"), ("masks/7.png", "*/masks/*")],
)
def test_masks_are_not_samples(write_tree, mask, pattern):
    root = write_tree("a", "mask_off", "mask", suffix=".jpg")
    assert len(load_dataset(root).class_names) == 3
    (root / "a" / mask).parent.mkdir(exist_ok=True)
    Image.new("L", (6, 6)).save(root / "a" / mask)
    with pytest.raises(ValueError) as error:
        load_dataset(root)
    assert f"--exclude '{pattern}'" in str(error.value)
    assert sum(get_sizes(load_dataset(root, exclude=[])).values()) == 7
    assert "a/" + mask in load_dataset(root, exclude=[pattern]).summarize()
