"""Reading samples for `predict`."""

import json

import numpy as np
import pytest
from PIL import Image

from ordpool_keras.experiments.data import Dataset, Split, read_samples

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 7), "uint8")
BAGS = [np.full((length, 3), length, "float32") for length in (2, 5, 3, 4)]
FORMAT_2 = {"input_shape": [6, 7, 1], "input_dtype": "float32", "deep_bits": 16}


def describe(samples):
    split = Split(samples, np.arange(4) % 2)
    dataset = Dataset.from_splits("data", {"train": split, "test": split})
    return json.loads(json.dumps(dataset.describe()))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("description", [describe(PIXELS), FORMAT_2, {"input_shape": [6, 7]}])
def test_images_batches_and_single_arrays(description):
    Image.fromarray(PIXELS[0]).save("a.png")
    np.save("b.npy", PIXELS[1].astype("float64"))
    np.savez("c.npz", x_train=PIXELS[:2], x_test=PIXELS[2:], y_test=[0, 1])
    split = read_samples(["a.png", "b.npy", "c.npz"], description)
    assert split.files.tolist() == ["a.png", "b.npy", "c.npz[0]", "c.npz[1]"]
    np.testing.assert_array_equal(split.images.reshape(PIXELS.shape), PIXELS)


def test_image_batch_is_resized():
    np.save("large.npy", np.full((2, 12, 14), 255, "uint8"))
    np.testing.assert_allclose(read_samples("large.npy", FORMAT_2).images, 255, 1e-6)


@pytest.mark.parametrize(
    ("description", "array", "message"),
    [
        (FORMAT_2, np.where(PIXELS > 9, PIXELS, np.nan), "NaN"),
        (FORMAT_2, PIXELS / 255, "from 0 to 255; scale new samples alike"),
        (describe(PIXELS), PIXELS / 127.5 - 1, "scale new samples alike"),
        (describe(PIXELS / 255), PIXELS, "scale new samples alike"),
        (FORMAT_2, np.zeros((12, 14, 3)), r"shape \(6, 7, 1\).*\(12, 14, 3\)"),
        (FORMAT_2, np.zeros((12, 14, 1)), r"shape \(6, 7, 1\)"),
        (FORMAT_2, np.zeros((0, 6, 7)), "no samples"),
        (describe(BAGS), np.zeros((5, 4)), r"shape \(None, 3\)"),
        (describe(BAGS), np.zeros((0, 3)), "no samples"),
    ],
)
def test_invalid_array_raises_value_error(description, array, message):
    np.save("new.npy", array)
    with pytest.raises(ValueError, match=message):
        read_samples("new.npy", description)


def test_no_file_is_skipped_silently(tmp_path):
    Image.fromarray(PIXELS[0]).save("a.png")
    for name in ("b.heic", "notes.doc"):
        (tmp_path / name).write_text("not readable")
    with pytest.raises(ValueError, match=r"b\.heic is an image of an unsupported type"):
        read_samples(".", FORMAT_2)
    with pytest.warns(UserWarning, match=r"Not used.*\(1\): notes\.doc"):
        assert len(read_samples(".", FORMAT_2, exclude=["*.heic"])) == 1
    with pytest.raises(ValueError, match="trained on arrays"):
        read_samples("a.png", describe(PIXELS / 255))


def test_directory_of_bags():
    for index, bag in enumerate(BAGS):
        np.save(f"{index}.npy", bag)
    split = read_samples(".", describe(BAGS))
    assert split.lengths.tolist() == [2, 5, 3, 4]
    np.testing.assert_array_equal(np.vstack(split.images), np.vstack(BAGS))


def test_ucr_file(tmp_path):
    (tmp_path / "Waves_TEST.tsv").write_text("1\t0.5\t1.5\tNaN\n2\t2\t3\t4\n")
    split = read_samples("Waves_TEST.tsv", describe([bag[:, 0] for bag in BAGS]))
    assert [series[:, 0].tolist() for series in split.images] == [[0.5, 1.5], [2, 3, 4]]


def test_several_inputs_are_matched_by_heading(tmp_path):
    description = describe({"image": PIXELS, "sound": BAGS})
    Image.fromarray(PIXELS[0]).save("a.png")
    np.save("a.npy", BAGS[0])
    (tmp_path / "new.csv").write_text("sound,image\na.npy,\n,a.png\na.npy,a.png\n")
    split = read_samples("new.csv", description)
    assert split.files.tolist() == ["a.npy", "a.png", "a.png + a.npy"]
    (images, sounds), _, present, _ = split.get_batch([0, 1])
    assert present.tolist() == [[False, True], [True, False]]
    np.testing.assert_array_equal(images[..., 0], [0 * PIXELS[0], PIXELS[0]])
    np.testing.assert_array_equal(sounds, [BAGS[0], 0 * BAGS[0]])
    with pytest.raises(ValueError, match=r"table with the columns \['image', 'sound'\]"):
        read_samples("a.png", description)
