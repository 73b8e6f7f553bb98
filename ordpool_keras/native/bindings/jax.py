"""The kernel under JAX: a primitive that lowers to a custom call, or to built-in ops for export."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jax.extend.core import Primitive

from ordpool_keras.geometry import Windows
from ordpool_keras.native import c_api
from ordpool_keras.native.bindings import jax_portable
from ordpool_keras.native.bindings.jax_portable import unify_varying_axes
from ordpool_keras.native.bindings.protocol import ExecutionMode, Kernel
from ordpool_keras.native.build import targets
from ordpool_keras.native.c_api import Device, Library
from ordpool_keras.operands import Gradients, Implementation, Operands
from ordpool_keras.private_api import lowering, primitives
from ordpool_keras.tensors import Tensor

FRAMEWORK = f"JAX {jaxlib.__version__}"
EXECUTION_MODES: tuple[ExecutionMode, ...] = ("under XLA",)
FALLBACK: Implementation = jax_portable
_UNPATCHED_CONCATENATE = jnp.concatenate

# Tensors by their field names in `ordpool_buffers`. A residual comes with the flag "has_residual",
# because the passes may be compiled separately, and the forward pass to ops that do not write it.
NamedTensors = dict[str, Tensor]


class _Signature(NamedTuple):
    """The primitive's static parameter. It names the positional arguments and results."""

    windows: Windows
    argument_names: tuple[str, ...]
    residual_bytes: int  # Forward only, for the default device.

    @property
    def is_backward(self) -> bool:
        return "output_grad" in self.argument_names

    @property
    def result_names(self) -> tuple[str, ...]:
        if not self.is_backward:
            return ("output", "residual", "has_residual") if self.residual_bytes else ("output",)
        has_weights = "weights" in self.argument_names
        return ("input_grad", "weight_grad") if has_weights else ("input_grad",)

    def name_arguments(self, arguments: Sequence[Tensor]) -> NamedTensors:
        return dict(zip(self.argument_names, arguments, strict=True))

    def list_results(self, **results: Tensor) -> list[Tensor]:
        return [results[name] for name in self.result_names]


def create_shim_target() -> targets.Target:
    flags = [f"-isystem{jax.ffi.include_dir()}"]
    return targets.create_shim_target(FRAMEWORK, ["xla/ffi_handlers.cc"], flags)


def create_kernel(library: Library, shim: Path) -> Kernel:
    return JaxKernel(library, shim)


def get_accelerators() -> set[str]:
    return {jax.default_backend()} - {"cpu"}


def exclude_from_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    return function  # JAX traces by calling.


class JaxKernel:
    def __init__(self, library: Library, shim: Path) -> None:
        self.library = library
        self._device = Device.CUDA if get_accelerators() else Device.CPU
        handlers = ctypes.CDLL(str(shim))
        for device in {Device.CPU, self._device}:
            platform = device.name.lower()
            handler = jax.ffi.pycapsule(handlers[f"ordpool_xla_{platform}"])
            jax.ffi.register_ffi_target("ordpool", handler, "CUDA" if device else platform)
            select_lowering = functools.partial(_select_lowering, device is self._device)
            primitives.register_lowering(_primitive, select_lowering, platform)
        self._pool = jax.custom_vjp(_run_forward, nondiff_argnums=(0,))
        self._pool.defvjp(self._run_forward_with_residual, _compute_cotangents)
        # So that an eager call costs one dispatch.
        self._compiled_pool = jax.jit(self._trace_pool, static_argnums=0)

    def set_enabled(self, mode: ExecutionMode, enabled: bool) -> None:
        """Does nothing: only this object emits the custom calls."""

    def pool(self, windows: Windows, operands: Operands) -> Tensor:
        if _is_converting_to_onnx():
            return jax_portable.pool(windows, operands)
        return self._compiled_pool(windows, operands)

    def backward(self, windows: Windows, operands: Operands, output_grad: Tensor) -> Gradients:
        if _is_converting_to_onnx():
            return jax_portable.backward(windows, operands, output_grad)
        return _run_backward(windows, *unify_varying_axes((_name_operands(operands), output_grad)))

    def run_both_passes(
        self, mode: ExecutionMode, windows: Windows, operands: Operands, output_grad: Tensor
    ) -> tuple[Tensor, Gradients]:
        def run_passes(operands: Operands, output_grad: Tensor) -> tuple[Tensor, Gradients]:
            outputs, pullback = jax.vjp(functools.partial(self.pool, windows), operands)
            (cotangents,) = pullback(output_grad)
            return outputs, Gradients(cotangents.inputs, cotangents.weights)

        return jax.jit(run_passes)(operands, output_grad)

    def _trace_pool(self, windows: Windows, operands: Operands) -> Tensor:
        return self._pool(windows, unify_varying_axes(operands))

    def _run_forward_with_residual(
        self, windows: Windows, operands: Operands
    ) -> tuple[Tensor, NamedTensors]:
        arguments, residual_bytes = _name_operands(operands), 0
        if not any(map(jax.export.is_symbolic_dim, operands.inputs.shape)):
            buffers = c_api.Buffers(_describe(operands.inputs), _describe(operands.weights))
            residual_bytes = self.library.get_residual_bytes(windows.spec, buffers, self._device)
        results = _run_pass(windows, arguments, residual_bytes)
        return results.pop("output"), arguments | results


