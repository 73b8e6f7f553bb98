"""Losses on stacked branch logits: GuideBP and the two baselines it is compared with."""

import math
from numbers import Real
from typing import Any

import keras
from keras import ops

from ordpool_keras.ops.batch import read_batch
from ordpool_keras.ops.branches import promote_to_float32
from ordpool_keras.ops.labels import LabelRule, check_ignore_class
from ordpool_keras.ops.objective import TermWeights, compute_sigmoid_losses, compute_softmax_losses
from ordpool_keras.private_api.masks import reduce_losses
from ordpool_keras.tensors import Tensor

__all__ = [
    "AveragedLogits",
    "BinaryAveragedLogits",
    "BinaryGuideBP",
    "BinaryIndependentBranches",
    "GuideBP",
    "IndependentBranches",
]


class BranchLoss(keras.losses.Loss):
    """A weighted sum of the routed loss, the branches' own losses and the ensemble's."""

    binary = False
    routed_weight = branch_weight = ensemble_weight = 0.0

    def __init__(
        self,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = None,
        dtype: Any = None,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
    ) -> None:
        # A half type cannot represent class indices above 256 or 2048.
        policy = keras.dtype_policies.get(dtype or keras.config.floatx())
        super().__init__(
            name=name, reduction=reduction, dtype=promote_to_float32(policy.compute_dtype)
        )
        if not (isinstance(label_smoothing, Real) and 0 <= label_smoothing <= 1):
            raise ValueError(f"`label_smoothing` must be from 0 to 1. Received: {label_smoothing=}")
        self.label_smoothing: float = float(label_smoothing)
        self.ignore_class: int | None = check_ignore_class(ignore_class)

    def __call__(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None, present: Tensor = None
    ) -> Tensor:
        rule = LabelRule(self.binary, self.ignore_class)
        batch = read_batch(y_true, y_pred, sample_weight, rule, present, self.dtype)
        terms = TermWeights(self.routed_weight, self.branch_weight, self.ensemble_weight)
        objective = compute_sigmoid_losses if self.binary else compute_softmax_losses
        losses = batch.labels.set_invalid_to_nan(objective(batch, terms, self.label_smoothing))
        if batch.counted is not None or batch.weights is not None:
            losses = ops.where(ops.not_equal(batch.get_effective_weights(), 0), losses, 0.0)
        return reduce_losses(losses, batch.weights, batch.counted, self.reduction)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "dtype": self.dtype,
            "label_smoothing": self.label_smoothing,
            "ignore_class": self.ignore_class,
        }


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GuideBP(BranchLoss):
    """Cross-entropy on the logits routed from the weakest branches.

    With `v = ops.route_weakest(y_pred, y)`, the loss is

        routed_weight * (logsumexp(v) - v[y])
        + branch_weight * IndependentBranches + ensemble_weight * AveragedLogits

    Soft labels `t` give `sum_c t[c] * loss(label c)`.

    The defaults are the paper's formula, which stops learning when some branch cannot know the
    answer. `models.GuideBPModel` compiled without a loss uses settings that do not.

    `y_pred` is `(batch, ..., branches, classes)`. `y_true` holds integers, `(batch, ...)` or
    `(batch, ..., 1)`, or is one-hot or soft, `(batch, ..., classes)`. A label outside the classes
    raises an error or, in compiled code, makes the loss NaN. Branches that `layers.MaskBranches`
    has masked are excluded; for plain arrays, call the loss with `present`, `(batch, branches)`.

    Args:
        branch_weight: Weight of the mean of the branches' own cross-entropies.
        ensemble_weight: Weight of the cross-entropy of the mean logits.
        routed_weight: Weight of the paper's loss.
        label_smoothing: The fraction of each label that is distributed uniformly over all classes.
        ignore_class: A label to exclude from the loss, such as 255 for void pixels.
        **kwargs: `reduction`, `name` and `dtype`, as for any Keras loss. Half types are computed
            in float32.

    Example:
        ```python
        opk.losses.GuideBP()([0], [[[2.0, 0.0], [0.0, 1.0]]])  # 1.31
        ```
    """

    def __init__(
        self,
        branch_weight: float = 0.0,
        ensemble_weight: float = 0.0,
        routed_weight: float = 1.0,
        label_smoothing: float = 0.0,
        ignore_class: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(label_smoothing=label_smoothing, ignore_class=ignore_class, **kwargs)
        self.branch_weight = _check_weight("branch_weight", branch_weight)
        self.ensemble_weight = _check_weight("ensemble_weight", ensemble_weight)
        self.routed_weight = _check_weight("routed_weight", routed_weight)
        if not routed_weight:
            raise ValueError(f"`routed_weight` must be positive. Received: {routed_weight=}")

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "branch_weight": self.branch_weight,
            "ensemble_weight": self.ensemble_weight,
            "routed_weight": self.routed_weight,
        }


