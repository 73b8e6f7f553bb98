"""Layers that stack, route and combine the logits of a network's branches."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import keras
from keras import ops

from ordpool_keras.layers import absent_inputs
from ordpool_keras.layers.probability_heads import reject_probabilities
from ordpool_keras.ops.branches import (
    are_shapes_compatible,
    check_logits_shape,
    check_present_shape,
    create_branch_mask,
    is_branch_mask,
    promote_to_float32,
)
from ordpool_keras.ops.labels import LabelRule
from ordpool_keras.ops.routing import check_mode, combine_branches, route_weakest
from ordpool_keras.private_api.masks import attach_mask_to_primal
from ordpool_keras.tensors import Shape, Tensor


class _LogitsLayer(keras.layers.Layer):
    """Returns float32 under mixed precision, as a classifier's last layers should."""

    # Read by `absent_inputs` and `branch_usage`.
    stacks_branches = masks_branches = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True
        absent_inputs.install_hook()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        outputs = super().__call__(*args, **kwargs)
        attach_mask_to_primal(outputs)
        return outputs

    def build(self, input_shape: Any) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> keras.KerasTensor:
        shapes = keras.tree.map_structure(lambda tensor: tuple(tensor.shape), inputs)
        return keras.KerasTensor(self.compute_output_shape(shapes), dtype=self.variable_dtype)

    def _upcast(self, logits: Tensor) -> Tensor:
        return ops.cast(logits, promote_to_float32(self.variable_dtype))


@keras.saving.register_keras_serializable(package="ordpool_keras")
class StackBranches(_LogitsLayer):
    """Joins the branches' logits into the one tensor that the GuideBP losses take.

    Input: a list of tensors of one shape, `(batch, ..., classes)`.
    Output: `(batch, ..., branches, classes)`.

    A branch that ends in a softmax or a sigmoid raises `ValueError`: the losses apply their own.

    Example:
        ```python
        inputs = keras.Input((8,))
        branches = [keras.layers.Dense(10)(inputs) for _ in range(3)]
        model = keras.Model(inputs, opk.layers.StackBranches()(branches))
        model.compile("adam", opk.losses.GuideBP(branch_weight=1.0))
        ```
    """

    stacks_branches = True
    _is_deserialized = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "StackBranches":
        layer = super().from_config(config)
        layer._is_deserialized = True  # a saved model must open, whatever its heads
        return layer

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> keras.KerasTensor:
        if not self._is_deserialized:
            reject_probabilities(inputs)
        return super().compute_output_spec(inputs)

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return ops.stack([ops.cast(branch, self.variable_dtype) for branch in inputs], axis=-2)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        shapes = _unpack_shapes(input_shape, "StackBranches takes a list of the branches' logits")
        if any(
            len(shape) < 2 or not are_shapes_compatible(shape[:-1], shapes[0][:-1])
            for shape in shapes
        ):
            raise ValueError(
                f"All branches must have one shape, (batch, ..., classes). Received: {shapes}"
            )
        class_counts = [shape[-1] for shape in shapes]
        if len(set(class_counts)) > 1:
            raise ValueError(
                "All branches must have the same number of classes. "
                f"Received: class counts {class_counts}"
            )
        stacked = (*shapes[0][:-1], len(shapes), class_counts[0])
        check_logits_shape(stacked)
        return stacked

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor:
        masks = [mask for mask in keras.tree.flatten(previous_mask) if mask is not None]
        return reduce(ops.logical_and, masks) if masks else None


@keras.saving.register_keras_serializable(package="ordpool_keras")
class MaskBranches(_LogitsLayer):
    """Marks the branches that a sample lacks, for the losses, metrics and layers that follow.

    Input: `[branch_logits, present]`, with logits `(batch, ..., branches, classes)` and `present`
    `(batch, branches)` or `(batch, ..., branches)`, false or 0 for an absent branch.
    Output: the logits, 0 where absent, with a Keras mask of shape `(batch, ..., branches)`.

    In a functional model, an input that feeds only absent branches has no effect on training,
    whatever it holds.

    Example:
        ```python
        logits, present = keras.Input((3, 10)), keras.Input((3,), dtype="bool")
        combined = opk.layers.CombineBranches()(opk.layers.MaskBranches()([logits, present]))
        ```
    """

    masks_branches = True

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        logits, present = inputs
        kept = ops.expand_dims(create_branch_mask(logits, present), -1)
        # The ONNX converter makes a `where` that names no NaN a product, which would let one in.
        marked = ops.where(kept, ops.cast(logits, self.variable_dtype), math.nan)
        filler = ops.cast(ops.where(kept, math.nan, 0.0), self.variable_dtype)
        return ops.where(ops.not_equal(marked, marked), filler, marked)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        logits, present = _unpack_two_shapes(
            input_shape, "MaskBranches takes [branch_logits, present]"
        )
        check_present_shape(present, logits)
        return logits

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor:
        logits, present = inputs
        return create_branch_mask(logits, present, keras.tree.flatten(previous_mask)[0])


