import keras
import pytest

from ordpool_keras.private_api import layer_graph


def test_iter_nodes_yields_calls_in_order_with_their_arguments():
    inputs = keras.Input((3, 2))
    graph = layer_graph.get_graph(keras.Model(inputs, keras.layers.ReLU()(inputs) * 7))
    _, relu, product = layer_graph.iter_nodes(graph)
    assert product.args[1] == 7 and product.constants == [7]
    assert product.inputs[0] is relu.outputs[0]


def test_replace_layer_in_place_reaches_a_wrapped_layer():
    wrapper = keras.layers.TimeDistributed(keras.layers.Identity())
    model = keras.Sequential([keras.Input((3, 2)), wrapper])
    replacement = keras.layers.Dense(2)
    replacement.build((None, 2))
    layer_graph.replace_layer_in_place(layer_graph.list_sublayers(model)[-1], replacement)
    assert type(wrapper.layer) is keras.layers.Dense and model.count_params() == 6


def test_shallow_copy_has_its_own_nodes():
    layer = keras.layers.Lambda(lambda x: x * 2)
    original_output = layer(keras.Input((2,)))
    copy = layer_graph.copy_layer_shallowly(layer)
    assert copy(keras.Input((2,))) is copy.output and layer.output is original_output


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="needs the PyTorch backend")
def test_refresh_torch_parameters_adds_new_weights():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
    replacement = keras.layers.Dense(2)
    replacement.build((None, 2))
    layer_graph.replace_layer_in_place(model.layers[0], replacement)
    layer_graph.refresh_torch_parameters(model)
    assert len(list(model.parameters())) == 2


def test_list_children_excludes_grandchildren():
    wrapper = keras.layers.TimeDistributed(keras.layers.Identity())
    assert layer_graph.list_children(keras.Sequential([wrapper])) == [wrapper]
    assert layer_graph.list_children(wrapper) == [wrapper.layer]
