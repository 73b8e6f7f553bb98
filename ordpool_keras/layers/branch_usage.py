"""Traces a functional model backwards to find which branches each tensor feeds."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from ordpool_keras.private_api.functional import get_argument, get_nodes
from ordpool_keras.private_api.layer_graph import get_graph, list_sublayers
from ordpool_keras.tensors import Shape

_ELEMENTWISE = re.compile(
    r"Add|Subtract|Multiply|Divide|TrueDivide|Average|Cast|Identity|Rescaling|Normalization"
    r"|BatchNormalization|Dropout|GaussianNoise|(Leaky|P)?ReLU|Relu|ELU|Embedding|NotEqual"
)
_LAST_AXIS = re.compile(r"Dense|Activation|(Layer|RMS|Unit)Normalization|Masking|Any")
_RESHAPING = re.compile(r"Reshape|Flatten|ExpandDims|Squeeze")


class Dependency(NamedTuple):
    """The branches of one `present` tensor that the elements of a tensor feed."""

    present: keras.KerasTensor
    # Booleans, (*axes, branches). `axes` broadcasts over the first axes after the batch axis.
    branches: np.ndarray
    # For a `present` per position: how many of those axes index the same positions as it does.
    position_rank: int

    def expand_axes(self, axis_count: int) -> np.ndarray:
        """Returns `branches` with at least `axis_count` axes before the last."""
        *sizes, branch_count = self.branches.shape
        return self.branches.reshape(*sizes, *[1] * (axis_count - len(sizes)), branch_count)

    def replace_branches(self, branches: np.ndarray, aligned_axis_count: int) -> "Dependency":
        while branches.ndim > 1 and (branches == branches[..., :1, :]).all():
            branches = branches[..., 0, :]
        return Dependency(self.present, branches, min(self.position_rank, aligned_axis_count))

    def reduce_axes(self, kept_axis_count: int) -> "Dependency":
        """The dependency of an input that is mixed along all but its first axes."""
        axes = tuple(range(kept_axis_count, self.branches.ndim - 1))
        return self.replace_branches(self.branches.any(axes), kept_axis_count)


# None stands for a tensor that is needed whichever branches are present.
Usage = tuple[Dependency, ...] | None


class NodeUsage(NamedTuple):
    """What one call in a graph feeds."""

    inputs: list[Usage]
    batch_normalizations: dict[keras.Layer, Usage]


def get_usage_key(usage: Usage) -> Any:
    """Returns a hashable value that is equal for equal usages."""
    return usage and frozenset(
        (id(present), branches.shape, branches.tobytes(), position_rank)
        for present, branches, position_rank in usage
    )


def reduce_usage(usage: Usage, kept_axis_count: int = 0) -> Usage:
    return usage and tuple(dependency.reduce_axes(kept_axis_count) for dependency in usage)


def trace_usage(
    graph: keras.Function,
    output_usages: Sequence[Usage],
    resolve_present: Callable[[keras.KerasTensor], keras.KerasTensor | None] = lambda x: x,
) -> tuple[dict[int, Usage], dict[Any, NodeUsage]]:
    """Returns the usage of each tensor, by `id`, and of each node.

    An operation without a rule here is assumed to mix all its inputs within a sample.

    Args:
        graph: The functional model.
        output_usages: The usage of each of its outputs.
        resolve_present: Maps a tensor of `graph` to the same one in the outermost model, or None.
    """
    tensor_usages: dict[int, Usage] = {}
    node_usages = {}

    def add_usages(tensors: Sequence[keras.KerasTensor], usages: Sequence[Usage]) -> None:
        for tensor, usage in zip(tensors, usages, strict=True):
            tensor_usages[id(tensor)] = _merge_usages(tensor_usages.get(id(tensor), ()), usage)

    add_usages(graph.outputs, output_usages)
    for node in reversed(get_nodes(graph)):
        usages = [tensor_usages.get(id(tensor), ()) for tensor in node.outputs]
        node_usages[node] = _trace_node(node, usages, resolve_present)
        add_usages(node.input_tensors, node_usages[node].inputs)
    return tensor_usages, node_usages


def _trace_node(node: Any, output_usages: list[Usage], resolve_present: Callable) -> NodeUsage:
    operation, inputs = node.operation, node.input_tensors
    is_mask = getattr(operation, "masks_branches", False) and len(inputs) == 2
    if is_mask and (present := resolve_present(inputs[1])) is not None:
        *sizes, branch_count = inputs[0].shape[1:-1]
        identity = np.eye(branch_count, dtype=bool).reshape(*[1] * len(sizes), -1, branch_count)
        return NodeUsage([(Dependency(present, identity, len(present.shape) - 2),), None], {})
    if nested := _trace_nested_model(node, output_usages, resolve_present):
        return nested
    usage = functools.reduce(_merge_usages, output_usages)
    layers = list_sublayers(operation) if isinstance(operation, keras.Layer) else []
    return NodeUsage(
        [
            usage and tuple(_trace_input(node, index, dependency) for dependency in usage)
            for index in range(len(inputs))
        ],
        {x: reduce_usage(usage) for x in layers if isinstance(x, keras.layers.BatchNormalization)},
    )


def _trace_nested_model(
    node: Any, output_usages: list[Usage], resolve_present: Callable
) -> NodeUsage | None:
    """Returns None unless the operation is a model whose graph matches the call."""
    if (graph := get_graph(node.operation)) is None:
        return None
    arguments = get_argument(node)
    if isinstance(arguments, dict) and not isinstance(graph.input, dict):
        arguments = [arguments.get(tensor.name) for tensor in graph.inputs]
    arguments = keras.tree.flatten(arguments)
    if len(arguments) != len(graph.inputs) or len(node.outputs) != len(graph.outputs):
        return None
    outer = dict(zip(map(id, graph.inputs), arguments, strict=True))
    tensor_usages, node_usages = trace_usage(
        graph,
        output_usages,
        lambda tensor: resolve_present(outer[id(tensor)]) if id(tensor) in outer else None,
    )
    usages: dict[int, Usage] = {}
    for tensors in (arguments, keras.tree.flatten(get_argument(node, "mask"))):
        for inner, tensor in zip(graph.inputs, tensors, strict=False):
            if tensor is not None:
                usage = reduce_usage(tensor_usages.get(id(inner), ()), len(tensor.shape[1:]))
                usages[id(tensor)] = _merge_usages(usages.get(id(tensor), ()), usage)
    normalizations: dict[keras.Layer, Usage] = {}
    for node_usage in node_usages.values():
        for layer, usage in node_usage.batch_normalizations.items():
            normalizations[layer] = _merge_usages(normalizations.get(layer, ()), usage)
    return NodeUsage([usages.get(id(tensor)) for tensor in node.input_tensors], normalizations)


def _trace_input(node: Any, index: int, dependency: Dependency) -> Dependency:
    """Maps the dependency of the outputs of `node` to its input number `index`."""
    operation, shapes = node.operation, [tuple(x.shape) for x in node.input_tensors]
    shape, output_shape = shapes[index], tuple(node.outputs[0].shape)
    is_builtin = type(operation).__module__.startswith("keras.")
    kind = type(operation).__name__ if is_builtin else ""
    axis = getattr(operation, "axis", -1) if is_builtin else -1
    if getattr(operation, "stacks_branches", False):
        kind, axis = "Stack", -2
    # Constants among the operands would shift the indices.
    has_tensors_only = len(keras.tree.flatten(get_argument(node))) == len(shapes)
    if kind in ("Stack", "Concatenate") and has_tensors_only and axis is not None:
        if axis := axis % len(output_shape):
            sizes = [1 if kind == "Stack" else shape[axis] for shape in shapes]
            branches = dependency.expand_axes(axis)
            if branches.shape[axis - 1] > 1:
                start = sum(sizes[:index])
                branches = branches.take(range(start, start + sizes[index]), axis - 1)
            branches = branches.squeeze(axis - 1) if kind == "Stack" else branches
            return dependency.replace_branches(branches, axis - 1)
    elif _RESHAPING.fullmatch(kind) and getattr(operation, "data_format", "") != "channels_first":
        return _trace_reshape(shape, output_shape, dependency) or dependency.reduce_axes(0)
    elif _ELEMENTWISE.fullmatch(kind) and shape == output_shape[: len(shape)]:
        # An embedding appends an axis, and a mask lacks the last one.
        if shape == output_shape or kind in ("Embedding", "BatchNormalization"):
            return dependency.reduce_axes(len(shape) - 1)
    elif _LAST_AXIS.fullmatch(kind) and np.ravel(axis).tolist() in ([-1], [len(shape) - 1]):
        return dependency.reduce_axes(max(len(shape) - 2, 0))
    elif kind == "TimeDistributed":
        return dependency.reduce_axes(1)
    return dependency.reduce_axes(0)


def _trace_reshape(shape: Shape, output_shape: Shape, dependency: Dependency) -> Dependency | None:
    """Returns None unless both shapes are a common prefix and equally many known elements."""
    prefix_length = 0
    for size, output_size in zip(shape, output_shape, strict=False):
        if size != output_size:
            break
        prefix_length += 1
    sizes: Any = shape[prefix_length:]
    output_sizes: Any = output_shape[prefix_length:]
    if not prefix_length or None in (*sizes, *output_sizes):
        return None
    if math.prod(sizes) != math.prod(output_sizes):
        return None
    branches = dependency.expand_axes(len(output_shape) - 1)
    prefix, branch_count = branches.shape[: prefix_length - 1], branches.shape[-1]
    branches = np.broadcast_to(branches, (*prefix, *output_sizes, branch_count))
    return dependency.replace_branches(branches.reshape(*prefix, *sizes, -1), prefix_length - 1)


def _merge_usages(first: Usage, second: Usage) -> Usage:
    if first is None or second is None:
        return None
    merged = {id(dependency.present): dependency for dependency in first}
    for dependency in second:
        if other := merged.get(id(dependency.present)):
            axis_count = max(dependency.branches.ndim, other.branches.ndim) - 1
            branches = dependency.expand_axes(axis_count) | other.expand_axes(axis_count)
            dependency = dependency.replace_branches(branches, other.position_rank)
        merged[id(dependency.present)] = dependency
    return tuple(merged.values())
