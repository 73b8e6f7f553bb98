"""Training and test steps in which the loss sees a model's branches, for each backend."""

from typing import Any

import keras
from keras import ops

from ordpool_keras.private_api.training import MlxTrainerOverrides, get_ddp_model
from ordpool_keras.tensors import Tensor

Logs = dict[str, Tensor]


def _run_batch(model: Any, data: Any, training: bool, replicas: int = 1) -> tuple[Tensor, Logs]:
    """One forward pass, which gives the loss and updates every metric."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    # PyTorch shares gradients between processes only for a call through its wrapper.
    network = get_ddp_model(model) or model
    branches = network(x, training=training, combine=False)
    loss = model.compute_loss(x, y, branches, sample_weight, training)
    tracker = next(metric for metric in model.metrics if metric.name == "loss")
    tracker.update_state(ops.stop_gradient(loss) * replicas, ops.shape(branches)[0])
    return loss, model.compute_metrics(x, y, branches, sample_weight)


class TensorFlowSteps(keras.Model):
    """Keras has divided each replica's loss by the number of replicas."""

    def train_step(self, data: Any) -> Logs:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss, logs = _run_batch(self, data, True, self.distribute_strategy.num_replicas_in_sync)
            loss = self.optimizer.scale_loss(loss)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return logs

    def test_step(self, data: Any) -> Logs:
        return _run_batch(self, data, False, self.distribute_strategy.num_replicas_in_sync)[1]


class TorchSteps(keras.Model):
    """Gradients collect on the weights themselves."""

    def train_step(self, data: Any) -> Logs:
        import torch

        loss, logs = _run_batch(self, data, True)
        if weights := self.trainable_weights:
            self.zero_grad()
            self.optimizer.scale_loss(loss).backward()
            with torch.no_grad():
                self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return logs

    def test_step(self, data: Any) -> Logs:
        return _run_batch(self, data, False)[1]


class StatelessSteps(keras.Model):
    """Metrics are updated in the forward pass, where the branch logits have their mask."""

    def _run_stateless(self, state: tuple, data: Any, training: bool) -> tuple:
        """Returns the loss, the logs, and the updated non-trainable and metrics variables."""
        groups = self.trainable_variables, self.non_trainable_variables, self.metrics_variables
        mapping = [
            pair for group in zip(groups, state, strict=True) for pair in zip(*group, strict=True)
        ]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            loss, logs = _run_batch(self, data, training)
        return loss, logs, *([scope.get_current_value(v) for v in group] for group in groups[1:])

    def _scale_loss(self, loss: Tensor, optimizer_state: list[Tensor]) -> Tensor:
        mapping = list(zip(self.optimizer.variables, optimizer_state, strict=True))
        with keras.StatelessScope(mapping):
            return self.optimizer.scale_loss(loss)


class JaxSteps(StatelessSteps):
    """The steps are pure functions of the model's state."""

    def train_step(self, state: tuple, data: Any) -> tuple[Logs, tuple]:
        import jax

        trainable, non_trainable, optimizer, metrics = state

        def compute_scaled_loss(trainable: list[Tensor]) -> tuple[Tensor, tuple]:
            loss, *rest = self._run_stateless((trainable, non_trainable, metrics), data, True)
            return self._scale_loss(loss, optimizer), tuple(rest)

        gradients, updates = jax.grad(compute_scaled_loss, has_aux=True)(trainable)
        logs, non_trainable, metrics = updates
        trainable, optimizer = self.optimizer.stateless_apply(optimizer, gradients, trainable)
        return logs, (trainable, non_trainable, optimizer, metrics)

    def test_step(self, state: tuple, data: Any) -> tuple[Logs, tuple]:
        _, logs, non_trainable, metrics = self._run_stateless(state, data, False)
        return logs, (state[0], non_trainable, metrics)


class MlxSteps(MlxTrainerOverrides, StatelessSteps):
    """MLX's own steps average the gradients and statistics of several processes."""


_STEPS = {"tensorflow": TensorFlowSteps, "torch": TorchSteps, "jax": JaxSteps, "mlx": MlxSteps}
# NumPy and OpenVINO cannot train.
ModelWithBranchSteps: Any = _STEPS.get(keras.backend.backend(), keras.Model)
