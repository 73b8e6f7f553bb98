"""Candidate objectives in small multi-branch networks: docs/guidebp-objectives.md.

No test image is read: the held-out part of each training split takes the role of the test split.
"""

import itertools
import math
from functools import partial

import keras
import numpy as np
from keras import layers, ops

import ordpool_keras as opk
from benchmarks.runner import Study, create_grid
from benchmarks.training import convert_to_percent, train_cases
from ordpool_keras.experiments import Dataset, Settings, Split, load_dataset
from ordpool_keras.experiments.summary import compute_mean_interval

STEP_COUNT, BATCH_SIZE, COLLAPSE_EPOCHS = 1000, 64, 20
# The directory of each data set, and its counts of training and held-out images.
DATASETS = {
    "bangla": ("cmaterdb/bangla", 4000, 1000),
    "devanagari": ("cmaterdb/devanagari", 2000, 500),
    "fashion": ("fashion-mnist", 4000, 5000),
}
OPTIMIZERS = {"adabound": opk.optimizers.AdaBound, "adam": keras.optimizers.Adam}
AVERAGED, INDEPENDENT, DEFAULT = "ensemble=1", "branch=1", "routed=1 branch=3 ensemble=3"
LABELS = {"routed=1": "paper", AVERAGED: "averaged", INDEPENDENT: "independent", DEFAULT: "default"}
OBJECTIVES = [  # arguments of `compute_loss`
    *("routed=1", AVERAGED, INDEPENDENT),
    *(f"routed=1 branch={weight}" for weight in (1, 3, 10)),
    *(f"routed=1 temperature={temperature}" for temperature in (1, 4)),
    *(f"routed=1 branch=1 {option}" for option in ("temperature=1", "fade=1", "fade=-1")),
    "routed=1 ensemble=1",
    *(f"routed=1 branch={b} ensemble={e}" for b, e in [(1, 1), (3, 1), (3, 3), (10, 3), (10, 10)]),
    *(f"branch={b} ensemble={e}" for b, e in [(10, 1), (3, 1), (1, 1), (1, 3)]),
]
# By heading: the baseline and the accuracy that a candidate is compared on.
GOALS = {
    "mean inference − averaged": (AVERAGED, "mean"),
    "mean inference − independent": (INDEPENDENT, "mean"),
    "worst branch − independent": (INDEPENDENT, "worst_branch"),
}


class StepCounter(layers.Layer):
    """An identity layer that counts training steps."""

    def build(self, input_shape):
        self.step = self.add_weight((), "zeros", trainable=False)

    def call(self, inputs, training=False):
        if training:
            self.step.assign_add(1)
        return inputs


def compute_loss(y, logits, progress, routed=0, branch=0, ensemble=0, temperature=0, fade=0):
    """Mixes the three terms with weights that are normalized to sum to 1.

    `temperature` softens the routed term's minimum and maximum. `fade=1` raises its weight from
    zero as `progress` goes from 0 to 1, and `fade=-1` lowers it to zero.
    """
    if temperature:
        scale = ((1 - 2 * ops.one_hot(y, logits.shape[-1])) / temperature)[:, None]
        sums = ops.logsumexp(ops.log_softmax(logits) * scale, 1, keepdims=True)
        routed_loss = opk.losses.AveragedLogits()(y, (sums - math.log(logits.shape[1])) / scale)
    else:
        routed_loss = opk.losses.GuideBP()(y, logits)
    routed = routed * (1 + fade * (2 * progress - 1))
    total = routed * routed_loss + branch * opk.losses.IndependentBranches()(y, logits)
    total += ensemble * opk.losses.AveragedLogits()(y, logits)
    return total / (routed + branch + ensemble)


def crop_regions(images, *sides):
    for side in sides:
        margins = [(start, 32 - side - start) for start in range(0, 32, side)]
        yield from (layers.Cropping2D(x)(images) for x in itertools.product(margins, margins))


def apply_stage(x, filter_count, **options):
    x = layers.Conv2D(filter_count, 3, padding="same", use_bias=False)(x)
    return layers.ReLU()(layers.MaxPooling2D()(layers.BatchNormalization(**options)(x)))


def apply_column(images):
    """Returns the features after the first stage, the second stage and the hidden layer."""
    first = apply_stage(images, 16, scale=False, momentum=0.9)
    second = apply_stage(first, 32, scale=False, momentum=0.9)
    hidden = layers.Dense(64, use_bias=False)(layers.Flatten()(second))
    hidden = layers.BatchNormalization(center=False, scale=False, momentum=0.9)(hidden)
    return [layers.MaxPooling2D(4)(first), layers.MaxPooling2D()(second), layers.ReLU()(hidden)]


def build_candidate(layout, optimizer, objective, input_shape, num_classes):
    images, counter = keras.Input(input_shape), StepCounter()
    downsampled = layers.AveragePooling2D(2)(counter(images))
    views = (
        [downsampled, *crop_regions(images, 16, 8)] if layout == "regions" else [downsampled] * 3
    )
    features = (
        apply_column(downsampled) if layout == "depths" else [apply_column(x)[-1] for x in views]
    )
    branches = [layers.Dense(num_classes)(layers.Flatten()(x)) for x in features]
    model = opk.models.GuideBPModel(images, branches)
    options = {key: float(value) for key, value in (x.split("=") for x in objective.split())}
    model.compile(
        OPTIMIZERS[optimizer](keras.optimizers.schedules.CosineDecay(1e-3, STEP_COUNT)),
        lambda y, logits: compute_loss(y, logits, counter.step / STEP_COUNT, **options),
    )
    return model


