"""The validated arguments of a loss or metric, and the positions that contribute to it."""

from typing import NamedTuple

from keras import ops

from ordpool_keras.ops.branches import Branches, expand_to_rank, read_branches
from ordpool_keras.ops.labels import LabelRule, Labels, read_labels
from ordpool_keras.tensors import Tensor


class Batch(NamedTuple):
    """Logits, labels and sample weights with consistent shapes."""

    branches: Branches
    labels: Labels
    counted: Tensor | None  # (batch, ...): false where masked, ignored or without a branch
    weights: Tensor | None  # (batch, ...)

    def get_effective_weights(self) -> Tensor:
        """Returns each position's sample weight, or 0 where `counted` is false."""
        weights = self.weights
        if weights is None:
            weights = ops.ones_like(self.labels.values[..., 0])
        return weights if self.counted is None else ops.where(self.counted, weights, 0.0)


def read_batch(
    y_true: Tensor,
    y_pred: Tensor,
    sample_weight: Tensor,
    rule: LabelRule,
    present: Tensor = None,
    dtype: str | None = None,
) -> Batch:
    """A position that is masked, has no branch or has a weight of 0 needs no valid label."""
    branches = read_branches(y_pred, present, rule.binary)
    logits, counted = ops.cast(branches.logits, dtype or branches.logits.dtype), branches.unmasked
    if counted is not None and branches.present is None:  # padding may hold NaN
        logits = ops.where(expand_to_rank(counted, len(logits.shape)), logits, 0.0)
    weights, requires_label = None, counted
    if sample_weight is not None:
        weights = broadcast_sample_weight(sample_weight, logits[..., 0, 0])
        requires_label = intersect_masks(counted, ops.not_equal(weights, 0))
    labels = read_labels(y_true, logits, rule, requires_label)
    if labels.not_ignored is not None:
        counted = intersect_masks(counted, ops.any(labels.not_ignored, axis=-1))
    return Batch(branches._replace(logits=logits), labels, counted, weights)


def broadcast_sample_weight(sample_weight: Tensor, like: Tensor) -> Tensor:
    """Broadcasts `sample_weight`, aligned at the batch axis, to the shape and dtype of `like`."""
    weights = ops.cast(ops.convert_to_tensor(sample_weight), like.dtype)
    return ops.broadcast_to(
        ops.squeeze(expand_to_rank(weights, len(like.shape) + 1), -1), ops.shape(like)
    )


def intersect_masks(mask: Tensor, other: Tensor) -> Tensor:
    return other if mask is None else ops.logical_and(mask, other)
