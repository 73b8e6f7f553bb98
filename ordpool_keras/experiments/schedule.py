"""The samples of each training step, as a pure function of the step, so that resuming is exact."""

import numpy as np

from ordpool_keras.experiments.data import Dataset, draw_hold_out
from ordpool_keras.experiments.presets import OPN, OPN_STEPS, Values

OPN_TRAINING_COUNT, OPN_VALIDATION_COUNT = 50_000, 10_000


class Schedule:
    """Partitions a data set into training batches and validation samples."""

    def __init__(self, dataset: Dataset, values: Values, checkpoint_format: int = 3) -> None:
        train, fraction = dataset.train, 0 if dataset.validation else values["validation_fraction"]
        in_file_order = values["model"] == "opn_cnn" and _has_opn_split(dataset, fraction)
        if in_file_order:
            self.training, held = np.split(np.arange(len(train)), [OPN_TRAINING_COUNT])
            in_file_order = checkpoint_format < 3 or not train.separates_identical(held)
        if not in_file_order and checkpoint_format < 3:
            self.training, held = draw_hold_out(train.labels, fraction, train.groups)
        elif not in_file_order:
            self.training, held = train.hold_out(fraction)
        self.train_split, self.validation_split = train, dataset.validation or train
        self.validation = np.arange(len(dataset.validation)) if dataset.validation else held
        self.seed, self.batch_size = values["seed"], min(values["batch_size"], len(self.training))
        self.shuffle = not (in_file_order and self.batch_size == OPN.defaults["batch_size"])
        self.steps_per_epoch = len(self.training) // self.batch_size
        self.step_count = (values["epochs"] or 0) * self.steps_per_epoch or OPN_STEPS
        self.epoch_count = -(-self.step_count // self.steps_per_epoch)
        ranked = dataset.multi_label and len(self.validation)
        self.monitor = values.get("monitor", "average_precision" if ranked else "accuracy")
        if self.monitor not in ("accuracy", "last") and not len(self.validation):
            raise ValueError(
                "`monitor` requires validation samples: set `validation_fraction`. "
                f"Received: monitor={self.monitor!r}"
            )
        self.class_weights = None
        if "class_weight" in values:
            if dataset.multi_label:
                raise ValueError(
                    "`class_weight` requires one class per sample. Received: multi_label=True"
                )
            counts = np.bincount(train.labels[self.training])
            fractions = np.count_nonzero(counts) * np.maximum(counts, 1) / counts.sum()
            self.class_weights = (1 / fractions).astype("float32")

    def get_batches(self, epoch: int) -> np.ndarray:
        """Returns sample indices, `(steps, batch_size)`. Drops the last incomplete batch."""
        first = epoch * self.steps_per_epoch
        steps = np.arange(first, min(first + self.steps_per_epoch, self.step_count))
        if not self.shuffle:
            offsets = steps * self.batch_size % (len(self.training) - self.batch_size)
            return offsets[:, None] + np.arange(self.batch_size)
        order = np.random.default_rng([self.seed, epoch]).permutation(self.training)
        return order[: len(steps) * self.batch_size].reshape(len(steps), -1)


def _has_opn_split(dataset: Dataset, fraction: float) -> bool:
    """Whether the original code's split applies, which excludes files sorted by label."""
    labels = dataset.train.labels
    parts = labels[: OPN.defaults["batch_size"]], labels[OPN_TRAINING_COUNT:]
    return (
        labels.shape == (OPN_TRAINING_COUNT + OPN_VALIDATION_COUNT,)
        and (fraction, dataset.train.groups is None) == (OPN.defaults["validation_fraction"], True)
        and all(len(set(part)) == len(dataset.class_names) for part in parts)
    )
