import gzip
import struct
import tracemalloc

import numpy as np
import pytest

from ordpool_keras.experiments import load_dataset

SPELLINGS = {
    "original": ("{}-images-idx3-ubyte.gz", "{}-labels-idx1-ubyte.gz", "t10k"),
    "unpacked": ("{}-images.idx3-ubyte", "{}-labels.idx1-ubyte", "t10k"),
    "emnist": (
        "emnist-letters-{}-images-idx3-ubyte.gz",
        "emnist-letters-{}-labels-idx1-ubyte",
        "test",
    ),
    "kannada": ("X_kannada_MNIST_{}-idx3-ubyte.gz", "y_kannada_MNIST_{}-idx1-ubyte.gz", "test"),
    "upper case": ("{}-IMAGES-IDX3-UBYTE.GZ", "{}-LABELS-IDX1-UBYTE.GZ", "TEST"),
}


def write_idx(path, array):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    data += array.astype("uint8").tobytes()
    path.write_bytes(gzip.compress(data) if path.suffix.lower() == ".gz" else data)


@pytest.fixture
def arrays(stripes):
    (x, y), (x_test, y_test) = stripes(4, (6, 9)), stripes(2, (6, 9), seed=1)
    return {"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test}


def write_idx_directory(directory, arrays, spelling="original"):
    images, labels, test = SPELLINGS[spelling]
    for split_name, word in (("train", "train"), ("test", test)):
        write_idx(directory / images.format(word), arrays[f"x_{split_name}"])
        write_idx(directory / labels.format(word), arrays[f"y_{split_name}"])


def assert_matches_arrays(dataset, arrays):
    for split_name in ("train", "test"):
        split = getattr(dataset, split_name)
        np.testing.assert_array_equal(split.images[..., 0], arrays[f"x_{split_name}"])
        np.testing.assert_array_equal(split.labels, arrays[f"y_{split_name}"])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_idx_directory(tmp_path, arrays, spelling):
    write_idx_directory(tmp_path, arrays, spelling)
    (tmp_path / "README.txt").write_text("not an array")
    (tmp_path / "._train-images-idx3-ubyte.gz").write_text("not an array")
    assert_matches_arrays(load_dataset(tmp_path), arrays)


def test_idx_file_beside_its_unpacked_copy(tmp_path, arrays):
    write_idx_directory(tmp_path, arrays)
    write_idx(tmp_path / "train-images-idx3-ubyte", arrays["x_train"])
    assert_matches_arrays(load_dataset(tmp_path), arrays)


@pytest.mark.parametrize("spelling", ["original", "unpacked"])
@pytest.mark.parametrize("length", [0, 10, 200])
def test_truncated_idx(tmp_path, arrays, spelling, length):
    write_idx_directory(tmp_path, arrays, spelling)
    path = tmp_path / SPELLINGS[spelling][0].format("train")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        load_dataset(tmp_path)


def test_missing_idx_file(tmp_path, arrays):
    write_idx_directory(tmp_path, arrays)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(ValueError, match="one array of test labels"):
        load_dataset(tmp_path)


def test_npz_with_keras_keys(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    assert_matches_arrays(load_dataset(tmp_path / "data.npz"), arrays)
    assert_matches_arrays(load_dataset(tmp_path), arrays)


def test_npz_for_each_split(tmp_path, arrays):
    for split_name, name in (("train", "training-images"), ("test", "testing-images")):
        images = np.asfortranarray(arrays[f"x_{split_name}"])
        np.savez_compressed(tmp_path / name, images=images, labels=arrays[f"y_{split_name}"])
    assert_matches_arrays(load_dataset(tmp_path), arrays)


def test_npz_for_each_array(tmp_path, arrays):
    for key, array in arrays.items():
        np.savez(tmp_path / f"kmnist-{key[2:]}-{'imgs' if key[0] == 'x' else 'labels'}", array)
    assert_matches_arrays(load_dataset(tmp_path), arrays)


@pytest.mark.parametrize(
    ("encode", "names"),
    [
        (lambda y: y + 1, ("1", "2", "3")),
        (lambda y: 5.0 * y[:, None], ("0", "5", "10")),
        (lambda y: np.eye(3)[y], ("0", "1", "2")),
        (lambda y: np.array(["ant", "bee", "cat"])[y], ("ant", "bee", "cat")),
    ],
)
def test_label_forms(tmp_path, arrays, encode, names):
    labels = {key: encode(arrays[key]) for key in ("y_train", "y_test")}
    np.savez(tmp_path / "data.npz", **arrays | labels)
    dataset = load_dataset(tmp_path / "data.npz")
    assert dataset.class_names == names
    assert_matches_arrays(dataset, arrays)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_train": np.arange(11) % 3}, "12 samples but 11 labels"),
        ({"y_test": np.arange(6)}, r"no training sample: \[3, 4, 5\]"),
        ({"y_train": np.linspace(0, 1, 12)}, "whole numbers"),
        ({"groups": np.arange(12)}, r"data.npz\[groups\] must contain its split"),
        ({"y_train": np.zeros(12)}, "two classes"),
        ({"y_train": np.array([{}] * 12)}, "never unpickled"),
        ({"x_train": np.zeros((12, 1, 6, 9))}, r"channels-first.*\(1, 6, 9\)"),
        ({"x_train": np.full((12, 6, 9), np.nan)}, "NaN"),
        ({"x_test": np.zeros((6, 7, 9))}, r"one shape.*\(7, 9, 1\)"),
    ],
)
def test_invalid_arrays_raise_value_error(tmp_path, arrays, change, message):
    np.savez(tmp_path / "data.npz", **arrays | change)
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (54, 1)), ("int32", (54,))])
def test_sequences(tmp_path, arrays, dtype, shape):
    rows = {key: arrays[key].reshape(-1, 54).astype(dtype) for key in ("x_train", "x_test")}
    np.savez(tmp_path / "data.npz", **arrays | rows)
    assert load_dataset(tmp_path / "data.npz").input_shape == shape
    with pytest.raises(ValueError, match="requires images"):
        load_dataset(tmp_path / "data.npz", image_size=(3, 3))


