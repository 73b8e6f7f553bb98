"""The optimizer of the GuideBP paper."""

import math
from typing import Any

import keras
from keras import ops

from ordpool_keras.layers.weight_variable import get_scale
from ordpool_keras.private_api.training import OwnWeightDecay, get_variable_index
from ordpool_keras.tensors import Tensor

__all__ = ["AdaBound"]


@keras.saving.register_keras_serializable(package="ordpool_keras")
class AdaBound(OwnWeightDecay):
    """Adam with step sizes clipped to bounds that converge to plain SGD (Luo et al., 2019).

    At step `t`, with Adam's moments `m` and `v`, a weight moves by `-m` times

        clip(lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) / (sqrt(v) + epsilon),
             f * (1 - 1 / (gamma * t + 1)), f * (1 + 1 / (gamma * t)))

    where `f = final_lr * lr / (the highest lr so far)`, so that the bounds follow a decay and
    a warm-up does not inflate them.

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a callable.
        final_lr: The SGD rate that both bounds approach.
        gamma: The rate at which the bounds converge.
        beta_1: Decay of the first moment.
        beta_2: Decay of the second moment.
        epsilon: Added to the square root of the second moment.
        initial_learning_rate: A fixed rate to use in place of the highest so far.
        **kwargs: Options of every Keras optimizer, such as `clipnorm`. As in the authors' code,
            `weight_decay` is an L2 penalty: that multiple of each weight is added to its gradient.
            For a pooling layer, the penalty is on its effective weights.

    Example:
        ```python
        optimizer = opk.optimizers.AdaBound(1e-3, final_lr=0.1)
        ```
    """

    def __init__(
        self,
        learning_rate: Any = 1e-3,
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        initial_learning_rate: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        positive = {"final_lr": final_lr, "gamma": gamma, "epsilon": epsilon}
        if initial_learning_rate is not None:
            positive["initial_learning_rate"] = initial_learning_rate
        for name, value in positive.items():
            if not 0 < value < math.inf:
                raise ValueError(f"`{name}` must be positive. Received: {name}={value}")
        for name, value in [("beta_1", beta_1), ("beta_2", beta_2)]:
            if not 0 <= value < 1:
                raise ValueError(f"`{name}` must be in [0, 1). Received: {name}={value}")
        self.final_lr = final_lr
        self.gamma = gamma
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.initial_learning_rate = initial_learning_rate
        self._initial_rate = float(ops.convert_to_numpy(self.learning_rate))

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        super().build(variables)
        self._scales = tuple(map(get_scale, variables))
        self._momentums, self._velocities = self.add_optimizer_variables(
            variables, ["momentum", "velocity"]
        )
        if self.initial_learning_rate is None:
            self._highest_rate = self.add_variable(
                (),
                keras.initializers.Constant(self._initial_rate),
                aggregation="only_first_replica",
                name="highest_learning_rate",
            )

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        rate = ops.convert_to_tensor(self.learning_rate)
        super().apply(grads, trainable_variables)
        if self.built and self.initial_learning_rate is None:
            rate = ops.cast(rate, self._highest_rate.dtype)
            self._highest_rate.assign(ops.maximum(self._highest_rate, rate))

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = get_variable_index(self, variable)
        momentum, velocity = self._momentums[index], self._velocities[index]
        gradient = ops.cast(gradient, variable.dtype)
        rate = ops.cast(learning_rate, variable.dtype)
        step = ops.cast(self.iterations + 1, variable.dtype)
        if self.has_weight_decay(variable):
            # The gradient of `weight_decay / 2 * (scale * variable)**2`.
            coefficient = self.weight_decay * self._scales[index] ** 2
            gradient = ops.add(gradient, ops.multiply(variable, coefficient))

        self.assign_add(momentum, ops.subtract(gradient, momentum) * (1 - self.beta_1))
        self.assign_add(velocity, ops.subtract(ops.square(gradient), velocity) * (1 - self.beta_2))

        adam_rate = rate * ops.sqrt(_compute_bias_correction(self.beta_2, step))
        adam_rate /= _compute_bias_correction(self.beta_1, step)
        final_rate = self.final_lr * self._compute_peak_fraction(rate)
        lower_fraction = self.gamma * step / (self.gamma * step + 1)
        step_size = adam_rate / (ops.sqrt(velocity) + self.epsilon)
        step_size = ops.clip(step_size, final_rate * lower_fraction, final_rate / lower_fraction)
        self.assign_sub(variable, ops.multiply(step_size, momentum))

    def _compute_peak_fraction(self, rate: Tensor) -> Tensor:
        if self.initial_learning_rate is not None:
            return rate / self.initial_learning_rate
        return ops.divide_no_nan(rate, ops.maximum(ops.cast(self._highest_rate, rate.dtype), rate))

    def load_own_variables(self, store: Any) -> None:
        count = len(store.keys())
        if self.built and self.initial_learning_rate is None and count == len(self.variables) - 1:
            # Written by 0.1.0, or with a fixed rate: only the highest rate is missing.
            store = {str(index): store[str(index)][()] for index in range(count)}
            store[str(count)] = self._highest_rate.numpy()
        super().load_own_variables(store)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "final_lr": self.final_lr,
            "gamma": self.gamma,
            "beta_1": self.beta_1,
            "beta_2": self.beta_2,
            "epsilon": self.epsilon,
            "initial_learning_rate": self.initial_learning_rate,
        }


def _compute_bias_correction(base: float, exponent: Tensor) -> Tensor:
    """Returns `1 - base**exponent`, without the cancellation that costs float32 three digits."""
    return -ops.expm1(exponent * (math.log(base) if base else -math.inf))
