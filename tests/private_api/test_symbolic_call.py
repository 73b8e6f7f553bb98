import keras
import pytest

from ordpool_keras.private_api.symbolic_call import create_placeholder, trace_call


class Gate(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)
        self.call_count = self.add_weight((), "zeros", trainable=False)

    def call(self, x, mask=None):
        self.call_count.assign_add(1)
        x = self.last_input = keras.ops.where(mask, x, -7.0)
        return x, self.dense(x) + x


@pytest.fixture
def inputs():
    return create_placeholder((1, 2), "float32", mask=create_placeholder((1, 2), "bool"))


def test_trace_call_records_operations_and_leaves_no_state(inputs):
    layer = Gate()
    layer.dense.build((None, 2))
    (where, dense, add), outputs = trace_call(layer, (inputs,), {})
    assert where.args[2] == -7 and dense.operation is layer.dense
    assert outputs[0] is where.outputs[0] and outputs[1] is add.outputs[0]
    assert layer.call_count.numpy() == 0 and not hasattr(layer, "last_input")
    assert not (layer._inbound_nodes or layer.dense._inbound_nodes or layer.dense._outbound_nodes)


def test_trace_call_stops_at_an_unbuilt_layer(inputs):
    layer = Gate()
    layer.built = True
    nodes, outputs = trace_call(layer, (inputs,), {})
    assert len(nodes) == 1 and outputs is None and not layer.dense.built
