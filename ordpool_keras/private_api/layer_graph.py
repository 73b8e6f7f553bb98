"""Private calls into Keras' graph of layers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

_NODE_LISTS = ("_inbound_nodes", "_outbound_nodes")


class Node(NamedTuple):
    """One call of a layer or of a `keras.ops` function. `inputs` are its symbolic arguments."""

    operation: Any
    inputs: list[keras.KerasTensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]

    @property
    def constants(self) -> list[Any]:
        arguments = keras.tree.flatten((self.args, self.kwargs))
        return [x for x in arguments if not isinstance(x, keras.KerasTensor)]


def convert_node(node: Any) -> Node:
    """Converts an instance of Keras' private `Node` class."""
    arguments = node.arguments
    return Node(node.operation, node.input_tensors, arguments.args, arguments.kwargs, node.outputs)


def get_graph(layer: Any) -> keras.Function | None:
    """Returns the graph of a functional or a built sequential model, and otherwise None."""
    graph = layer._functional if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) else None


def iter_nodes(graph: keras.Function) -> Iterator[Node]:
    """Yields the nodes of `graph` in execution order."""
    for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
        yield from map(convert_node, nodes)


def list_children(layer: keras.Layer) -> list[keras.Layer]:
    """Like `Model.layers`, for any layer."""
    return layer._flatten_layers(include_self=False, recursive=False)


def list_sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and its descendants in pre-order, without duplicates."""
    descendants = (x for child in list_children(layer) for x in list_sublayers(child))
    return list(dict.fromkeys([layer, *descendants]))


def replace_layer_in_place(layer: keras.Operation, replacement: keras.Operation) -> None:
    """Gives `layer` the class and state of `replacement`, so that all references stay valid."""
    node_lists = {name: vars(layer)[name] for name in _NODE_LISTS}
    object.__setattr__(layer, "__class__", type(replacement))
    object.__setattr__(layer, "__dict__", vars(replacement))
    vars(layer).update(node_lists)


def refresh_torch_parameters(model: keras.Layer) -> None:
    """Updates `parameters()` on the PyTorch backend, where each layer caches it when built."""
    for layer in list_sublayers(model):
        if "_torch_params" in getattr(layer, "_modules", ()):
            layer._track_variables()


def copy_layer_shallowly(layer: keras.Layer) -> keras.Layer:
    """Returns a layer that has the attribute values of `layer` and belongs to no graph."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), **{name: [] for name in _NODE_LISTS})
    return copy