@keras.saving.register_keras_serializable(package="ordpool_keras")
class WeakestLogitRouting(_LogitsLayer):
    """Takes each class's log-probability from the weakest branch; see `ops.route_weakest`.

    Input: `[branch_logits, labels]`, with logits `(batch, ..., branches, classes)` and integer or
    one-hot labels. Output: `(batch, ..., classes)`.

    Example:
        ```python
        logits, labels = keras.Input((3, 10)), keras.Input((), dtype="int32")
        routed = opk.layers.WeakestLogitRouting()([logits, labels])
        ```
    """

    def call(self, inputs: Sequence[Tensor], mask: Any = None) -> Tensor:
        logits, labels = inputs
        mask = keras.tree.flatten(mask)[0]
        if mask is not None and not is_branch_mask(mask, logits):
            mask = ops.repeat(ops.expand_dims(mask, -1), logits.shape[-2], axis=-1)
        return ops.cast(route_weakest(self._upcast(logits), labels, mask), self.variable_dtype)

    def compute_output_shape(self, input_shape: Sequence[Shape]) -> Shape:
        usage = "WeakestLogitRouting takes [branch_logits, labels]"
        logits, labels = _unpack_two_shapes(input_shape, usage)
        LabelRule().check_shape(labels, logits)
        return (*logits[:-2], logits[-1])

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Tensor:
        return _compute_position_mask(keras.tree.flatten(previous_mask)[0], inputs[0])


@keras.saving.register_keras_serializable(package="ordpool_keras")
class CombineBranches(_LogitsLayer):
    """Combines stacked branch logits into one prediction; see `ops.combine_branches`.

    Input: `(batch, ..., branches, classes)`. Output: `(batch, ..., classes)`. Branches that
    `MaskBranches` has marked as absent are left out.

    Args:
        mode: `"mean"` for the mean of the branches' log-probabilities, or `"strong"` to follow
            the most confident branch.
        binary: Whether each logit is a yes-or-no label of its own, as a single logit always is.
        **kwargs: The base layer's arguments, such as `name` and `dtype`.

    Example:
        ```python
        logits = opk.layers.CombineBranches("strong")(keras.Input((3, 10)))  # (None, 10)
        ```
    """

    def __init__(self, mode: str = "mean", binary: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mode = check_mode(mode)
        self.binary = binary

    def call(self, inputs: Tensor, mask: Tensor = None) -> Tensor:
        present = mask if is_branch_mask(mask, inputs) else None
        combined = combine_branches(self._upcast(inputs), self.mode, present, self.binary)
        return ops.cast(combined, self.variable_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if any(keras.tree.is_nested(size) for size in input_shape):
            raise ValueError(
                "CombineBranches takes one tensor, as made by `layers.StackBranches`. "
                f"Received: a list of shapes {input_shape}"
            )
        check_logits_shape(tuple(input_shape))
        return (*input_shape[:-2], input_shape[-1])

    def compute_mask(self, inputs: Any, previous_mask: Tensor = None) -> Tensor:
        return _compute_position_mask(previous_mask, inputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mode": self.mode, "binary": self.binary}


def _compute_position_mask(mask: Tensor, logits: Tensor) -> Tensor:
    return ops.any(mask, axis=-1) if is_branch_mask(mask, logits) else mask


def _unpack_two_shapes(input_shape: Any, usage: str) -> list[Shape]:
    """The shapes of branch logits and of one more input."""
    shapes = _unpack_shapes(input_shape, usage)
    if len(shapes) != 2:
        raise ValueError(f"{usage}. Received: inputs of shape {input_shape}")
    check_logits_shape(shapes[0])
    return shapes


def _unpack_shapes(input_shape: Any, usage: str) -> list[Shape]:
    if not input_shape or not all(keras.tree.is_nested(shape) for shape in input_shape):
        raise ValueError(f"{usage}. Received: inputs of shape {input_shape}")
    return [tuple(shape) for shape in input_shape]
