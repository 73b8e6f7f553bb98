"""Helpers that several test directories share."""

import os
import subprocess
import sys
import textwrap

import keras
import numpy as np


def to_numpy(tensor):
    if keras.backend.standardize_dtype(tensor.dtype) in ("float16", "bfloat16"):
        tensor = keras.ops.cast(tensor, "float32")
    return np.array(keras.ops.convert_to_numpy(tensor))


def draw_tied_values(shape, seed=0, levels=3):
    """Values from so few levels that most windows hold ties. Exact in every float type."""
    return np.random.default_rng(seed).integers(-levels, levels + 1, shape).astype("float32") / 4


def compute_vjp(function, operands, output_grad):
    """`function(*operands)`, then the gradient of each operand, on any backend. Can be nested."""
    operands = [keras.ops.convert_to_tensor(operand) for operand in operands]
    output_grad = keras.ops.convert_to_tensor(output_grad)
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(operands)
            output = function(*operands)
        gradients = tape.gradient(output, operands, output_grad, unconnected_gradients="zero")
        return output, *map(tf.convert_to_tensor, gradients)
    if keras.backend.backend() == "jax":
        import jax

        output, gradients = jax.vjp(function, *operands)
        return output, *gradients(output_grad)
    if keras.backend.backend() == "mlx":
        import mlx.core as mx

        [output], gradients = mx.vjp(function, operands, [output_grad])
        return output, *gradients
    import torch

    output = function(*(operand.requires_grad_() for operand in operands))
    options = {"create_graph": True, "materialize_grads": True}
    return output, *torch.autograd.grad(output, operands, output_grad, **options)


def jit_on_jax(function):
    """JAX compiles every new op that it runs eagerly, which is slower than compiling them all."""
    if keras.backend.backend() != "jax":
        return function
    import jax

    return jax.jit(function)


def start_python(code, *args, python=sys.executable, cwd=None, **env):
    return subprocess.Popen(
        [python, "-c", textwrap.dedent(code), *map(str, args)],
        env=os.environ | {name: str(value) for name, value in env.items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    """Returns the standard output and error of a process that must succeed."""
    stdout, stderr = process.communicate(timeout=900)
    assert process.returncode == 0, stderr[-4000:]
    return stdout, stderr


def run_python(code, *args, **options):
    return wait_for_output(start_python(code, *args, **options))


def list_executed_ops(function, *args):
    """The op types in the graphs that TensorFlow really runs for a call, after all its passes."""
    from tensorflow.python.eager import context

    with context.collect_graphs(optimized=True) as graphs:
        function(*args)
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for f in graph.library.function for node in f.node_def]
    return {node.op for node in nodes}
