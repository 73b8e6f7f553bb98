"""The kernel under TensorFlow: eager code calls its ops, and graphs contain markers."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from ordpool_keras import portable
from ordpool_keras.geometry import Windows
from ordpool_keras.native.bindings import tensorflow_markers
from ordpool_keras.native.bindings.protocol import ExecutionMode, Kernel
from ordpool_keras.native.build import targets
from ordpool_keras.native.c_api import Library
from ordpool_keras.operands import Gradients, Implementation, Operands
from ordpool_keras.private_api import lowering
from ordpool_keras.tensors import Tensor

FRAMEWORK = f"TensorFlow {tf.__version__}"
EXECUTION_MODES: tuple[ExecutionMode, ...] = ("eagerly", "in a graph", "under XLA")
# With markers, so that a model exported without the kernel still uses it where it is loaded.
FALLBACK: Implementation = tensorflow_markers


def create_shim_target() -> targets.Target:
    root = Path(tf.sysconfig.get_include())
    includes = root, root / "external/highwayhash", root / "external/farmhash_archive/src"
    link_flags = tf.sysconfig.get_link_flags()
    return targets.create_shim_target(
        f"{FRAMEWORK} {tf.version.GIT_VERSION}",
        ("tensorflow/shim.cc", "xla/ffi_handlers.cc"),
        [*tf.sysconfig.get_compile_flags(), *(f"-isystem{directory}" for directory in includes)],
        [*link_flags, link_flags[-1].replace("tensorflow_framework", "tensorflow_cc")],
    )


def create_kernel(library: Library, shim: Path) -> Kernel:
    return TensorFlowKernel(library, shim)


def get_accelerators() -> set[str]:
    return {device.device_type.lower() for device in tf.config.get_visible_devices()} - {"cpu"}


def exclude_from_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.autograph.experimental.do_not_convert(function)


class TensorFlowKernel:
    def __init__(self, library: Library, shim: Path) -> None:
        self.library = library
        self.ops = tf.load_op_library(str(shim))
        symbols = ctypes.CDLL(str(shim))
        self._fusion_setters = {
            "in a graph": symbols.ordpool_set_graph_fusion,
            "under XLA": symbols.ordpool_set_xla_fusion,
        }
        tf.RegisterGradient("OrdinalPool")(self._compute_gradient)
        tf.RegisterGradient("OrdinalPoolGrad")(_compute_second_derivative)

    def set_enabled(self, mode: ExecutionMode, enabled: bool) -> None:
        if mode in self._fusion_setters:
            self._fusion_setters[mode](ctypes.c_bool(enabled))

    def pool(self, windows: Windows, operands: Operands) -> Tensor:
        if not tf.executing_eagerly():
            return tensorflow_markers.pool(windows, operands)
        inputs, weights = tf.convert_to_tensor(operands.inputs), _to_list(operands.weights)
        keep_residual = lowering.is_recorded_by_tape([inputs, *weights])
        masks = _to_list(operands.mask)
        return self.ops.ordinal_pool(inputs, weights, masks, windows.spec, keep_residual).output

    def backward(self, windows: Windows, operands: Operands, output_grad: Tensor) -> Gradients:
        if not tf.executing_eagerly():
            return tensorflow_markers.backward(windows, operands, output_grad)
        return self._run_backward(windows.spec, operands, output_grad, residual=None)

    def run_both_passes(
        self, mode: ExecutionMode, windows: Windows, operands: Operands, output_grad: Tensor
    ) -> tuple[Tensor, Gradients]:
        def run_passes(operands: Operands, output_grad: Tensor) -> tuple[Tensor, Gradients]:
            sources = [operands.inputs, *_to_list(operands.weights)]
            with tf.GradientTape() as tape:
                tape.watch(sources)
                outputs = self.pool(windows, operands)
            input_grad, *weight_grads = tape.gradient(outputs, sources, output_grad)
            return outputs, Gradients(input_grad, _from_list(weight_grads))

        if mode == "eagerly":
            return run_passes(operands, output_grad)
        function = tf.function(run_passes, jit_compile=mode == "under XLA", autograph=False)
        # A concrete function is a graph even under `run_functions_eagerly`.
        return function.get_concrete_function(operands, output_grad)(operands, output_grad)

    def _compute_gradient(self, op: Any, output_grad: Tensor, _: Any) -> list[Tensor | None]:
        operands, _ = _split_op_inputs(op)
        gradients = self._run_backward(op.get_attr("spec"), operands, output_grad, op.outputs[1])
        return _to_operand_gradients(operands, gradients)

    def _run_backward(
        self, spec: Sequence[int], operands: Operands, output_grad: Tensor, residual: Tensor | None
    ) -> Gradients:
        weights, masks, residuals = map(_to_list, (operands.weights, operands.mask, residual))
        input_grad, weight_grads = self.ops.ordinal_pool_grad(
            operands.inputs, weights, masks, output_grad, residuals, spec
        )
        return Gradients(input_grad, _from_list(weight_grads))


def _compute_second_derivative(op: Any, *cotangents: Tensor) -> list[Tensor | None]:
    operands, (output_grad, *residuals) = _split_op_inputs(op)
    sources = [operands.inputs, output_grad, *_to_list(operands.weights)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        gradients = portable.backward(Windows.from_spec(op.get_attr("spec")), operands, output_grad)
    for_inputs, for_output_grad, *for_weights = tape.gradient(
        [gradients.inputs, *_to_list(gradients.weights)], sources, list(cotangents)
    )
    for_operands = _to_operand_gradients(operands, Gradients(for_inputs, _from_list(for_weights)))
    return [*for_operands, for_output_grad, *[None] * len(residuals)]


def _split_op_inputs(op: Any) -> tuple[Operands, list[Tensor]]:
    """Returns the operands of either op, and its remaining inputs."""
    inputs, *rest = op.inputs
    weights = rest.pop(0) if op.get_attr("num_weights") else None
    mask = rest.pop(0) if op.get_attr("num_masks") else None
    return Operands(inputs, weights, mask), rest


def _to_operand_gradients(operands: Operands, gradients: Gradients) -> list[Tensor | None]:
    """Returns a gradient for each operand that is an input of the op. The mask's is None."""
    pairs = zip(operands, Operands(gradients.inputs, gradients.weights), strict=True)
    return [gradient for operand, gradient in pairs if operand is not None]


def _to_list(tensor: Tensor | None) -> list[Tensor]:
    """The ops represent an optional tensor as a list of at most one."""
    return [] if tensor is None else [tf.convert_to_tensor(tensor)]


def _from_list(tensors: Sequence[Tensor]) -> Tensor | None:
    return tensors[0] if tensors else None
