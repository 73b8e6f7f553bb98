"""A callback that shows which branch is weak."""

import contextlib
from typing import Any

import keras
from keras import ops

from ordpool_keras.metrics import compute_matches
from ordpool_keras.models.guidebp import GuideBPModel, get_label_rule
from ordpool_keras.ops.batch import read_batch
from ordpool_keras.ops.labels import LabelRule
from ordpool_keras.ops.objective import compute_routed_gradient
from ordpool_keras.tensors import Tensor

__all__ = ["BranchMonitor"]


class BranchMonitor(keras.callbacks.Callback):
    """Logs each branch's accuracy and its fraction of the routed gradient after every epoch.

    The entries `branch_<i>_accuracy` and `branch_<i>_gradient_share` reach the history and every
    callback listed after this one. The second is the fraction of the paper's loss's gradient,
    summed in absolute value over the log-probabilities, that the branch receives. The fractions sum
    to 1, and the weakest branch has the largest. A soft label counts as its most likely class.

    A branch's accuracy is taken where it is present. Positions that are masked, have a sample
    weight of 0 or hold the loss's `ignore_class` are excluded. Keras cannot infer that higher is
    better for a callback's entry, so pass `mode="max"` to `EarlyStopping` and `ModelCheckpoint`.

    The model is a `models.GuideBPModel`, or any model that returns stacked branch logits.

    Args:
        x: Inputs to measure on, or a finite data set of inputs and labels, as for `evaluate`.
        y: Labels, unless `x` holds them.
        batch_size: As for `evaluate`.
        prefix: A prefix for the names in the logs, such as `"val_"`.

    Example:
        ```python
        x, y = np.random.rand(16, 8), np.arange(16) % 4
        inputs = keras.Input((8,))
        model = opk.models.GuideBPModel(inputs, [keras.layers.Dense(4)(inputs) for _ in range(2)])
        model.compile("adam")
        history = model.fit(x, y, callbacks=[opk.callbacks.BranchMonitor(x, y)], verbose=0)
        history.history["branch_1_gradient_share"]
        ```
    """

    def __init__(
        self, x: Any, y: Any = None, batch_size: int | None = None, prefix: str = ""
    ) -> None:
        super().__init__()
        if y is None and all(hasattr(leaf, "shape") for leaf in keras.tree.flatten(x)):
            raise ValueError("`y` is required unless `x` is a data set. Received: y=None")
        self._data = {"x": x, "y": y, "batch_size": batch_size}
        self.prefix = prefix

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        model = self.model
        with _get_strategy_scope(model):
            self._evaluator = _Evaluator(
                model.branch_model() if isinstance(model, GuideBPModel) else model
            )
            self._evaluator.compile(
                optimizer=None,
                weighted_metrics=[_BranchStatistics(get_label_rule(model))],
                run_eagerly=model.run_eagerly,
                jit_compile=model.jit_compile,
            )

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        results = self._evaluator.evaluate(**self._data, verbose=0, return_dict=True)
        del results["loss"]
        logs.update({self.prefix + name: value for name, value in results.items()})


def _get_strategy_scope(model: keras.Model) -> Any:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


class _Evaluator(keras.Model):
    """Evaluates a network without changing that network's compile settings."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__(name="branch_evaluator")
        self.network = network
        self.built = True

    def call(self, inputs: Any) -> Tensor:
        return self.network(inputs, training=False)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        return ops.zeros(())


class _BranchStatistics(keras.metrics.Metric):
    # Rows: predictions, correct predictions and routed gradient. One column for each branch.
    totals: Any = None

    def __init__(self, rule: LabelRule) -> None:
        super().__init__(name="branches")
        self.rule = rule

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        counted = None if sample_weight is None else ops.not_equal(sample_weight, 0)
        batch = read_batch(y_true, y_pred, counted, self.rule)
        logits, present, _, _ = batch.branches
        branch_count = logits.shape[-2]
        if self.totals is None:
            self.totals = self.add_variable((3, branch_count), "zeros")
        is_correct, weights = compute_matches(batch, logits, present)
        rows = [weights, weights * is_correct, weights * ops.abs(compute_routed_gradient(batch))]
        totals = ops.stack([ops.sum(row, axis=-1) for row in rows], axis=-2)
        totals = ops.sum(ops.reshape(totals, (-1, 3, branch_count)), axis=0)
        self.totals.assign_add(ops.cast(totals, self.dtype))

    def result(self) -> dict[str, Tensor]:
        counts, correct, gradient = ops.unstack(ops.convert_to_tensor(self.totals))
        columns = {
            "accuracy": ops.divide_no_nan(correct, counts),
            "gradient_share": ops.divide_no_nan(gradient, ops.sum(gradient)),
        }
        return {
            f"branch_{branch}_{name}": value
            for name, values in columns.items()
            for branch, value in enumerate(ops.unstack(values))
        }
