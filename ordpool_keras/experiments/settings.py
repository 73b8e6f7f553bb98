"""The options of a training run."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ordpool_keras.experiments import presets
from ordpool_keras.experiments.builders import ModelSource, get_model_name

MODELS = tuple(presets.BUILT_IN)
CHOICES = {
    "loss": tuple(presets.LOSSES),
    "inference": ("mean", "strong"),
    "initialization": ("original", "glorot"),
    "scaling": ("standard", "unit", "none"),
    "class_weight": ("balanced",),
    "monitor": ("accuracy", "balanced_accuracy", "roc_auc", "average_precision", "loss", "last"),
    "output_type": ("logits", "probabilities"),
}
# On a small data set, a preset's batch size would leave an epoch with almost no updates.
MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE = 25, 8


@dataclasses.dataclass(frozen=True)
class Settings:
    """One training run. `None` selects the model's default, which the manual lists.

    Attributes:
        model: A function of `(input_shape, num_classes)` that returns a new Keras model,
            `"FILE.py:FUNCTION"` or a `.keras` file. Or one of the papers' networks: `"opn_cnn"`,
            `"resnet_ensemble"`, `"googlenet_auxiliary"`, `"darknet_grid"`, `"quadtree_columns"`.
        pooling: `"standard"` leaves your model unchanged, `"ordinal"` applies `swap_pooling`, and
            `"top_k"`, `"gem"` and `"attention"` replace its global pooling. The papers' networks
            also take `"max"`, `"average"` and `"location"`.
        loss: For a `GuideBPModel`: `"default"`, `"guidebp"` (the paper's loss), `"averaged"` or
            `"independent"`.
        inference: For a `GuideBPModel`: `"mean"` or `"strong"`. Both are scored; this one is saved.
        width: For the papers' multi-branch networks: the channel multiplier.
        epochs: 30 by default, but 45,001 steps for `opn_cnn`.
        batch_size: The default shrinks where an epoch would have fewer than 25 steps.
        learning_rate: The initial rate. A compiled model keeps its own optimizer.
        validation_fraction: Held out from the training samples, if there is no validation split.
        initialization: For `opn_cnn`: `"original"`, or `"glorot"` with zero biases.
        seed: Seeds the weights, the dropout and the order of the samples.
        scaling: `"standard"` (each channel to mean 0 and variance 1), `"unit"` (bytes over 255,
            other types over their maximum magnitude) or `"none"`.
        class_weight: `"balanced"` gives every class the same total weight in the loss.
        monitor: Selects the epoch to test: the validation `"accuracy"`, `"balanced_accuracy"`,
            `"roc_auc"`, `"average_precision"` or `"loss"` (plain cross-entropy), or `"last"`.
        output_type: Declares that your model returns `"logits"` or `"probabilities"`.

    Example:
        ```python
        Settings("quadtree_columns", pooling="ordinal", width=0.25, epochs=10)
        ```
    """

    model: ModelSource
    pooling: str | None = None
    loss: str | None = None
    inference: str | None = None
    width: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    validation_fraction: float | None = None
    initialization: str | None = None
    seed: int = 0
    scaling: str | None = None
    class_weight: str | None = None
    monitor: str | None = None
    output_type: str | None = None

    def __post_init__(self) -> None:
        vars(self).update({k: v.item() for k, v in vars(self).items() if isinstance(v, np.generic)})
        model_name = get_model_name(self.model)
        for name, allowed in {"pooling": self.preset.poolings, **CHOICES}.items():
            self._require(name, allowed.__contains__, f"one of {', '.join(allowed)}")
        for name in ("width", "learning_rate"):
            self._require(name, lambda x: 0 < x < math.inf, "a positive number")
        for name in ("epochs", "batch_size"):
            self._require(name, lambda x: isinstance(x, int) and x > 0, "a positive integer")
        self._require("validation_fraction", lambda x: 0 <= x < 1, "at least 0 and below 1")
        self._require("seed", lambda x: isinstance(x, int) and 0 <= x < 2**32, "in range(2**32)")
        for name, value in self.preset.fixed.items():
            self._require(name, [value].__contains__, f"omitted for {model_name}")

    def _require(self, name: str, is_valid: Callable[[Any], bool], description: str) -> None:
        value = getattr(self, name)
        if value is not None and not is_valid(value):
            raise ValueError(f"`{name}` must be {description}. Received: {name}={value!r}")

    @property
    def preset(self) -> presets.Preset:
        return presets.BUILT_IN[str(self.model)] if self.model in MODELS else presets.USER

    def resolve(self, sample_count: int | None = None) -> dict[str, Any]:
        """Returns the settings with defaults applied, adapted to `sample_count` if it is given."""
        given = {k: v for k, v in vars(self).items() if v is not None}
        values = {"model": None, **self.preset.defaults, **given}
        values = {k: v for k, v in values.items() if k not in self.preset.fixed}
        values["model"] = get_model_name(self.model)
        if sample_count and not self.batch_size:
            fitting = round(sample_count * (1 - values["validation_fraction"]))
            fitting = max(MIN_BATCH_SIZE, fitting // MIN_STEPS_PER_EPOCH)
            values["batch_size"] = min(values["batch_size"], fitting)
        if sample_count and self.preset is presets.OPN and not self.initialization:
            # The original values stall for hundreds of steps, and for thousands at small batches.
            full = not self.epochs and values["batch_size"] >= self.preset.defaults["batch_size"]
            values["initialization"] = "original" if full else "glorot"
        return values
