"""One forward and backward pass to time, on TensorFlow, JAX and PyTorch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from ordpool_keras.tensors import Tensor

# Takes a list of tensors to differentiate with respect to, and a mask or None.
Function = Callable[[Sequence[Tensor], Tensor], Tensor]


@dataclass(frozen=True)
class Step:
    """Work that may continue asynchronously after `start` returns. Calling it waits for it."""

    start: Callable[[], Any]
    wait: Callable[[Any], object] = lambda result: None

    def __call__(self, repeats: int = 1) -> Any:
        for _ in range(repeats):
            result = self.start()
        self.wait(result)
        return result


def create_gradient_step(
    function: Function, operands: Sequence[Tensor], mask: Tensor = None, jit_compile: bool = False
) -> Step:
    """Returns a step that computes the output of `function`, and a gradient for each of `operands`.

    The output serves as its own gradient, so the backward pass waits for it, as in a network.
    `jit_compile` adds XLA to a `tf.function` and `torch.compile` to PyTorch. JAX always compiles.
    """
    factories = {
        "tensorflow": _create_tensorflow_step,
        "jax": _create_jax_step,
        "torch": _create_torch_step,
    }
    return factories[keras.backend.backend()](function, list(operands), mask, jit_compile)


def _create_tensorflow_step(
    function: Function, operands: list, mask: Tensor, jit_compile: bool
) -> Step:
    import tensorflow as tf

    @tf.function(jit_compile=jit_compile, autograph=False)
    def run_step(operands: list, mask: Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(operands)
            y = function(operands, mask)
        return y, tape.gradient(y, operands, output_gradients=y)

    start = functools.partial(run_step.get_concrete_function(operands, mask), operands, mask)
    if tf.config.get_visible_devices("GPU"):
        return Step(start, lambda _: tf.test.experimental.sync_devices())
    return Step(start)


def _create_jax_step(function: Function, operands: list, mask: Tensor, jit_compile: bool) -> Step:
    import jax

    @jax.jit
    def run_step(operands: list, mask: Tensor) -> Any:
        y, pull_back = jax.vjp(lambda operands: function(operands, mask), operands)
        return y, *pull_back(y)

    return Step(functools.partial(run_step, operands, mask), jax.block_until_ready)


def _create_torch_step(function: Function, operands: list, mask: Tensor, jit_compile: bool) -> Step:
    import torch

    leaves = [operand.detach().requires_grad_() for operand in operands]
    forward = torch.compile(function) if jit_compile else function

    def run_step() -> Any:
        y = forward(leaves, mask)
        return y, torch.autograd.grad(y, leaves, y)

    return (
        Step(run_step, lambda _: torch.cuda.synchronize()) if leaves[0].is_cuda else Step(run_step)
    )
