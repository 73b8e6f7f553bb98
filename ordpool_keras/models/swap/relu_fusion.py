"""Finds the ReLUs that the following pooling layer can apply instead."""

import collections
import re
from collections.abc import Collection
from typing import Any

import keras

from ordpool_keras.models.swap.layer_types import is_builtin, is_plain_graph
from ordpool_keras.private_api.history import get_producer
from ordpool_keras.private_api.layer_graph import get_graph, iter_nodes, list_sublayers

_AUTOMATIC_NAME = re.compile(r"(re_lu|activation)(_\d+)?")


def find_fusable_relus(
    model: keras.Model, poolings: Collection[keras.Layer], include_named: bool
) -> dict[keras.Layer, list[Any]]:
    """Maps each layer of `poolings` whose every input comes from a fusable ReLU to those ReLUs.

    A ReLU is fusable if all its consumers are such layers. Layers inside a custom class are
    excluded, because the class may call them anywhere and recreates them when it is loaded.
    """
    graphs: list[Any] = []
    excluded = set()
    for layer in list_sublayers(model):
        if is_plain_graph(layer):
            graphs.append(get_graph(layer))
        else:
            excluded.update(list_sublayers(layer)[1:])
    producers, consumers = collections.defaultdict(list), collections.defaultdict(set)
    for graph in graphs:
        edges = [(x, node.operation) for node in iter_nodes(graph) for x in node.inputs]
        for tensor, consumer in [*edges, *((output, graph) for output in graph.outputs)]:
            producer = get_producer(tensor)[0]
            producers[consumer].append(producer)
            consumers[producer].add(consumer)

    def is_fusable(relu: Any, pooling: keras.Layer) -> bool:
        if relu in excluded or not _is_plain_relu(relu):
            return False
        return not isinstance(relu, keras.Layer) or (
            relu.activity_regularizer is None
            and relu.compute_dtype == pooling.compute_dtype
            and (include_named or _AUTOMATIC_NAME.fullmatch(relu.name) is not None)
        )

    fused = {
        pooling: list(dict.fromkeys(producers[pooling]))
        for pooling in producers.keys() & poolings
        if pooling not in excluded and all(is_fusable(x, pooling) for x in producers[pooling])
    }
    # Dropping a pooling layer gives each ReLU that it shares an unfused consumer.
    while blocked := [x for x in fused if any(consumers[y] - fused.keys() for y in fused[x])]:
        for pooling in blocked:
            del fused[pooling]
    return fused


def create_identity(relu: Any) -> keras.Operation:
    """Returns the no-op that replaces a fused `relu`.

    Deleting the node would change the depths in the graph, and with them the order of the layers,
    which identifies them in weight files. The name changes, so that `get_layer` cannot return
    unrectified features under the ReLU's name.
    """
    if isinstance(relu, keras.Layer):
        config = {"trainable": relu.trainable, "dtype": relu.dtype_policy.name}
        return keras.layers.Identity(name=f"{relu.name}_fused", **config)
    return get_producer(keras.ops.convert_to_tensor(keras.KerasTensor(())))[0]


def _is_plain_relu(operation: Any) -> bool:
    if type(operation) is keras.layers.Activation:
        return operation.activation is keras.activations.relu
    # The layer, and the operations of `keras.activations.relu` and `keras.ops.relu`.
    is_relu = is_builtin(type(operation)) and type(operation).__name__.lower() == "relu"
    options = vars(operation) if is_relu else {}
    is_modified = options.get("negative_slope") or options.get("threshold")
    return is_relu and not is_modified and options.get("max_value") is None
