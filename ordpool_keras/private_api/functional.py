"""Private calls into the construction and execution of Keras' functional models."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute

from ordpool_keras.tensors import Tensor

# Calls a node of the graph on the values of its input tensors, and returns its flattened outputs.
NodeCaller = Callable[[Any, list[Tensor]], list[Tensor]]
Executor = Callable[[list[Tensor], NodeCaller, bool], list[Tensor]]


def add_graph_hook(hook: Callable[[keras.Function], None]) -> None:
    """Calls `hook(graph)` for every functional model that is constructed from now on."""
    initialize = keras.Function.__init__

    # Keras derives configs from this signature.
    def __init__(self: Any, inputs: Any, outputs: Any, name: str | None = None) -> None:
        initialize(self, inputs, outputs, name=name)
        hook(self)

    keras.Function.__init__ = __init__


def get_nodes(graph: keras.Function) -> list[Any]:
    """Returns the calls in execution order, each with `operation`, `input_tensors`, `outputs`."""
    levels = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in levels for node in nodes if not node.is_input]


def get_argument(node: Any, name: str = "inputs") -> Any:
    """Returns a keyword argument of a call, or None. `"inputs"` may also be positional."""
    arguments = node.arguments
    return arguments.args[0] if name == "inputs" and arguments.args else arguments.kwargs.get(name)


def disable_rematerialization(graph: keras.Function) -> None:
    """Exempts the model itself from a `RematScope`. Its layers are still rematerialized."""
    graph._remat_mode = None


def set_executor(graph: keras.Function, executor: Executor) -> None:
    """Makes `executor(inputs, call_node, training)` compute the outputs of non-symbolic calls."""
    run_through_graph = graph._run_through_graph

    def run(inputs: Any, operation_fn: Callable = lambda op: op, call_fn: Any = None) -> Any:
        values = keras.tree.flatten(inputs)
        if call_fn is not None or any(isinstance(x, keras.KerasTensor) for x in values):
            return run_through_graph(inputs, operation_fn, call_fn)

        def call_node(node: Any, values: list[Tensor]) -> list[Tensor]:
            by_id = dict(zip(map(id, node.input_tensors), values, strict=True))
            args, kwargs = node.arguments.fill_in(by_id)
            return keras.tree.flatten(operation_fn(node.operation)(*args, **kwargs))

        outputs = executor(values, call_node, operation_fn(_TrainingProbe())())
        return keras.tree.pack_sequence_as(graph._outputs_struct, outputs)

    object.__setattr__(graph, "_run_through_graph", run)


class _TrainingProbe:
    """Receives `training` as a layer would: as an argument in Keras 3.13, or from the context."""

    _call_context_args = ("training",)

    def __call__(self, training: Any = None) -> bool:
        if training is None:
            training = getattr(get_global_attribute("current_call_ctx"), "training", None)
        return training is True
