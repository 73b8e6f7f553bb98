"""Training presets: each model's default settings, optimizer and builder."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from ordpool_keras import losses, models, optimizers
from ordpool_keras.models.multibranch.blocks import BLOCK_POOLINGS
from ordpool_keras.models.pooling_choice import GLOBAL_POOLINGS, POOLINGS

Values = Mapping[str, Any]  # the result of `Settings.resolve`

OPN_STEPS = 45_001
# Each objective for softmax heads and for sigmoid heads.
LOSSES: dict[str, tuple[Callable[[], keras.losses.Loss], ...]] = {
    "default": (models.GuideBPModel.default_loss, lambda: models.GuideBPModel.default_loss(True)),
    "guidebp": (losses.GuideBP, losses.BinaryGuideBP),
    "averaged": (losses.AveragedLogits, losses.BinaryAveragedLogits),
    "independent": (losses.IndependentBranches, losses.BinaryIndependentBranches),
}


@dataclasses.dataclass(frozen=True)
class Preset:
    defaults: Values  # the settings that every run records
    fixed: Values  # settings that do not apply, each with its only accepted value
    poolings: tuple[str, ...]
    default_comparison: tuple[str, str, str]  # a setting, its baseline value and its alternative
    create_optimizer: Callable[[Values, int], keras.Optimizer]  # (settings, step count)
    build: Callable[..., keras.Model] | None = None  # (shape, class count, settings, step count)
    scaling: str = "standard"


def get_opn_decay_steps(step_count: int) -> int:
    """Returns the time constant of `opn_cnn`'s decays, in proportion to the run's length."""
    return max(1, round(8_000 * step_count / OPN_STEPS))


def _build_opn(shape: tuple, num_classes: int, values: Values, step_count: int) -> keras.Model:
    model = models.opn_cnn(shape, num_classes, values["pooling"], get_opn_decay_steps(step_count))
    for layer in model.layers if values["initialization"] == "glorot" else ():
        if isinstance(layer, keras.layers.Conv2D | keras.layers.Dense):
            layer.kernel.assign(keras.initializers.GlorotUniform()(layer.kernel.shape))
            layer.bias.assign(np.zeros(layer.bias.shape))
    return model


def _build_multibranch(shape: tuple, num_classes: int, values: Values, _: int) -> keras.Model:
    pooling = "standard" if values["pooling"] in GLOBAL_POOLINGS else values["pooling"]
    return getattr(models, values["model"])(shape, num_classes, values["width"], pooling)


def _create_sgd(values: Values, step_count: int) -> keras.Optimizer:
    rate, decay_steps = values["learning_rate"], get_opn_decay_steps(step_count)
    return keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(rate, decay_steps, 0.8))


def _create_adabound(values: Values, _: int) -> keras.Optimizer:
    rate = values["learning_rate"]
    # With `initial_learning_rate`, AdaBound has exactly the variables of stored checkpoints.
    return optimizers.AdaBound(rate, initial_learning_rate=rate)


def _create_adam(values: Values, step_count: int) -> keras.Optimizer:
    rate = keras.optimizers.schedules.CosineDecay(values["learning_rate"] or 3e-3, step_count)
    return keras.optimizers.Adam(rate)


OPN = Preset(
    defaults={"pooling": "ordinal", "initialization": None}
    | {"epochs": None, "batch_size": 800, "learning_rate": 0.08, "validation_fraction": 1 / 6},
    fixed={"loss": "default", "inference": "mean", "width": 1, "output_type": "logits"},
    poolings=POOLINGS,
    default_comparison=("pooling", "max", "ordinal"),
    create_optimizer=_create_sgd,
    build=_build_opn,
    scaling="original",
)
MULTIBRANCH = Preset(
    defaults={"pooling": "standard", "loss": "default", "inference": "mean", "width": 1.0}
    | {"epochs": 30, "batch_size": 100, "learning_rate": 1e-3, "validation_fraction": 0.0},
    fixed={"initialization": "glorot", "output_type": "logits"},
    poolings=(*BLOCK_POOLINGS, *GLOBAL_POOLINGS),
    default_comparison=("loss", "averaged", "default"),
    create_optimizer=_create_adabound,
    build=_build_multibranch,
)
USER = Preset(
    defaults={"pooling": "standard"}
    | {"epochs": 30, "batch_size": 32, "learning_rate": None, "validation_fraction": 0.2},
    fixed={"width": 1, "initialization": None},
    poolings=("standard", "ordinal", *GLOBAL_POOLINGS),
    default_comparison=("pooling", "standard", "ordinal"),
    create_optimizer=_create_adam,
)
BUILT_IN = {"opn_cnn": OPN} | dict.fromkeys(
    ("resnet_ensemble", "googlenet_auxiliary", "darknet_grid", "quadtree_columns"), MULTIBRANCH
)