def build_quadtree(input_shape, num_classes):
    images = keras.Input(input_shape)
    columns = [apply_stage(apply_stage(x, 16), 32) for x in crop_regions(images, 32, 16, 8)]
    branches = [layers.Dense(num_classes)(layers.GlobalAveragePooling2D()(x)) for x in columns]
    model = opk.models.GuideBPModel(images, branches)
    model.compile("adam")
    return model


def create_settings(seed, dataset, loss=None, **candidate):
    if loss:
        build, epochs = build_quadtree, COLLAPSE_EPOCHS
    else:
        build = partial(build_candidate, *map(candidate.get, ("layout", "optimizer", "objective")))
        epochs = max(STEP_COUNT // (DATASETS[dataset][1] // BATCH_SIZE), 1)
    options = {"validation_fraction": 0, "scaling": "standard", "monitor": "last"}
    return Settings(build, loss=loss, epochs=epochs, batch_size=BATCH_SIZE, seed=seed, **options)


def measure_accuracy(context, cases):
    """All `cases` have one data set and one seed, which also draws the split."""
    name, seed = cases[0]["dataset"], cases[0]["seed"]
    path, *counts = DATASETS[name]
    source = load_dataset(context.data_directory / path, progress=False).train
    margin = (32 - source.images.shape[1]) // 2
    images = np.pad(source.images[..., :1], [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    order = np.random.default_rng(seed).permutation(len(source))[: sum(counts)]
    train, test = (Split(images[x], source.labels[x]) for x in np.split(order, counts[:1]))
    dataset = Dataset.from_splits(name, {"train": train, "test": test})
    reductions = {"worst_branch": min, "average_branch": np.mean, "best_branch": max}
    return [
        convert_to_percent(**run["inference_accuracies"])
        | convert_to_percent(**{k: f(run["branch_accuracies"]) for k, f in reductions.items()})
        | {"training_loss": run["history"]["loss"][-1]}
        for run, _ in train_cases(context, dataset, cases, create_settings)
    ]


def iter_settings(runs):
    """Yields each setting's name, and its accuracies with a row for each data set and seed."""
    for setting, group in runs.groupby(["layout", "optimizer"]):
        scores = ["mean", "strong", "worst_branch"]
        yield ", ".join(setting), group.pivot_table(scores, ["seed", "dataset"], "objective")


def compute_differences(scores, objective):
    return {
        k: scores[score, objective] - scores[score, other] for k, (other, score) in GOALS.items()
    }


def format_accuracy(runs):
    for setting, scores in iter_settings(runs):
        means = scores.mean().map("{:.1f}".format)
        yield {"Setting": setting} | {name: " / ".join(means[:, x]) for x, name in LABELS.items()}


def format_default(runs):
    for setting, scores in iter_settings(runs):
        yield {"Default": setting} | {
            goal: f"{x.mean():+.2f} ± {compute_mean_interval(x)[1] - x.mean():.2f}"
            for goal, x in compute_differences(scores, DEFAULT).items()
        }


def format_candidates(runs):
    settings = dict(iter_settings(runs))
    for objective in OBJECTIVES:
        differences = [compute_differences(scores, objective) for scores in settings.values()]
        minima = {goal: f"{min(x[goal].mean() for x in differences):+.2f}" for goal in GOALS}
        yield {"In its worst setting": objective} | minima


def format_collapse(runs):
    table = {"Loss": runs.loss.map(COLLAPSE_LOSSES)}
    headings = {"mean": "Mean inference", "strong": "Strong inference"}
    headings |= {"best_branch": "Best branch", "worst_branch": "Worst branch"}
    return table | {heading: runs[key].map("{:.1f}".format) for key, heading in headings.items()}


COLLAPSE_LOSSES = {"guidebp": "Paper's", "averaged": "Averaged logits"}
COLLAPSE_LOSSES |= {"independent": "Independent", "default": "Default"}
COLLAPSE_CASES = [create_grid(dataset=["bangla"], loss=COLLAPSE_LOSSES, seed=[0])]
CASES = [
    create_grid(
        layout=[layout], optimizer=OPTIMIZERS, dataset=[name], objective=OBJECTIVES, seed=[seed]
    )
    for layout, split_count in (("equal", 15), ("depths", 15), ("regions", 5))
    for seed, name in list(itertools.product(range(5), DATASETS))[:split_count]
]
TABLES = {"accuracy": format_accuracy, "default": format_default, "candidates": format_candidates}
STUDIES = [
    Study("guidebp.objectives", CASES, measure_accuracy, TABLES, is_timing=False),
    Study("guidebp.collapse", COLLAPSE_CASES, measure_accuracy, format_collapse, is_timing=False),
]
