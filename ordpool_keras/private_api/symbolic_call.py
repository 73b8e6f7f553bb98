"""Private calls that record the operations inside a layer's `call`."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras

from ordpool_keras.private_api.history import get_producer
from ordpool_keras.private_api.layer_graph import Node, convert_node, list_sublayers


class CallTrace(NamedTuple):
    """The nodes in execution order, and the flattened outputs, which are None if `call` raised."""

    nodes: list[Node]
    outputs: list[Any] | None


def create_placeholder(
    shape: Sequence[int], dtype: str, mask: keras.KerasTensor | None = None
) -> keras.KerasTensor:
    placeholder = keras.Input(batch_shape=shape, dtype=dtype, name="placeholder")
    placeholder._keras_mask = mask
    return placeholder


def trace_call(operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallTrace:
    """Runs `operation.call` on results of `create_placeholder`, without changing any layer.

    Keras casts the arguments and passes their masks as in any other call. A backend's own
    functions raise on symbolic tensors, which ends the trace.
    """
    tensors = [x for x in keras.tree.flatten((args, kwargs)) if isinstance(x, keras.KerasTensor)]
    tensors += [x._keras_mask for x in tensors if x._keras_mask is not None]
    roots = [(get_producer(tensor)[0], tensor) for tensor in tensors]
    sublayers = list_sublayers(operation)[1:] if isinstance(operation, keras.Layer) else []
    with contextlib.ExitStack() as stack:
        stack.enter_context(keras.StatelessScope())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for layer in (operation, *sublayers):  # `call` may store symbolic tensors in attributes.
            stack.callback(_restore_attributes, layer, dict(vars(layer)))
        vars(operation)["compute_output_spec"] = operation.call
        for layer in sublayers:
            if not layer.built:
                vars(layer)["_maybe_build"] = _reject_build
        try:
            outputs = keras.tree.flatten(operation(*args, **kwargs))
        except Exception:  # The user's code can raise any type.
            outputs = None
    return CallTrace(_detach_nodes(operation, roots), outputs)


def _restore_attributes(operation: Any, attributes: dict[str, Any]) -> None:
    vars(operation).clear()
    vars(operation).update(attributes)


def _reject_build(call_spec: Any) -> None:
    raise RuntimeError("A layer must not be built for the shape of a placeholder.")


def _detach_nodes(traced_operation: Any, roots: list[tuple[Any, keras.KerasTensor]]) -> list[Node]:
    """Removes the nodes computed from `roots` from their operations, and returns them in order."""
    computed_ids = {id(tensor) for _, tensor in roots}
    producers, nodes = [operation for operation, _ in roots], {}
    for producer in producers:  # Grows during the iteration.
        for node in producer._outbound_nodes:
            if node not in nodes and all(id(x) in computed_ids for x in node.input_tensors):
                nodes[node] = convert_node(node)
                node.operation._inbound_nodes.remove(node)
                if node.operation is not traced_operation:
                    computed_ids.update(map(id, node.outputs))
                    producers.append(node.operation)
    for producer in producers:
        for node in [node for node in producer._outbound_nodes if node in nodes]:
            producer._outbound_nodes.remove(node)
    return [node for node in nodes.values() if node.operation is not traced_operation]
