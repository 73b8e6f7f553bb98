import keras
import numpy as np
import pytest

from ordpool_keras.private_api import functional
from tests.support import to_numpy


def build_model():
    inputs = keras.Input((2,))
    return keras.Model(inputs, {"y": keras.layers.Dropout(0.5)(-inputs, training=False)})


def test_hook_receives_each_new_graph(monkeypatch):
    monkeypatch.setattr(keras.Function, "__init__", keras.Function.__init__)
    graphs = []
    functional.add_graph_hook(graphs.append)
    model = build_model()
    clone = keras.models.clone_model(model)
    assert graphs == [model, clone]


def test_nodes_are_in_execution_order_with_their_arguments():
    model = build_model()
    first, second = functional.get_nodes(model)
    assert functional.get_argument(first) is model.input
    assert functional.get_argument(second) is first.outputs[0]
    assert functional.get_argument(second, "training") is False


@pytest.mark.parametrize("training", [True, False, None])
def test_executor_runs_calls_on_values_and_receives_training(training):
    model, flags = build_model(), []

    def execute_first_node(inputs, call_node, training):
        flags.append(training)
        return call_node(functional.get_nodes(model)[0], [2 * inputs[0]])

    functional.set_executor(model, execute_first_node)
    x = np.ones((1, 2), "float32")
    assert to_numpy(model(x, training=training)["y"]).tolist() == [[-2, -2]]
    model.stateless_call([], model.non_trainable_variables, x, training=training)
    assert model(keras.Input((2,), batch_size=3))["y"].shape == (3, 2)
    assert flags == [bool(training)] * 2


def test_disabled_rematerialization_skips_the_model():
    with keras.RematScope("full"):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    calls, x = [], np.ones((1, 2), "float32")
    vars(model)["rematerialized_call"] = lambda call, *_, **__: calls.append(call) or call
    model(x)
    assert len(calls) == 1
    functional.disable_rematerialization(model)
    model(x)
    assert len(calls) == 1
