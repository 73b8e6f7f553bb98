"""The objectives with hand-derived gradients, which take fewer passes than autodiff.

Every tensor keeps the rank of the logits: a value per class is `(batch, ..., 1, classes)`, and one
per position `(batch, ..., 1, 1)`.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from ordpool_keras.ops.batch import Batch
from ordpool_keras.ops.branches import (
    average_branches,
    compute_branch_coefficient,
    compute_log_probs,
    where_present,
)
from ordpool_keras.ops.routing import (
    compute_routing,
    create_index_mask,
    find_first,
    find_highest_branch,
    find_lowest_branch,
    propagate_branch_nan,
    propagate_nan,
)
from ordpool_keras.tensors import Tensor

# Below this many logits, compiling a faster path takes longer than it saves in a typical run.
_MIN_FUSED_LOGIT_COUNT = 2**15
_TYPICAL_UNKNOWN_SIZE = 32


class TermWeights(NamedTuple):
    """The weights of the objective's three terms."""

    routed: float
    branch: float
    ensemble: float


def compute_softmax_losses(batch: Batch, terms: TermWeights, label_smoothing: float) -> Tensor:
    """Returns each position's loss, `(batch, ...)`."""
    logits, labels = batch.branches.logits, batch.labels
    if labels.is_sparse and not label_smoothing:
        targets = ops.cast(labels.get_indices()[..., None], logits.dtype)
        functions = _compute_hard_loss, lambda _, indices, *rest: ops.zeros_like(indices)
    else:
        targets = _smooth_labels(labels.to_dense(), label_smoothing, logits.shape[-1])
        may_be_one_hot = terms.routed and not label_smoothing and _is_large(logits)
        objective = _compute_dense_loss if may_be_one_hot else _compute_soft_loss
        functions = objective, _compute_soft_label_gradient
    return _apply_custom_gradient(*functions, batch, targets, terms)[..., 0, 0]


def compute_sigmoid_losses(batch: Batch, terms: TermWeights, label_smoothing: float) -> Tensor:
    """Returns each position's loss, `(batch, ...)`: the mean over its non-ignored labels."""
    targets = _smooth_labels(batch.labels.values, label_smoothing, 2)
    functions = _compute_binary_loss, _compute_binary_label_gradient
    losses = _apply_custom_gradient(*functions, batch, targets, terms)[..., 0, :]
    not_ignored = batch.labels.not_ignored
    if not_ignored is None:
        return ops.mean(losses, axis=-1)
    count = ops.sum(ops.cast(not_ignored, losses.dtype), axis=-1)
    return ops.sum(ops.where(not_ignored, losses, 0.0), axis=-1) / ops.maximum(count, 1.0)


def compute_routed_gradient(batch: Batch) -> Tensor:
    """Returns the gradient of the paper's loss for the log-probabilities, or for binary logits.

    A soft label counts as its most likely class.
    """
    logits, present, _, binary = batch.branches
    if binary:
        targets = ops.expand_dims(ops.cast(batch.labels.values > 0.5, logits.dtype), -2)
        return _compute_binary_loss(logits, targets, present, TermWeights(1, 0, 0))[1]
    indices = batch.labels.get_indices()[..., None, None]
    routing = compute_routing(compute_log_probs(logits), indices, present)
    return ops.where(routing.routes, ops.softmax(routing.values) - routing.one_hot, 0.0)


def _smooth_labels(targets: Tensor, smoothing: float, class_count: int) -> Tensor:
    return targets * (1 - smoothing) + smoothing / class_count if smoothing else targets