def _is_converting_to_onnx() -> bool:
    """jax2onnx translates primitives without lowering them, and patches `jax.numpy` to trace."""
    return jnp.concatenate is not _UNPATCHED_CONCATENATE


def _name_operands(operands: Operands) -> NamedTensors:
    return {"input": operands.inputs, "weights": operands.weights, "mask": operands.mask}


def _describe(tensor: Tensor | None) -> c_api.Tensor:
    if tensor is None:
        return c_api.Tensor()
    return c_api.Tensor.create(tensor.dtype.name, tensor.shape)


def _run_forward(windows: Windows, operands: Operands) -> Tensor:
    return _run_pass(windows, _name_operands(operands))["output"]


def _run_backward(windows: Windows, saved: NamedTensors, output_grad: Tensor) -> Gradients:
    results = _run_pass(windows, saved | {"output_grad": output_grad})
    return Gradients(results["input_grad"], results.get("weight_grad"))


def _compute_cotangents(
    windows: Windows, saved: NamedTensors, output_grad: Tensor
) -> tuple[Operands]:
    return (Operands(*_run_backward(windows, saved, output_grad)),)


def _run_pass(windows: Windows, arguments: NamedTensors, residual_bytes: int = 0) -> NamedTensors:
    present = {name: tensor for name, tensor in arguments.items() if tensor is not None}
    signature = _Signature(windows, tuple(present), residual_bytes)
    results = _bind_primitive(*present.values(), signature=signature)
    return dict(zip(signature.result_names, results, strict=True))


def _run_portable(*arguments: Tensor, signature: _Signature) -> list[Tensor]:
    named = signature.name_arguments(arguments)
    operands = Operands(named["input"], named.get("weights"), named.get("mask"))
    if signature.is_backward:
        gradients = jax_portable.backward(signature.windows, operands, named["output_grad"])
        return signature.list_results(input_grad=gradients.inputs, weight_grad=gradients.weights)
    results = signature.list_results(
        output=jax_portable.forward(signature.windows, operands),
        residual=jnp.zeros(signature.residual_bytes, "uint8"),
        has_residual=jnp.array(False),
    )
    return unify_varying_axes(results)


def _infer_result_types(*arguments: Any, signature: _Signature) -> list[Any]:
    """Each result has the input's mesh and varying axes."""
    named, windows = signature.name_arguments(arguments), signature.windows
    inputs = named["input"]
    if signature.is_backward:
        return signature.list_results(input_grad=inputs, weight_grad=named.get("weights"))

    create_type = functools.partial(primitives.create_array_type, inputs)
    shape, axes = windows.compute_output_shape(inputs.shape), tuple(inputs.sharding.spec)
    if windows.is_global:
        batch, _, channels = windows.split_shape(axes)
        axes = (batch, *[None] * (len(shape) - 2), channels)
    return signature.list_results(
        output=create_type(shape, inputs.dtype, axes),
        residual=create_type((signature.residual_bytes,), "uint8", [None]),
        has_residual=create_type((), "bool", []),
    )


def _run_custom_call(
    on_default_device: bool, *arguments: Tensor, signature: _Signature
) -> list[Tensor]:
    named = signature.name_arguments(arguments)
    types = _infer_result_types(*map(jax.typeof, arguments), signature=signature)
    result_types = dict(zip(signature.result_names, types, strict=True))
    result_types.pop("has_residual", None)
    has_residual = named.pop("has_residual", None)

    def call_kernel(named: NamedTensors) -> NamedTensors:
        results = jax.ffi.ffi_call("ordpool", [*result_types.values()])(
            *named.values(),
            spec=np.array(signature.windows.spec, np.int64),
            backward=signature.is_backward,
            buffers=" ".join([*named, *result_types]),
        )
        return dict(zip(result_types, results, strict=True))

    if has_residual is not None:  # If both passes are compiled together, XLA folds the condition.
        others = {name: tensor for name, tensor in named.items() if name != "residual"}
        gradients = jax.lax.cond(
            has_residual, lambda: call_kernel(named), lambda: call_kernel(others)
        )
        return signature.list_results(**gradients)
    flag = jnp.array(on_default_device)
    return unify_varying_axes(signature.list_results(**call_kernel(named), has_residual=flag))


def _select_lowering(on_default_device: bool, context: Any) -> Callable[..., list[Tensor]]:
    if lowering.is_for_one_local_device(context):
        return functools.partial(_run_custom_call, on_default_device)
    return _run_portable


_primitive = Primitive("ordinal_pool")
_primitive.multiple_results = True
_bind_primitive = jax.jit(_primitive.bind, static_argnames="signature")
_primitive.def_impl(jax.disable_jit(False)(_bind_primitive))
_primitive.def_abstract_eval(_infer_result_types)
primitives.register_lowering(_primitive, lambda context: _run_portable)
primitives.register_transformations(_primitive, _run_portable)
