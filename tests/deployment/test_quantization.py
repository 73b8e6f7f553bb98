"""LiteRT's full int8 and float16 conversions, also away from the calibrated input size."""

import keras
import numpy as np
import pytest

from ordpool_keras import layers
from tests.deployment import formats

pytestmark = pytest.mark.tensorflow
tf = pytest.importorskip("tensorflow")
Interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter

STEP = 1 / 255  # One int8 step, as a fraction of a tensor's range.
# The function that builds each layer, and whether the layer gets a mask.
VARIABLE_LENGTH_CASES = {
    "max pooling": (keras.layers.GlobalMaxPooling1D, False),
    "top-k": (layers.GlobalTopKPooling1D, False),
    "masked top-k": (lambda: layers.GlobalTopKPooling1D([0.25, -0.3, 8, 1.0]), True),
    "masked ordinal": (lambda: layers.GlobalOrdinalPooling1D(8), True),
    "k-max": (lambda: layers.KMaxPooling1D(-4), False),
    "masked k-max": (lambda: layers.KMaxPooling1D(4, preserve_order=True), True),
    "sliding": (lambda: layers.OrdinalPooling1D(4, padding="same"), False),
}


def draw_sequences(random, length):
    """Returns skewed values in [-0.2, 0.8] that int8 holds exactly, and masks of four densities."""
    x = np.round(random.random((4, length, 8), "float32") ** 4 / STEP) * np.float32(STEP) - 0.2
    return [x, (random.random((4, length)) < [[1], [0.7], [0.1], [0]]).astype("int32")]


@pytest.mark.parametrize(
    ("name", "known_length"),
    [*((name, None) for name in VARIABLE_LENGTH_CASES), ("masked top-k", 500)],
)
def test_int8_is_accurate_at_other_lengths_and_mask_densities(name, known_length, tmp_path):
    build_layer, is_masked = VARIABLE_LENGTH_CASES[name]
    batch_size = 4 if known_length else None
    x = keras.Input((known_length, 8), batch_size, name="x")
    mask = keras.Input((known_length,), batch_size, dtype="int32", name="mask")
    y = build_layer()(x, **{"mask": mask > 0} if is_masked else {})
    model, random = keras.Model([x, mask], [y, mask + 1]), np.random.default_rng(0)
    calibration = [[draw_sequences(random, 500)[0], np.ones((4, 500), "int32")] for _ in range(4)]
    run = formats.export_litert(model, tmp_path, calibration)
    for length in [known_length] if known_length else [1, 3, 21, 500, 3001]:
        inputs = draw_sequences(random, length)
        np.testing.assert_allclose(run(inputs)[0], model(inputs)[0], atol=3 * STEP, strict=True)


@pytest.mark.parametrize(
    ("build_layer", "length"),
    [
        (layers.GlobalTopKPooling1D, 20),
        (lambda: layers.GlobalTopKPooling1D([1, -3]), 300),
        (lambda: layers.GlobalTopKPooling1D(merge="learned"), 100),
        (lambda: layers.KMaxPooling1D(2), 300),
    ],
)
def test_int8_keeps_the_range_of_the_preceding_convolution(build_layer, length, tmp_path):
    x = keras.Input((length, 8), name="x")
    features = keras.layers.Conv1D(4, 3, padding="same", activation="relu")(x)
    batches = [[np.random.default_rng(0).normal(size=(4, length or 300, 8)).astype("float32")]]
    interpreter = formats.convert_to_litert(
        keras.Model([x], build_layer()(features)), tmp_path, batches
    )
    (convolution,) = (op for op in interpreter._get_ops_details() if op["op_name"] == "CONV_2D")
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    scale, _ = tensors[convolution["outputs"][0]]["quantization"]
    expected_range = np.ptp(keras.Model(x, features)(batches[0][0]))
    assert scale == pytest.approx(expected_range * STEP, rel=0.01)


def quantize_layers(model_layers, size, dtype, directory):
    """Returns an interpreter for the converted layers, after checking its outputs."""
    model = keras.Sequential([keras.Input((size, size, 3)), *model_layers])
    x = np.random.default_rng(0).normal(size=(8, size, size, 3)).astype("float32")
    expected = model(x).numpy()
    model.export(directory, verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(directory))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if dtype == "int8":
        converter.representative_dataset = lambda: ([sample[None]] for sample in x)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    else:
        converter.target_spec.supported_types = [tf.float16]
    runtime = Interpreter(model_content=converter.convert())
    run = runtime.get_signature_runner()
    ((name, source),), (target,) = (
        run.get_input_details().items(),
        run.get_output_details().values(),
    )
    if dtype == "int8":
        scale, zero = source["quantization"]
        x = np.clip(np.round(x / scale + zero), -128, 127).astype("int8")
    (y,) = run(**{name: x}).values()
    if dtype == "int8":
        scale, zero = target["quantization"]
        y = (y.astype("float32") - zero) * scale
    steps = {"int8": 8 / 255, "float16": 2**-9}[dtype]
    np.testing.assert_allclose(y, expected, atol=steps * abs(expected).max())
    return runtime


def build_convolution(filters):
    """Without a ReLU, so that clipping shows at both ends."""
    return keras.layers.Conv2D(filters, 3, padding="same")


QUANTIZED = {
    "2x2, global": lambda: [layers.OrdinalPooling2D(2), layers.GlobalOrdinalPooling2D(16)],
    "16x16 windows": lambda: [layers.OrdinalPooling2D(16, 12, "same")],
    "top-k": lambda: [
        layers.OrdinalPooling2D(2),
        layers.GlobalTopKPooling2D([1, -3, 0.3, 1.0], "learned"),
    ],
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_int8_leaves_no_float_op_up_to_256_values(name, tmp_path):
    runtime = quantize_layers([build_convolution(4), *QUANTIZED[name]()], 32, "int8", tmp_path)
    assert np.float32 not in {tensor["dtype"] for tensor in runtime.get_tensor_details()}


def test_int8_needs_few_ops_for_three_by_three(tmp_path):
    model_layers = [build_convolution(4), layers.OrdinalPooling2D(3, 2, "same")]
    runtime = quantize_layers(model_layers, 16, "int8", tmp_path)
    assert np.float32 not in {tensor["dtype"] for tensor in runtime.get_tensor_details()}
    names = [op["op_name"] for op in runtime._get_ops_details() if op["op_name"] != "DELEGATE"]
    assert names[0] == "CONV_2D"
    assert len(names[1:]) <= 59  # the limit in docs/deployment.md


def test_float16(tmp_path):
    model_layers = [
        build_convolution(4),
        layers.OrdinalPooling2D(3, 2, "same"),
        *QUANTIZED["2x2, global"](),
    ]
    runtime = quantize_layers(model_layers, 16, "float16", tmp_path)
    assert np.float16 in {tensor["dtype"] for tensor in runtime.get_tensor_details()}
