"""Private calls into TensorFlow's graphs and tapes, and JAX's lowering."""

from collections.abc import Sequence
from typing import Any


def set_integers_attribute(operation: Any, name: str, values: Sequence[int]) -> None:
    """Annotates a `tf.Operation`. The public `Graph.create_op` would hide it from tapes."""
    import tensorflow as tf

    attribute = tf.compat.v1.AttrValue
    operation._set_attr(name, attribute(list=attribute.ListValue(i=values)))


def is_recorded_by_tape(tensors: Sequence[Any]) -> bool:
    """Whether a `tf.GradientTape` would record an eager op on these tensors."""
    from tensorflow.python.eager import record

    return record.should_record_backprop(tensors)


def get_varying_axes(array: Any) -> frozenset[Any]:
    """The axes of a `jax.shard_map` over which `array` differs."""
    import jax

    aval = jax.typeof(array)
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def cast_to_varying(axes: frozenset[Any], array: Any) -> Any:
    """`array`, marked as differing over `axes` too. JAX 0.8 renamed the function for it."""
    from jax import lax

    new = tuple(axes - get_varying_axes(array))
    return lax.pcast(array, new, to="varying") if hasattr(lax, "pcast") else lax.pvary(array, new)


def is_for_one_local_device(context: Any) -> bool:
    """False while JAX lowers for export, or for a program that is sharded over devices."""
    module = context.module_context
    sharded = getattr(module.axis_context, "num_devices", 1) > 1
    return not (module.lowering_parameters.for_export or sharded)
