"""The data model: batches, hold-outs, folds and the summary."""

import json

import numpy as np
import pytest

from ordpool_keras.experiments.data import Dataset, Split, draw_hold_out, load_dataset


def make_samples(count, shape=(3,), seed=0):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype("float32")


def make_bags(lengths):
    return [make_samples(length, (4,), seed) for seed, length in enumerate(lengths)]


def make_dataset(samples, labels, multi_label=False, **fields):
    splits = {"train": Split(samples, labels, **fields)}
    return Dataset.from_splits("data", splits, multi_label=multi_label)


def test_bags_are_padded_to_the_batch_maximum():
    bags, labels = make_bags([2, 5, 900, 3]), np.arange(4) % 2
    splits = {"train": Split(bags, labels), "test": Split(make_bags([7, 7]), labels[:2])}
    dataset = Dataset.from_splits("bags", splits)
    assert dataset.input_shape == (None, 4)
    assert dataset.train.lengths.tolist() == [2, 5, 900, 3]
    (inputs,), (mask,), present, batch_labels = dataset.train.get_batch([3, 1])
    assert (inputs.shape, present, batch_labels.tolist()) == ((2, 5, 4), None, [1, 1])
    np.testing.assert_array_equal(inputs[mask], np.concatenate([bags[3], bags[1]]))
    assert not inputs[~mask].any()
    assert dataset.test.get_batch([0], lambda length: 8).masks[0].tolist() == [[True] * 7 + [False]]
    np.testing.assert_array_equal(np.vstack(list(dataset.train.iter_chunks())), np.vstack(bags))


def test_absent_modalities_are_zero_and_excluded_from_statistics():
    images, sounds = make_samples(4, (5, 5)), make_bags([2, 3, 4, 5])
    images[0], sounds[1] = np.nan, None
    present = np.arange(8).reshape(4, 2) > 0
    split = Split({"image": images, "sound": sounds}, np.arange(4) % 2, present=present)
    dataset = Dataset.from_splits("pairs", {"train": split, "test": split})
    assert dataset.input_shape == [(5, 5, 1), (None, 4)]
    batch = dataset.train.get_batch([0, 1])
    assert batch.present.tolist() == [[False, True], [True, False]]
    assert not batch.inputs[0][0].any()
    assert batch.masks[1].tolist() == [[True, True], [False, False]]
    np.testing.assert_array_equal(next(dataset.train.iter_chunks(0))[..., 0], images[1:])
    assert "1 without image, 1 without sound" in dataset.summarize()
    inputs = json.loads(json.dumps(dataset.describe()))["inputs"]
    assert [(i["name"], i["shape"]) for i in inputs] == [("image", [5, 5, 1]), ("sound", [None, 4])]


def test_fingerprint_depends_on_bag_boundaries():
    values, labels = make_samples(12), np.arange(4) % 2
    splits = [Split(np.split(values, bounds), labels) for bounds in ([2, 5, 9], [3, 5, 9])]
    first, second = (Dataset.from_splits("bags", {"train": s, "test": s}) for s in splits)
    assert first.fingerprint != second.fingerprint


def test_hold_out_without_duplicates_is_the_plain_draw():
    split = Split(make_samples(50), np.arange(50) % 3, groups=np.arange(50) // 2)
    np.testing.assert_array_equal(
        split.hold_out(0.2)[1], draw_hold_out(split.labels, 0.2, split.groups)[1]
    )


@pytest.mark.parametrize("groups", [None, np.arange(200) // 2])
def test_identical_samples_stay_on_one_side(groups):
    values = np.random.default_rng(0).permutation(np.arange(200) % 170)
    dataset = make_dataset(values[:, None], values % 2, groups=groups)
    kept, held = dataset.train.hold_out(0.25)
    pairs = [
        (dataset.train, dataset.test),
        (dataset.train.select(kept), dataset.train.select(held)),
    ]
    for first, second in [*pairs, *((fold.train, fold.test) for fold in dataset.iter_folds(4))]:
        assert 0.1 < len(second) / (len(first) + len(second)) < 0.35
        assert not set(first.images.flat) & set(second.images.flat)
        assert groups is None or not set(first.groups) & set(second.groups)


def test_hold_out_keeps_a_class_that_only_one_mixed_group_contains():
    for rare_index in range(0, 20, 2):
        labels = np.arange(20) % 2
        labels[rare_index] = 2
        kept, _ = Split(make_samples(20), labels, groups=np.arange(20) // 2).hold_out(0.5)
        assert rare_index in kept


def test_folds_are_stratified_and_test_each_sample_once():
    labels = np.arange(120) // 4 % 3 == 0
    dataset = make_dataset(np.arange(120)[:, None], labels, groups=np.arange(120) // 4)
    folds = list(dataset.iter_folds(5))
    assert [np.bincount(fold.test.labels).tolist() for fold in folds] == [[16, 8]] * 5
    assert sorted(value for fold in folds for value in fold.test.images.flat) == list(range(120))
    for fold in folds:
        np.testing.assert_array_equal(fold.train.labels, labels[fold.train.images[:, 0]])
    assert len({fold.fingerprint for fold in folds}) == 5
    with pytest.raises(ValueError, match=r"from 2 to 30.*folds=31"):
        next(dataset.iter_folds(31))


def test_rare_labels_reach_every_fold():
    labels = np.random.default_rng(0).random((100, 3)) < [0.5, 0.5, 0]
    labels[:5, 2] = True
    dataset = make_dataset(make_samples(100), labels, multi_label=True)
    assert (dataset.multi_label, dataset.class_names) == (True, ("0", "1", "2"))
    assert [fold.test.labels[:, 2].sum() for fold in dataset.iter_folds(5)] == [1] * 5
    with pytest.raises(ValueError, match="--multi-label"):
        make_dataset(make_samples(100), labels)


def test_summary_counts_identical_samples_in_given_splits():
    samples, labels = make_samples(8), np.arange(8) % 2
    splits = {"train": Split(samples[:6], labels[:6]), "test": Split(samples[4:], labels[4:])}
    assert Dataset.from_splits("data", splits).summarize().splitlines()[1:] == [
        "  train: 6 samples, 2 classes (0: 3, 1: 3)",
        "  test: 4 samples, 2 classes (0: 2, 1: 2), 2 IDENTICAL to a sample of an earlier split",
    ]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([np.ones((2, 3)), np.ones((2, 4))], "differ only in the length"),
        ([np.ones((2, 3)), np.ones((0, 3))], "non-empty samples"),
        ([np.ones((2, 3)), None], "Sample 1 of the train split has no input"),
        ([np.ones((2, 3)), np.full((3, 3), np.inf)], "NaN or infinite"),
        (np.ones((2, 3)), "No class has a second distinct sample"),
    ],
)
def test_invalid_samples_raise_value_error(samples, message):
    with pytest.raises(ValueError, match=message):
        make_dataset(samples, np.arange(2))


def test_splits_and_fingerprint_match_version_0_2_0():
    digits = load_dataset("digits")
    assert digits.fingerprint == "69ce7e91e7805e52"
    assert digits.train.hold_out(0.2)[1][:6].tolist() == [12, 17, 20, 21, 25, 36]
    grouped = draw_hold_out(np.arange(40) // 3 % 2, 0.2, np.arange(40) // 2)[1]
    assert grouped.tolist() == [4, 5, 6, 7, 8, 9, 12, 13, 22, 23, 38, 39]
