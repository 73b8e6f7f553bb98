"""A classifier whose loss sees its branches while everything else sees their combination."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from ordpool_keras.layers.branches import CombineBranches, MaskBranches, StackBranches
from ordpool_keras.layers.probability_heads import reject_probabilities
from ordpool_keras.losses import BinaryGuideBP, BranchLoss, GuideBP
from ordpool_keras.models.guidebp_metrics import update_metrics
from ordpool_keras.models.guidebp_steps import ModelWithBranchSteps
from ordpool_keras.ops.labels import LabelRule
from ordpool_keras.ops.routing import check_mode
from ordpool_keras.private_api.history import get_producer
from ordpool_keras.tensors import Tensor


@keras.saving.register_keras_serializable(package="ordpool_keras")
class GuideBPModel(ModelWithBranchSteps):
    """A classifier with several branches, trained with one label array.

    `GuideBPModel(inputs, branches, inference="mean", present=None, binary=False, **kwargs)`

    The loss sees the stacked branch logits. Calls, `predict` and exports give the combined logits,
    `(batch, ..., classes)`. Keras' metrics see their probabilities unless they have
    `from_logits=True`; `metrics.BranchAccuracy` and `metrics.EnsembleAccuracy` work too. Compiled
    without a loss, the model trains with `GuideBPModel.default_loss()`.

    Args:
        inputs: The model's input or inputs, as for `keras.Model`.
        branches: A list of logits, each `(batch, ..., classes)`, or one stacked tensor,
            `(batch, ..., branches, classes)`. Keras clones a model by passing the output of its
            `CombineBranches`, whose settings then replace the next three arguments.
        inference: `"mean"` or `"strong"`, as in `ops.combine_branches`. The attribute of the same
            name can be set at any time.
        present: A Keras tensor, `(batch, branches)`, that is one of the inputs or made from them.
            Where it is false, that branch's logits affect no loss, metric or output.
        binary: Whether each logit is a yes-or-no label of its own. Heads with one logit and
            `compile` with a binary loss imply it.
        **kwargs: `name` and `trainable`.

    Example:
        ```python
        inputs = keras.Input((8,))
        model = opk.models.GuideBPModel(inputs, [keras.layers.Dense(4)(inputs) for _ in range(3)])
        model.compile("adam", metrics=["accuracy"])
        model.fit(np.random.rand(16, 8), np.arange(16) % 4, verbose=0)
        model.inference = "strong"
        ```
    """

    # Keras 3.13 saves and clones a model as a graph only if it has the signature of `keras.Model`.
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        inputs, stacked, combine, options = _connect_branches(*args, **kwargs)
        # With `mask` left out, Keras 3.13 adds the mask's operations, which `.h5` cannot load.
        super().__init__(inputs, combine(stacked, mask=None), **options)
        # Held by a function, so that Keras neither tracks nor saves the layers a second time.
        branch_model = keras.Model(inputs, stacked, name=f"{self.name}_branches")
        self._get_branch_model = lambda: branch_model

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "GuideBPModel":
        """Rebuilds the model from the config of its graph of layers."""
        graph = keras.Model.from_config(dict(config), custom_objects)
        return cls(graph.input, graph.outputs[0], name=graph.name, trainable=graph.trainable)

    @staticmethod
    def default_loss(binary: bool = False, **options: Any) -> GuideBP:
        """Returns the objective used when `compile` is given no loss.

        It mixes the paper's loss, the branches' own cross-entropies and the ensemble's as 1:3:3.
        The weights sum to 1, so learning rates that suit one cross-entropy suit the mix.

        Args:
            binary: Whether to return the objective for sigmoid heads.
            **options: Further arguments of the loss, such as `ignore_class`.
        """
        loss = BinaryGuideBP if binary else GuideBP
        return loss(routed_weight=1 / 7, branch_weight=3 / 7, ensemble_weight=3 / 7, **options)

    @property
    def binary(self) -> bool:
        """Whether the logits go into a sigmoid each, rather than into one softmax."""
        return self.layers[-1].binary

    @property
    def inference(self) -> str:
        """How the branches are combined: `"mean"` or `"strong"`."""
        return self.layers[-1].mode

    @inference.setter
    def inference(self, mode: str) -> None:
        self.layers[-1].mode = check_mode(mode)
        self.train_function = self.test_function = self.predict_function = None

    def branch_model(self) -> keras.Model:
        """Returns a model with the same weights that outputs `(batch, ..., branches, classes)`."""
        return self._get_branch_model()

    def compile(
        self, optimizer: Any = "rmsprop", loss: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """As `keras.Model.compile`; the loss takes stacked branch logits and may be left out."""
        if isinstance(loss, str) and keras.saving.get_registered_object(loss):
            loss = keras.losses.get(loss)
        for given in keras.tree.flatten(loss):
            _reject_builtin_loss(given)
            if isinstance(given, BranchLoss):
                if self.binary and not given.binary:
                    raise ValueError(
                        "This model's heads are binary, so it needs a loss such as "
                        f"`losses.BinaryGuideBP`. Received: loss={given!r}"
                    )
                self.layers[-1].binary = given.binary
        loss = self.default_loss(self.binary) if loss is None else loss
        super().compile(optimizer, loss, *args, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras skips this step for every model that overrides `compile`.
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def fit(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.fit`; an array of labels is checked before training starts."""
        self._check_labels(super().fit, x, y, *args, **kwargs)
        return super().fit(x, y, *args, **kwargs)

    def evaluate(self, x: Any = None, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`; an array of labels is checked first."""
        self._check_labels(super().evaluate, x, y, *args, **kwargs)
        return super().evaluate(x, y, *args, **kwargs)

    def call(
        self, inputs: Any, training: bool | None = None, mask: Any = None, combine: bool = True
    ) -> Tensor:
        network: Any = super() if combine else self.branch_model()
        return network.call(inputs, training=training, mask=mask)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Tensor = None,
        sample_weight: Tensor = None,
        training: bool = True,
    ) -> Tensor:
        """As in Keras. Unless `y_pred` is the branch logits, they are computed from `x`."""
        branches = self._get_branch_logits(x, y_pred, training)
        return super().compute_loss(x, y, branches, sample_weight, training)

    def compute_metrics(
        self, x: Any, y: Any, y_pred: Tensor, sample_weight: Tensor = None
    ) -> dict[str, Tensor]:
        """As in Keras; `y_pred` is the branch logits or the combined ones."""
        combined = self.layers[-1](y_pred) if self._is_stacked(y_pred) else y_pred
        branches = functools.partial(self._get_branch_logits, x, y_pred, training=False)
        update_metrics(self, y, combined, branches, sample_weight, get_label_rule(self))
        return self.get_metrics_result()

    def _is_stacked(self, logits: Tensor) -> bool:
        return logits is not None and len(logits.shape) > len(self.output_shape)

    def _get_branch_logits(self, x: Any, y_pred: Tensor, training: bool) -> Tensor:
        if self._is_stacked(y_pred):
            return y_pred
        if x is None:
            raise ValueError(
                "The loss needs the branch logits: pass `y_pred=model.branch_model()(x)`, or `x`. "
                f"Received: x=None and y_pred of shape {getattr(y_pred, 'shape', None)}"
            )
        return self.branch_model()(x, training=training)

    def _check_labels(self, method: Callable, x: Any, y: Any, *args: Any, **kwargs: Any) -> None:
        """Compiled steps cannot raise on a bad label on every backend, but this can."""
        if not isinstance(y, np.ndarray) or not isinstance(self.loss, BranchLoss):
            return
        rule = get_label_rule(self)
        shape: Any = (None, *self.branch_model().output_shape[1:])
        rule.check_shape(y.shape, shape)
        valid, _, _ = rule.validate(y[..., None] if y.ndim < len(shape) - 1 else y, shape[-1], np)
        if valid.all():
            return
        # A mask or a weight of 0 may permit the label, so the loss checks the first such sample.
        first = np.unravel_index(np.argmin(valid), valid.shape)[0]
        weights = (
            inspect.signature(method).bind(x, y, *args, **kwargs).arguments.get("sample_weight")
        )
        x, y, weights = keras.tree.map_structure(
            lambda array: None if array is None else array[first : first + 1], (x, y, weights)
        )
        self.loss(y, self.branch_model()(x, training=False), weights)


# The `.h5` format stores the bare name of a model's class.
keras.saving.get_custom_objects()["GuideBPModel"] = GuideBPModel


def get_label_rule(model: keras.Model) -> LabelRule:
    """Returns the rule for valid labels of a compiled model with branches."""
    loss = keras.tree.flatten(model.loss)[0]
    binary = getattr(model if isinstance(model, GuideBPModel) else loss, "binary", False)
    return LabelRule(binary, getattr(loss, "ignore_class", None))


def _connect_branches(
    inputs: Any,
    branches: Sequence[keras.KerasTensor] | keras.KerasTensor,
    inference: str = "mean",
    present: keras.KerasTensor | None = None,
    binary: bool = False,
    **options: Any,
) -> tuple[Any, keras.KerasTensor, CombineBranches, dict[str, Any]]:
    """Reads the constructor's arguments. Returns the inputs, stacked logits and last layer."""
    layer, sources, _ = get_producer(branches)
    if not isinstance(layer, CombineBranches):
        stacked = _stack_branches(branches, present)
        return (
            inputs,
            stacked,
            CombineBranches(inference, binary or stacked.shape[-1] == 1),
            options,
        )
    if inference != "mean" or present is not None or binary:
        raise ValueError(
            "`branches` are already combined, so `inference`, `present` and `binary` cannot "
            f"apply. Pass the input of '{layer.name}' instead. "
            f"Received: {inference=}, {present=}, {binary=}"
        )
    # A new layer, so that a clone switches its inference alone.
    return inputs, sources[0], CombineBranches.from_config(layer.get_config()), options


def _stack_branches(branches: Any, present: keras.KerasTensor | None) -> keras.KerasTensor:
    leaves = branches if isinstance(branches, (list, tuple)) else [branches]
    if not leaves or not all(map(keras.backend.is_keras_tensor, leaves)):
        raise ValueError(
            "`branches` must be a list of Keras tensors, or one that stacks them. "
            f"Received: branches={branches!r}"
        )
    reject_probabilities(branches)
    stacked = StackBranches()(branches) if leaves is branches else branches
    if present is None:
        return stacked
    if not keras.backend.is_keras_tensor(present):
        raise ValueError(
            "`present` must be a Keras tensor, such as `keras.Input((branches,), dtype='bool')`. "
            f"Received: {present=}"
        )
    return MaskBranches()([stacked, present])


def _reject_builtin_loss(loss: Any) -> None:
    if isinstance(loss, str) or getattr(loss, "__module__", "").startswith("keras."):
        raise ValueError(
            "The loss of a GuideBPModel takes stacked logits, (batch, ..., branches, classes), "
            "which Keras' own losses misread. Leave `loss` out, or use `losses.GuideBP`, "
            f"`losses.AveragedLogits` or `losses.IndependentBranches`. Received: loss={loss!r}"
        )
