"""Writes an ONNX file in which each pooling call is a node of a model-local function.

ONNX Runtime runs that node with the plug-in's kernel if one is registered, and otherwise inlines
the function. docs/serving.md defines the format.
"""

import struct
from collections.abc import Iterable, Mapping, MutableSequence, Sequence

import onnx
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper

from ordpool_keras.export.fingerprint import compute_fingerprint
from ordpool_keras.export.partition import Function, Partition, PoolingCall, Tensors

DOMAIN = "ordpool.v1"
_MIN_IR_VERSION = 8  # The first with model-local functions.


def convert_model(partition: Partition) -> bytes:
    if shared := set(partition.inputs.values()) & set(partition.outputs.values()):
        raise ValueError(
            f"ONNX requires different names for inputs and outputs. Received: names={shared}"
        )
    model = _convert_function(partition.remainder)
    graph = model.graph
    if partition.calls:
        _insert_calls(model, partition)
    # The other inputs and outputs are now the boundaries of the pooling nodes.
    for values, names in ((graph.input, partition.inputs), (graph.output, partition.outputs)):
        by_name = {value.name: value for value in values}
        graph.value_info.extend(value for value in values if value.name not in names)
        _assign(values, [by_name[name] for name in names])
    _rename_values(graph, partition.inputs | partition.outputs)
    return onnx.shape_inference.infer_shapes(model).SerializeToString()


def _convert_function(function: Function) -> onnx.ModelProto:
    traced = function.to_tf_function()
    return tf2onnx.convert.from_function(traced, traced.input_signature)[0]


def _get_weights_name(call: PoolingCall) -> str:
    return "" if call.weights is None else f"{call.input}_weights"


def _list_node_inputs(call: PoolingCall) -> list[str]:
    """An empty name is an omitted input."""
    return [call.input, _get_weights_name(call), call.mask or ""]


def _insert_calls(model: onnx.ModelProto, partition: Partition) -> None:
    graph, op_types = model.graph, dict[tuple[object, ...], str]()
    for call in partition.calls:
        specs = {name: partition.specs[name] for name in call.operands}
        if call.weights is not None:
            # An input, so that the function and the kernel read the same initializer.
            specs[_get_weights_name(call)] = tf.TensorSpec(call.weights.shape)
            graph.initializer.append(numpy_helper.from_array(call.weights, _get_weights_name(call)))
        if (key := (call.windows, *specs.values())) not in op_types:
            op_types[key] = f"Pool{len(op_types)}"
            model.functions.append(_convert_call(call, specs, op_types[key]))
        graph.node.append(_create_node(call, op_types[key]))
    _assign(graph.node, _collect_nodes(graph.node, partition.outputs))
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)


def _create_node(call: PoolingCall, op_type: str) -> onnx.NodeProto:
    spec = call.windows.spec
    (fingerprint,) = struct.unpack("<q", compute_fingerprint(struct.pack(f"<{len(spec)}q", *spec)))
    return helper.make_node(
        op_type,
        _list_node_inputs(call),
        [call.result],
        call.result,
        domain=DOMAIN,
        spec=spec,
        fingerprint=fingerprint,
    )


def _convert_call(
    call: PoolingCall, specs: dict[str, tf.TensorSpec], name: str
) -> onnx.FunctionProto:
    def compute(tensors: Tensors) -> Tensors:
        return {call.result: call.apply_builtin_ops(tensors, tensors.get(_get_weights_name(call)))}

    pooling = _convert_function(Function(specs, compute))
    constants = [
        helper.make_node("Constant", [], [tensor.name], value=tensor)
        for tensor in pooling.graph.initializer
    ]
    nodes = [*constants, *pooling.graph.node]
    inputs = [value or f"unused_{index}" for index, value in enumerate(_list_node_inputs(call))]
    opsets, attributes = pooling.opset_import, ["spec", "fingerprint"]
    return helper.make_function(DOMAIN, name, inputs, [call.result], nodes, opsets, attributes)


def _collect_nodes(nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """Returns the nodes that compute `outputs`, in topological order."""
    producers = {name: node for node in nodes for name in node.output if name}
    ordered: dict[int, onnx.NodeProto] = {}
    stack = [(producers[name], False) for name in outputs if name in producers]
    while stack:
        node, has_operands = stack.pop()
        if has_operands:
            ordered[id(node)] = node
        elif id(node) not in ordered:
            stack.append((node, True))
            stack += [(producers[x], False) for x in _list_operands(node)[::-1] if x in producers]
    return list(ordered.values())


def _list_operands(node: onnx.NodeProto) -> list[str]:
    """Includes what the bodies of a loop or conditional read."""
    nested = (inner for graph in _list_subgraphs(node) for inner in graph.node)
    return [*node.input, *(name for inner in nested for name in _list_operands(inner))]


def _list_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _rename_values(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for operands in (node.input, node.output):
            operands[:] = [names.get(name, name) for name in operands]
        for subgraph in _list_subgraphs(node):
            _rename_values(subgraph, names)


def _assign(field: MutableSequence[object], messages: Sequence[object]) -> None:
    del field[:]
    field.extend(messages)
