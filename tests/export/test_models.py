"""Models of every structure, in float32, with and without the plug-in."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, load_delegate

import ordpool_keras as opk
from ordpool_keras import layers
from tests.export.support import (
    FORMATS,
    assert_matches_keras,
    count_kernel_calls,
    draw_normal,
    perturb_rank_weights,
)

CALL_COUNT = 7


def build_branching_model():
    images = keras.Input((8, 6, 3), name="images")
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    shared = layers.OrdinalPooling2D(2, pre_activation="relu", normalization="softmax")
    features = keras.layers.Conv2D(3, 3, padding="same")(images)
    # One call reads a model input, and one reads another call's result.
    first, second = shared(images), shared(features)
    planes = layers.OrdinalPooling2D((1, 2), data_format="channels_first", share_channels=True)
    embedded = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    outputs = {
        "sum": first + second,
        "planes": planes(second),
        "result": second,
        "kept": layers.GlobalOrdinalPooling2D(2, keepdims=True)(layers.OrdinalPooling2D(2)(first)),
        "learned": layers.GlobalTopKPooling1D([1, -2], "learned")(embedded),
        "k_max": layers.KMaxPooling1D(2, preserve_order=True)(embedded),
    }
    return perturb_rank_weights(keras.Model({"tokens": tokens, "images": images}, outputs))


def draw_inputs(batch_size, length):
    tokens = np.random.default_rng(0).integers(0, 9, (batch_size, length), "int32")
    tokens[1:2] = 0  # A fully masked sample.
    return {"images": draw_normal(batch_size, 8, 6, 3), "tokens": tokens}


@pytest.fixture(scope="module")
def branching(tmp_path_factory):
    model, directory = build_branching_model(), tmp_path_factory.mktemp("branching")
    for format in FORMATS:
        opk.export.export_model(model, directory / format, format)
    return model, directory


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("batch_size", "length"), [(1, 1), (3, 17)])
def test_several_inputs_outputs_and_masks(branching, format, batch_size, length):
    model, directory = branching
    inputs = draw_inputs(batch_size, length)
    assert_matches_keras(directory / format, format, model, inputs, CALL_COUNT)


def test_litert_signature_has_the_model_names_and_resizes(branching):
    model, directory = branching
    delegate = load_delegate(str(opk.export.build_plugin("litert")))
    interpreter = Interpreter(str(directory / "litert"), experimental_delegates=[delegate])
    run, initial_count = interpreter.get_signature_runner(), count_kernel_calls("litert")
    for inputs in (draw_inputs(2, 5), draw_inputs(4, 30), draw_inputs(1, 3)):
        actual, expected = run(**inputs), model(inputs)
        assert actual.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, strict=True)
    assert count_kernel_calls("litert") - initial_count == 3 * CALL_COUNT


def test_onnx_file_is_valid_and_has_the_model_names(branching):
    model, directory = branching
    exported = onnx.load(directory / "onnx", format="protobuf")
    onnx.checker.check_model(exported, full_check=True)
    assert [value.name for value in exported.graph.input] == ["images", "tokens"]
    assert [value.name for value in exported.graph.output] == sorted(model.output)
    assert len(exported.functions) == CALL_COUNT - 1  # The shared layer's calls have equal shapes.


@pytest.mark.parametrize("format", FORMATS)
def test_guidebp_model_with_absent_branches(format, tmp_path):
    x, present = keras.Input((6, 3), name="x"), keras.Input((2,), dtype="bool", name="present")
    poolings = layers.GlobalOrdinalPooling1D(), layers.GlobalTopKPooling1D([1, 1.0])
    branches = [keras.layers.Dense(4)(pooling(x)) for pooling in poolings]
    model = opk.models.GuideBPModel([x, present], branches, present=present)
    opk.export.export_model(model, tmp_path / "model", format)
    inputs = [draw_normal(3, 6, 3), np.array([[1, 1], [1, 0], [0, 1]], bool)]
    assert_matches_keras(tmp_path / "model", format, model, inputs, 2)


class DynamicModel(keras.Model):
    """Has one call for the plug-in, one unused call, and two that stay in built-in ops."""

    def __init__(self):
        super().__init__()
        self.pooling = layers.OrdinalPooling1D(2)

    def call(self, x):
        pooled = self.pooling(x)
        self.pooling(-x)
        weighted = opk.ops.ordinal_pool(x, tf.transpose(pooled[0, :2]), 2)

        def iterate(step, total):
            return step + 1, total + opk.ops.ordinal_pool(total, [[0.5, 0.25]], 2, 1, "same")

        return tf.while_loop(lambda step, _: step < 3, iterate, (0, weighted))[1]


@pytest.mark.parametrize("format", FORMATS)
def test_loops_and_computed_weights_stay_in_builtin_ops(format, tmp_path, capfd):
    model, x = DynamicModel(), draw_normal(2, 6, 3)
    model(x)
    signature = [keras.InputSpec("float32", x.shape)]
    opk.export.export_model(model, tmp_path / "model", format, input_signature=signature)
    assert_matches_keras(tmp_path / "model", format, model, x, 1)
    assert "ordpool:" not in capfd.readouterr().err


@pytest.mark.parametrize("format", FORMATS)
def test_model_without_pooling(format, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    opk.export.export_model(model, tmp_path / "model", format)
    assert_matches_keras(tmp_path / "model", format, model, draw_normal(2, 3), 0)


@pytest.mark.integration
def test_swapped_application(tmp_path):
    original = keras.applications.ResNet50(weights=None, input_shape=(64, 64, 3), classes=10)
    # The stem and the first stage, with the application's padding and normalization.
    pooled = keras.layers.GlobalAveragePooling2D()(original.get_layer("conv2_block1_out").output)
    model = perturb_rank_weights(opk.models.swap_pooling(keras.Model(original.input, pooled)))
    for format in FORMATS:
        opk.export.export_model(model, tmp_path / format, format)
        assert_matches_keras(tmp_path / format, format, model, draw_normal(2, 64, 64, 3), 2)