def test_truncated_npz(tmp_path, arrays):
    path = tmp_path / "data.npz"
    np.savez(path, **arrays)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match=r"data\.npz is truncated"):
        load_dataset(path)


@pytest.mark.parametrize("source", ["./absent", "absent.npz", "absent.csv", "/absent/directory"])
def test_missing_path(source):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_dataset(source)


def test_resizing(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    dataset = load_dataset(tmp_path / "data.npz", image_size=(3, 3))
    assert dataset.input_shape == (3, 3, 1)
    np.testing.assert_array_equal(dataset.test.images.mean((2, 3)).argmax(1), dataset.test.labels)


def test_pixels_stay_out_of_memory(tmp_path):
    images, labels = np.zeros((1000, 256, 256), "uint8"), np.arange(1000) % 2
    path = tmp_path / "data.npz"
    np.savez_compressed(path, x_train=images, y_train=labels, x_test=images[:2], y_test=labels[:2])
    tracemalloc.start()
    fingerprint = load_dataset(path).fingerprint
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert fingerprint
    assert peak < images.nbytes / 4


def test_fingerprint_follows_content_alone(tmp_path, arrays):
    write_idx_directory(tmp_path, arrays)
    original = load_dataset(tmp_path).fingerprint
    np.savez(tmp_path / "same.npz", **arrays)
    arrays["x_test"][-1, -1, -1] ^= 1
    np.savez(tmp_path / "other.npz", **arrays)
    assert load_dataset(tmp_path / "same.npz").fingerprint == original
    assert load_dataset(tmp_path / "other.npz").fingerprint != original


def test_groups_and_unused_keys(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays, groups_train=np.arange(12) // 2, mean=0)
    (tmp_path / "README.txt").write_text("not an array")
    dataset = load_dataset(tmp_path)
    assert dataset.train.groups.tolist() == (np.arange(12) // 2).tolist()
    assert dataset.notes == (
        "Not used, arrays (1): data.npz[mean]",
        "Not used, other files (1): README.txt",
    )


def test_npz_without_splits(tmp_path, arrays):
    np.savez(
        tmp_path / "data.npz", x=arrays["x_train"], y=arrays["y_train"], groups=np.arange(12) // 2
    )
    dataset = load_dataset(tmp_path / "data.npz")
    assert (len(dataset.train), len(dataset.test), len(set(dataset.test.groups))) == (6, 6, 3)


def test_volumes_with_several_labels(tmp_path):
    volumes = np.random.default_rng(0).random((10, 5, 6, 7))
    np.savez(tmp_path / "data.npz", images=volumes, labels=np.tri(10, 3))
    dataset = load_dataset(tmp_path / "data.npz", multi_label=True)
    assert (dataset.input_shape, dataset.train.labels.shape[1]) == ((5, 6, 7, 1), 3)


@pytest.mark.parametrize("source", [".", "Waves_TEST.tsv"])
@pytest.mark.parametrize(("last", "shape"), [("4", (3, 1)), ("NaN", (None, 1))])
def test_ucr_files(tmp_path, source, last, shape):
    (tmp_path / "Waves_TRAIN.tsv").write_text("-1\t0.5\t1e-1\t2\n1\t3\t4\t5\n")
    (tmp_path / "Waves_TEST.tsv").write_text(f"1\t2\t3\t{last}\n")
    dataset = load_dataset(tmp_path / source)
    assert (dataset.name, dataset.class_names, dataset.input_shape) == ("Waves", ("-1", "1"), shape)
    assert dataset.train.images[1].tolist() == [[3], [4], [5]]
    assert len(dataset.test.images[0]) == (2 if last == "NaN" else 3)


def test_published_files(shared):
    mnist, telugu = (load_dataset(shared / "data" / name) for name in ("mnist", "cmaterdb/telugu"))
    assert str(mnist) == "mnist: 10 classes, 60,000 training and 10,000 test samples of 28×28×1"
    assert mnist.test.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert str(telugu) == "telugu: 10 classes, 2,500 training and 500 test samples of 32×32×3"