def _apply_custom_gradient(
    objective: Callable,
    compute_label_gradient: Callable,
    batch: Batch,
    targets: Tensor,
    terms: TermWeights,
) -> Tensor:
    """Returns the losses of `objective`, which also computes their gradient for the logits."""

    def pack_arguments(logits: Tensor, targets: Tensor, present: Tensor = None) -> tuple:
        return logits, targets, None if present is None else present > 0, terms

    @ops.custom_gradient
    def compute_losses(*inputs: Tensor) -> tuple[Tensor, Callable]:
        values, gradient = objective(*pack_arguments(*inputs))

        def backward(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
            tensors, logits_gradient = inputs, gradient
            if upstream is None:
                [upstream] = args
            elif _is_torch_recording():  # a second derivative, for which PyTorch has kept no graph
                tensors, logits_gradient = args, objective(*pack_arguments(*args))[1]
            other_gradients = [ops.zeros_like(other) for other in tensors[1:]]
            if getattr(tensors[1], "requires_grad", True):  # graphs drop this when nothing reads it
                other_gradients[0] = compute_label_gradient(*pack_arguments(*tensors)) * upstream
            return _fuse_with_xla(ops.multiply)(logits_gradient, upstream), *other_gradients

        return values, backward

    logits, present = batch.branches.logits, batch.branches.present
    optional = [] if present is None else [ops.cast(present, logits.dtype)]
    return compute_losses(logits, ops.expand_dims(targets, -2), *optional)


def _is_torch_recording() -> bool:
    import torch

    return torch.is_grad_enabled()


def _is_large(logits: Tensor) -> bool:
    sizes = (size if isinstance(size, int) else _TYPICAL_UNKNOWN_SIZE for size in logits.shape)
    return math.prod(sizes) >= _MIN_FUSED_LOGIT_COUNT


def _fuse_with_xla(objective: Callable) -> Callable:
    """Makes XLA fuse `objective` within an ordinary TensorFlow graph.

    Unlike `jit_compile`, this stops compiling if the shapes keep changing.
    """

    @functools.wraps(objective)
    def call_fused(logits: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
        scope = contextlib.nullcontext()
        if keras.backend.backend() == "tensorflow" and _is_large(logits):
            import tensorflow as tf

            if not tf.executing_eagerly():
                scope = tf.xla.experimental.jit_scope()
        with scope:
            return objective(logits, *args)

    return call_fused


def _compute_dense_loss(logits: Tensor, targets: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    """One-hot rows need only the routing of their own class, which is half the work."""
    one_hot, indices = _read_as_one_hot(logits, targets)
    return ops.cond(
        one_hot,
        lambda: _compute_hard_loss(logits, indices, *rest),
        lambda: _compute_soft_loss(logits, targets, *rest),
    )


@_fuse_with_xla
def _read_as_one_hot(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whether all rows are one-hot or zero (ignored), and their class indices."""
    classes = ops.arange(logits.shape[-1], dtype=targets.dtype)
    indices = ops.max(targets * classes, axis=-1, keepdims=True)
    return ops.equal(ops.sum(_sum_classes(ops.abs(targets * (1 - targets)))), 0), indices


@_fuse_with_xla
def _compute_hard_loss(
    logits: Tensor, indices: Tensor, present: Tensor, terms: TermWeights
) -> tuple[Tensor, Tensor]:
    log_probs = compute_log_probs(logits)
    values, routes, one_hot, label_log_probs = compute_routing(log_probs, indices, present)
    normalizer, gradient = _compute_mean_terms(log_probs, one_hot, present, terms)
    loss = normalizer
    if terms.branch or terms.ensemble:
        loss = loss - (terms.branch + terms.ensemble) * average_branches(label_log_probs, present)
    if terms.routed:
        probs = ops.exp(values)
        # Each entry is at least that of the label's weakest branch, so the total is at least 1.
        total = _sum_classes(probs)
        lowest, _ = find_lowest_branch(label_log_probs, present)
        loss = loss + terms.routed * (ops.log(total) - lowest)
        gradient = gradient + ops.cast(routes, logits.dtype) * (
            terms.routed * (probs / total - one_hot)
        )
    return propagate_branch_nan(loss, log_probs), _backpropagate_log_softmax(gradient, log_probs)


@_fuse_with_xla
def _compute_soft_loss(
    logits: Tensor, targets: Tensor, present: Tensor, terms: TermWeights
) -> tuple[Tensor, Tensor]:
    log_probs = compute_log_probs(logits)
    losses, gradient = _compute_class_losses(log_probs, targets, present, terms)
    # A class without weight may have an infinite loss, and 0 * inf is NaN.
    loss = _sum_classes(targets * ops.where(targets > 0, losses, 0.0))
    return propagate_branch_nan(loss, log_probs), _backpropagate_log_softmax(gradient, log_probs)


def _compute_soft_label_gradient(logits: Tensor, *rest: Any) -> Tensor:
    return _compute_class_losses(compute_log_probs(logits), *rest)[0]


def _compute_class_losses(
    log_probs: Tensor, targets: Tensor, present: Tensor, terms: TermWeights
) -> tuple[Tensor, Tensor]:
    """Returns the loss with each class as the label, and the weighted gradient for `log_probs`."""
    losses, gradient = _compute_mean_terms(log_probs, targets, present, terms)
    if terms.branch or terms.ensemble:
        losses = losses - (terms.branch + terms.ensemble) * average_branches(log_probs, present)
    if terms.routed:
        # As the label, a class's entry goes from its highest branch to its lowest.
        highest, high_branch = find_highest_branch(log_probs, present)
        lowest, low_branch = find_lowest_branch(log_probs, present)
        high_probs, low_probs = ops.exp(highest), ops.exp(lowest)
        # The totals are at least 1, so there is no catastrophic cancellation.
        totals = _sum_classes(high_probs) - high_probs + low_probs
        weights = terms.routed * targets
        coefficients = weights / totals
        losses = losses + terms.routed * (ops.log(totals) - lowest)
        gradient = gradient + _route_to_branch(
            high_probs * (_sum_classes(coefficients) - coefficients), high_branch, log_probs
        )
        gradient = gradient + _route_to_branch(
            low_probs * coefficients - weights, low_branch, log_probs
        )
    return losses, gradient


def _compute_mean_terms(
    log_probs: Tensor, targets: Tensor, present: Tensor, terms: TermWeights
) -> tuple[Tensor, Tensor]:
    """The ensemble's cross-entropy is the branches' mean one plus a normalizer.

    Returns that normalizer, weighted, and the gradient of both terms for `log_probs`.
    """
    if not (terms.branch or terms.ensemble):
        return 0.0, 0.0
    coefficient = compute_branch_coefficient(log_probs, present)
    normalizer, gradient = 0.0, targets * (-(terms.branch + terms.ensemble) * coefficient)
    if terms.ensemble:
        mean = average_branches(log_probs, present)
        maximum = ops.max(mean, axis=-1, keepdims=True)
        exponentials = ops.exp(mean - maximum)
        total = _sum_classes(exponentials)
        normalizer = terms.ensemble * (maximum + ops.log(total))
        gradient = gradient + exponentials * (
            terms.ensemble * coefficient * _sum_classes(targets) / total
        )
    return normalizer, where_present(present, gradient, 0.0)


@_fuse_with_xla
def _compute_binary_loss(
    logits: Tensor, targets: Tensor, present: Tensor, terms: TermWeights
) -> tuple[Tensor, Tensor]:
    """Returns each label's loss, `softplus(z) - target * z` for a logit `z`, and its gradient."""
    mean, coefficient = (
        average_branches(logits, present),
        compute_branch_coefficient(logits, present),
    )
    linear_weight = terms.branch + terms.ensemble
    losses, gradient = (
        (-linear_weight * targets * mean, targets * (-linear_weight * coefficient))
        if linear_weight
        else (0.0, 0.0)
    )
    if terms.ensemble:
        value, derivative = _compute_softplus(mean)
        losses = losses + terms.ensemble * value
        gradient = gradient + derivative * (terms.ensemble * coefficient)
    if terms.branch:
        value, derivative = _compute_softplus(logits)
        losses = losses + terms.branch * average_branches(value, present)
        gradient = gradient + derivative * (terms.branch * coefficient)
    if terms.routed:
        for sign, weights in [(-1, targets), (1, 1 - targets)]:
            errors = where_present(present, sign * logits, -math.inf)
            max_error = ops.max(errors, axis=-2, keepdims=True)
            value, derivative = _compute_softplus(max_error)
            losses = losses + terms.routed * weights * value
            derivative = (sign * terms.routed) * weights * derivative
            gradient = gradient + _route_to_branch(
                derivative, find_first(errors >= max_error), logits
            )
    gradient = ops.broadcast_to(where_present(present, gradient, 0.0), ops.shape(logits))
    return propagate_nan(losses, mean), gradient


def _compute_softplus(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the softplus and its derivative, from one exponential."""
    derivative = ops.sigmoid(logits)
    return ops.maximum(logits, 0.0) - ops.log(ops.maximum(derivative, 1 - derivative)), derivative


def _compute_binary_label_gradient(logits: Tensor, targets: Tensor, *rest: Any) -> Tensor:
    ones = ops.ones_like(targets)
    positive, negative = (_compute_binary_loss(logits, y, *rest)[0] for y in (ones, 0 * ones))
    return positive - negative


def _route_to_branch(values: Tensor, branch: Tensor, like: Tensor) -> Tensor:
    """Assigns each class's value to `branch`, and 0 to the others."""
    return ops.cast(create_index_mask(branch, like), values.dtype) * values


def _backpropagate_log_softmax(gradient: Tensor, log_probs: Tensor) -> Tensor:
    return gradient - ops.exp(log_probs) * _sum_classes(gradient)


def _sum_classes(values: Tensor) -> Tensor:
    return ops.sum(values, axis=-1, keepdims=True)
