"""Validates stacked branch logits, and masks the absent branches."""

from typing import Any, NamedTuple

import keras
from keras import ops

from ordpool_keras.private_api.masks import get_mask
from ordpool_keras.tensors import Shape, Tensor, as_tensor

STACKING_HINT = (
    "stack the branches' logits with `layers.StackBranches`, or pass them to `models.GuideBPModel`."
)


class Branches(NamedTuple):
    """Validated logits. A position without any branch counts as having all, with logits of 0."""

    logits: Tensor  # (batch, ..., branches, classes), at least float32; 0 where absent
    present: Tensor | None  # (batch, ..., branches, 1); None if all are present
    unmasked: Tensor | None  # (batch, ...): false for padding, and where there is no branch
    binary: bool


def read_branches(logits: Tensor, present: Tensor = None, binary: bool = False) -> Branches:
    """Reads logits with their Keras mask, which covers positions or single branches."""
    if keras.tree.is_nested(logits) and any(
        hasattr(leaf, "shape") for leaf in keras.tree.flatten(logits)
    ):
        raise ValueError(
            "`logits` must be one tensor of shape (batch, ..., branches, classes), so first "
            f"{STACKING_HINT} Received: logits=<{type(logits).__name__} of {len(logits)} tensors>"
        )
    mask, logits = get_mask(logits), as_tensor(logits)
    check_logits_shape(tuple(logits.shape))
    logits = ops.cast(logits, promote_to_float32(logits.dtype))
    binary = binary or logits.shape[-1] == 1
    if present is not None:
        mask = create_branch_mask(logits, present, mask)
    if not is_branch_mask(mask, logits):
        return Branches(logits, None, mask, binary)
    present, unmasked = ops.expand_dims(mask, -1), ops.any(mask, axis=-1)
    has_no_branch = ops.logical_not(expand_to_rank(unmasked, len(logits.shape)))
    logits = ops.where(present, logits, 0.0)
    return Branches(logits, ops.logical_or(present, has_no_branch), unmasked, binary)


def create_branch_mask(logits: Tensor, present: Tensor, mask: Tensor = None) -> Tensor:
    """Intersects `present` and `mask` into a mask of shape `(batch, ..., branches)`."""
    present, rank = as_tensor(present), len(logits.shape) - 1
    check_present_shape(tuple(present.shape), tuple(logits.shape))
    for _ in range(rank - len(present.shape)):
        present = ops.expand_dims(present, 1)
    all_true = ops.cast(ops.ones_like(logits[..., 0]), "bool")
    present = ops.logical_and(ops.cast(present, "bool"), all_true)
    return present if mask is None else ops.logical_and(present, expand_to_rank(mask, rank))


def is_branch_mask(mask: Tensor, logits: Tensor) -> bool:
    return mask is not None and len(mask.shape) == len(logits.shape) - 1


def where_present(present: Tensor, values: Tensor, otherwise: Tensor) -> Tensor:
    return values if present is None else ops.where(present, values, otherwise)


def average_branches(values: Tensor, present: Tensor) -> Tensor:
    """Returns the mean over the branches that are present, `(batch, ..., 1, classes)`."""
    total = ops.sum(where_present(present, values, 0.0), axis=-2, keepdims=True)
    return total * compute_branch_coefficient(values, present)


def compute_branch_coefficient(logits: Tensor, present: Tensor) -> Tensor:
    """Returns the reciprocal of the number of branches that are present."""
    if present is None:
        return 1 / logits.shape[-2]
    return 1 / ops.sum(ops.cast(present, logits.dtype), axis=-2, keepdims=True)


def compute_log_probs(logits: Tensor) -> Tensor:
    if keras.backend.backend() == "mlx":  # Its log-softmax loses accuracy to a common offset.
        logits = logits - ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True))
    return ops.log_softmax(logits)


def check_logits_shape(shape: Shape) -> None:
    if len(shape) < 3:
        raise ValueError(
            "Branch logits must have shape (batch, ..., branches, classes). "
            f"For a model with several outputs, {STACKING_HINT} Received: logits.shape={shape}"
        )
    if not all(shape[-2:]):
        raise ValueError(
            "Branch logits require a known number of branches and classes. "
            f"Received: logits.shape={shape}"
        )


def check_present_shape(shape: Shape, logits_shape: Shape) -> None:
    per_sample, per_position = (logits_shape[0], logits_shape[-2]), logits_shape[:-1]
    if not (are_shapes_compatible(shape, per_sample) or are_shapes_compatible(shape, per_position)):
        raise ValueError(
            f"For logits of shape {logits_shape}, `present` must have shape (batch, branches), "
            f"that is {per_sample}, or that of the logits without the classes. "
            f"Received: present.shape={shape}"
        )


def are_shapes_compatible(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        a is None or b is None or a == b for a, b in zip(first, second, strict=True)
    )


def expand_to_rank(values: Tensor, rank: int) -> Tensor:
    """Appends axes up to `rank`, so that `values` broadcasts from the batch axis onwards."""
    values = as_tensor(values)
    for _ in range(rank - len(values.shape)):
        values = ops.expand_dims(values, -1)
    return values


def promote_to_float32(dtype: Any) -> str:
    return "float64" if keras.backend.standardize_dtype(dtype) == "float64" else "float32"
