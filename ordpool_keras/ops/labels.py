"""Validates and converts the label formats that the losses accept."""

from numbers import Integral
from typing import Any, NamedTuple

import keras
from keras import ops

from ordpool_keras.ops.branches import STACKING_HINT, are_shapes_compatible, expand_to_rank
from ordpool_keras.private_api.training import is_inferring_shapes
from ordpool_keras.tensors import Shape, Tensor, as_tensor

# Probabilities that were computed in a half type are off by up to one rounding error.
_TOLERANCE = 0.01


class Labels(NamedTuple):
    """Validated labels. They are 0 where they are ignored or not required."""

    values: Tensor  # (batch, ..., 1) class indices, or (batch, ..., classes); floats
    class_count: int
    valid: Tensor  # (batch, ...)
    not_ignored: Tensor | None  # (batch, ..., 1), or one flag for each binary label

    @property
    def is_sparse(self) -> bool:
        return self.values.shape[-1] != self.class_count

    def get_indices(self) -> Tensor:
        """Returns each sample's most likely class; any class where the label is invalid."""
        if not self.is_sparse:
            return ops.argmax(self.values, axis=-1)
        return ops.cast(ops.where(self.valid, self.values[..., 0], 0.0), "int32")

    def to_dense(self) -> Tensor:
        """Returns the labels with an entry for each class."""
        if not self.is_sparse:
            return self.values
        dtype = self.values.dtype
        return ops.cast(ops.equal(self.values, ops.arange(self.class_count, dtype=dtype)), dtype)

    def set_invalid_to_nan(self, values: Tensor) -> Tensor:
        """Returns `values`, shaped `(batch, ...)` or longer, with NaN at every invalid label."""
        return ops.where(expand_to_rank(self.valid, len(values.shape)), values, float("nan"))


class LabelRule(NamedTuple):
    """The label values that are accepted."""

    binary: bool = False
    ignore_class: int | None = None
    allow_soft: bool = True

    def check_shape(self, shape: Shape, logits_shape: Shape) -> None:
        """Raises unless `shape` fits class indices, or labels with an entry for each class."""
        sample_shape, class_count = logits_shape[:-2], logits_shape[-1]
        if class_count == 1 and not self.binary:
            raise ValueError(
                "A softmax requires at least two classes; for one logit use "
                f"`losses.BinaryGuideBP`. Received: logits.shape={logits_shape}"
            )
        leading, trailing = shape[: len(sample_shape)], shape[len(sample_shape) :] or (1,)
        allowed = [(class_count,)] if self.binary else [(class_count,), (1,)]
        if not are_shapes_compatible(leading, sample_shape) or trailing not in allowed:
            sparse = f"integer labels of shape {sample_shape} or {(*sample_shape, 1)}, or one-hot"
            raise ValueError(
                f"Logits of shape {logits_shape}, read as (batch, ..., branches, classes), require "
                f"{'binary' if self.binary else sparse} labels of shape "
                f"{(*sample_shape, class_count)}. If those logits are one branch of several, "
                f"{STACKING_HINT} Received: labels.shape={shape}"
            )

    def validate(
        self, labels: Tensor, class_count: int, xp: Any = ops
    ) -> tuple[Tensor, Tensor, str]:
        """Returns which labels are valid, `Labels.not_ignored`, and the rule as text.

        `labels` is `(..., 1)` or `(..., classes)`, and `xp` is `keras.ops` or NumPy.
        """
        ignored = self.ignore_class
        if labels.shape[-1] == 1 or self.binary:
            if self.binary:
                description = "Binary labels must lie between 0 and 1."
                valid = (labels >= 0) & (labels <= 1 + _TOLERANCE)
            else:
                description = f"Labels must be integers from 0 to {class_count - 1}."
                valid = xp.equal(labels, xp.floor(labels)) & (labels >= 0) & (labels < class_count)
            not_ignored = None if ignored is None else xp.not_equal(labels, ignored)
        else:
            total, minimum = (f(labels, axis=-1, keepdims=True) for f in (xp.sum, xp.min))
            valid = (minimum >= 0) & (xp.abs(total - 1) <= _TOLERANCE)
            description = (
                "One-hot and soft labels must not be negative, and each row must sum to 1. "
                "For classes that do not exclude each other, use `losses.BinaryGuideBP`."
            )
            if not self.allow_soft:
                description = "Routing requires integer or one-hot labels, not soft labels."
                valid = valid & xp.equal(xp.max(labels, axis=-1, keepdims=True), 1)
            if ignored is None:
                not_ignored = None
            elif 0 <= ignored < class_count:
                not_ignored = xp.not_equal(labels[..., ignored : ignored + 1], 1)
            else:  # one-hot encoding turns such a class into a row of zeros
                not_ignored = xp.not_equal(total, 0) | xp.not_equal(minimum, 0)
        if not_ignored is not None:
            valid = valid | xp.logical_not(not_ignored)
        return xp.all(valid, axis=-1), not_ignored, description


def read_labels(labels: Tensor, logits: Tensor, rule: LabelRule, required: Tensor = None) -> Labels:
    """Validates `labels` where `required` is true. Invalid values raise, if the backend can."""
    labels = ops.cast(as_tensor(labels), logits.dtype)
    rule.check_shape(tuple(labels.shape), tuple(logits.shape))
    labels = expand_to_rank(labels, len(logits.shape) - 1)
    valid, not_ignored, description = rule.validate(labels, logits.shape[-1])
    if not_ignored is not None:
        labels = ops.where(not_ignored, labels, 0.0)
    if required is not None:
        valid = ops.logical_or(valid, ops.logical_not(required))
        labels = ops.where(ops.expand_dims(required, -1), labels, 0.0)
    _assert_valid(valid, labels, description)
    if not keras.backend.is_keras_tensor(logits):
        for axis, size in enumerate(logits.shape[:-2]):
            if size is None or labels.shape[axis] is None:  # a size of 1 would broadcast
                same_size = ops.equal(ops.shape(labels)[axis], ops.shape(logits)[axis])
                valid = ops.logical_and(valid, same_size)
    return Labels(labels, logits.shape[-1], valid, not_ignored)


def check_ignore_class(ignore_class: int | None) -> int | None:
    if not isinstance(ignore_class, Integral | None):
        raise ValueError(f"`ignore_class` must be an integer or None. Received: {ignore_class=}")
    return None if ignore_class is None else int(ignore_class)


def _assert_valid(valid: Tensor, labels: Tensor, description: str) -> None:
    """Raises eagerly or when a TensorFlow graph runs. Other compiled code cannot raise."""
    if keras.backend.is_keras_tensor(valid) or is_inferring_shapes():
        return
    backend = keras.backend.backend()
    if backend == "tensorflow":
        import tensorflow as tf

        if tf.is_symbolic_tensor(valid):
            bounds = [tf.reduce_min(labels), "to", tf.reduce_max(labels)]
            tf.raw_ops.Assert(
                condition=ops.all(valid), data=[f"{description} Received: labels=", *bounds]
            )
            return
    elif backend == "jax":
        import jax

        if isinstance(valid, jax.core.Tracer):
            return
    elif backend == "torch":
        import torch

        if torch.compiler.is_compiling():
            return
    elif backend == "mlx":
        try:
            valid.tolist()
        except ValueError:  # MLX has no API to detect that `mx.compile` is tracing.
            return
    if not ops.all(valid):
        invalid_label = ops.convert_to_numpy(labels)[~ops.convert_to_numpy(valid)][0]
        raise ValueError(f"{description} Received: label={invalid_label.squeeze()}")
