import json

import numpy as np
import pytest

from ordpool_keras.experiments import Dataset, Settings, Split
from ordpool_keras.experiments.presets import get_opn_decay_steps
from ordpool_keras.experiments.schedule import Schedule


def create_schedule(labels, settings, groups=None, copies=1, **others):
    samples = np.arange(len(labels)).reshape(-1, 1, 1) // copies
    splits = {"train": Split(samples, labels, groups=groups), "test": Split(samples, labels)}
    dataset = Dataset.from_splits("counter", splits | others)
    return Schedule(dataset, settings.resolve(len(labels)))


def test_original_opn_schedule():
    plan = create_schedule(np.arange(60_000) % 10, Settings("opn_cnn"))
    np.testing.assert_array_equal(plan.validation, np.arange(50_000, 60_000))
    starts = np.concatenate([plan.get_batches(epoch)[:, 0] for epoch in range(plan.epoch_count)])
    np.testing.assert_array_equal(starts, np.arange(45_001) * 800 % 49_200)
    np.testing.assert_array_equal(plan.get_batches(0)[1], np.arange(800, 1600))
    assert get_opn_decay_steps(plan.step_count) == 8000


def test_original_split_is_not_used_if_it_separates_identical_samples():
    plan = create_schedule(np.arange(60_000) // 3 % 10, Settings("opn_cnn"), copies=3)
    assert not set(plan.training // 3) & set(plan.validation // 3)


def test_numpy_scalars_become_python_numbers():
    settings = Settings("opn_cnn", epochs=np.int64(2), seed=np.uint32(2**32 - 1))
    assert json.dumps([settings.epochs, settings.seed]) == "[2, 4294967295]"


def test_only_the_full_opn_schedule_starts_from_the_original_weights():
    cases = [({}, 60_000), ({"epochs": 3}, 60_000), ({}, 2000)]
    chosen = [Settings("opn_cnn", **given).resolve(n)["initialization"] for given, n in cases]
    assert chosen == ["original", "glorot", "glorot"]


def test_a_shorter_run_decays_as_far():
    plan = create_schedule(np.arange(60_000) % 10, Settings("opn_cnn", epochs=9, batch_size=100))
    assert (plan.step_count, get_opn_decay_steps(plan.step_count)) == (4500, 800)


@pytest.mark.parametrize("count", [600, 60_000])
def test_files_sorted_by_label_are_shuffled(count):
    labels = np.sort(np.arange(count) % 3)
    plan = create_schedule(labels, Settings("opn_cnn"))
    assert np.ptp(np.bincount(labels[plan.validation], minlength=3)) == 0
    assert not set(plan.validation) & set(plan.get_batches(0).flat)
    assert len(set(labels[plan.get_batches(0)[0]])) == 3


def test_order_depends_on_seed_and_epoch_alone():
    labels = np.arange(2500) % 10
    first, again, other = (
        create_schedule(labels, Settings("darknet_grid", seed=s)) for s in (1, 1, 2)
    )
    np.testing.assert_array_equal(np.sort(first.get_batches(3), None), np.arange(2500))
    np.testing.assert_array_equal(first.get_batches(3), again.get_batches(3))
    assert (first.get_batches(3) != first.get_batches(4)).any()
    assert (first.get_batches(3) != other.get_batches(3)).any()


def test_a_given_validation_split_is_used():
    validation = Split(np.ones((4, 1, 1), "uint8"), np.arange(4))
    plan = create_schedule(np.arange(100) % 10, Settings("opn_cnn"), validation=validation)
    assert (len(plan.training), len(plan.validation)) == (100, 4)
    assert plan.validation_split.images.all()


@pytest.mark.parametrize("groups", [np.arange(120) // 4, np.arange(120) % 10])
def test_a_group_stays_on_one_side(groups):
    labels = np.arange(120) // 40
    plan = create_schedule(labels, Settings("darknet_grid", validation_fraction=0.2), groups)
    assert not set(groups[plan.training]) & set(groups[plan.validation])
    assert np.bincount(labels[plan.validation]).tolist() == [8, 8, 8]


def test_given_splits_may_not_share_a_group():
    split = Split(np.zeros((4, 2, 2)), np.arange(4) % 2, groups=np.array(list("aabb")))
    with pytest.raises(ValueError, match=r"train and test splits share groups: \['a', 'b'\]"):
        Dataset.from_splits("leaky", {"train": split, "test": split})


def test_balanced_weights_give_the_classes_equal_totals():
    plan = create_schedule(np.arange(100) >= 80, Settings("darknet_grid", class_weight="balanced"))
    np.testing.assert_allclose(plan.class_weights * [80, 20], [50, 50])


def test_a_validation_metric_needs_validation_samples():
    with pytest.raises(ValueError, match="set `validation_fraction`"):
        create_schedule(np.arange(100) % 2, Settings("darknet_grid", monitor="loss"))


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("opn_cnn", "loss", "averaged"),
        ("opn_cnn", "width", 0.5),
        ("opn_cnn", "pooling", "standard"),
        ("net.py:cnn", "pooling", "max"),
        ("net.py:cnn", "width", 0.5),
        ("darknet_grid", "loss", "hinge"),
        ("darknet_grid", "width", float("nan")),
        ("darknet_grid", "epochs", 0),
        ("darknet_grid", "validation_fraction", 1),
        ("darknet_grid", "seed", -1),
        ("darknet_grid", "seed", 1.5),
        ("net.py:cnn", "output_type", "scores"),
    ],
)
def test_invalid_setting_raises_value_error(model, name, value):
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}={value!r}"):
        Settings(model, **{name: value})