@keras.saving.register_keras_serializable(package="ordpool_keras")
class AveragedLogits(BranchLoss):
    """Cross-entropy of the mean of the branches' logits: the paper's baseline.

    Shapes, labels and arguments are those of `GuideBP`, without the three weights.

    Example:
        ```python
        opk.losses.AveragedLogits()([0], [[[2.0, 0.0], [0.0, 1.0]]])  # 0.47
        ```
    """

    ensemble_weight = 1.0


@keras.saving.register_keras_serializable(package="ordpool_keras")
class IndependentBranches(BranchLoss):
    """Mean of the branches' own cross-entropies, which trains each branch as if it were alone.

    Shapes, labels and arguments are those of `GuideBP`, without the three weights.

    Example:
        ```python
        opk.losses.IndependentBranches()([0], [[[2.0, 0.0], [0.0, 1.0]]])  # 0.72
        ```
    """

    branch_weight = 1.0


@keras.saving.register_keras_serializable(package="ordpool_keras")
class BinaryGuideBP(GuideBP):
    """`GuideBP` for sigmoid heads, binary or multi-label, with the same arguments.

    Each label takes the lowest logit over the branches where its target is 1, and the highest where
    it is 0. The loss is their binary cross-entropy, averaged over the labels, and is linear in soft
    targets.

    `y_pred` is `(batch, ..., branches, labels)`. `y_true` is `(batch, ..., labels)`, or
    `(batch, ...)` for one label. `label_smoothing` moves targets towards 0.5. A target equal to
    `ignore_class` is excluded from its sample's average.

    Example:
        ```python
        opk.losses.BinaryGuideBP()([[1, 0]], [[[2.0, 0.0], [0.0, 1.0]]])  # 1.00
        ```
    """

    binary = True


@keras.saving.register_keras_serializable(package="ordpool_keras")
class BinaryAveragedLogits(AveragedLogits):
    """`AveragedLogits` for sigmoid heads, with the shapes and labels of `BinaryGuideBP`.

    Example:
        ```python
        opk.losses.BinaryAveragedLogits()([[1, 0]], [[[2.0, 0.0], [0.0, 1.0]]])  # 0.64
        ```
    """

    binary = True


@keras.saving.register_keras_serializable(package="ordpool_keras")
class BinaryIndependentBranches(IndependentBranches):
    """`IndependentBranches` for sigmoid heads, with the shapes and labels of `BinaryGuideBP`.

    Example:
        ```python
        opk.losses.BinaryIndependentBranches()([[1, 0]], [[[2.0, 0.0], [0.0, 1.0]]])  # 0.71
        ```
    """

    binary = True


def _check_weight(name: str, weight: float) -> float:
    if not (isinstance(weight, Real) and 0 <= weight < math.inf):
        raise ValueError(f"`{name}` must be a finite number >= 0. Received: {name}={weight!r}")
    return float(weight)
