"""Exports a model to each format and loads it in that format's runtime.

Each function returns a callable from a list of input arrays to a list of output arrays. The model
has a list of named inputs and a list of outputs.
"""

import keras
import numpy as np


def get_input_signature(model):
    """Without it, Keras leaves only the batch size unknown."""
    return [[keras.InputSpec(x.dtype, x.shape, name=x.name) for x in model.inputs]]


def export_saved_model(model, directory):
    import tensorflow as tf

    model.export(directory, verbose=False, input_signature=get_input_signature(model))
    loaded = tf.saved_model.load(directory)
    return lambda inputs: list(map(np.asarray, keras.tree.flatten(loaded.serve(inputs))))


def convert_to_litert(model, directory, calibration_batches=None):
    """Returns the interpreter. With `calibration_batches`, the file is full int8."""
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter

    model.export(directory, verbose=False, input_signature=get_input_signature(model))
    converter = tf.lite.TFLiteConverter.from_saved_model(str(directory), ["serving_default"])
    if calibration_batches:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (
            name_inputs(model, batch) for batch in calibration_batches
        )
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return Interpreter(model_content=converter.convert())


def export_litert(model, directory, calibration_batches=None):
    runner = convert_to_litert(model, directory, calibration_batches).get_signature_runner()

    def run(inputs):
        outputs = runner(**name_inputs(model, inputs))
        return [outputs[f"output_{index}"] for index in range(len(outputs))]

    return run


def export_onnx(model, directory):
    import onnxruntime

    path = str(directory / "model.onnx")
    model.export(path, "onnx", verbose=False, input_signature=get_input_signature(model))
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, name_inputs(model, inputs))


def export_onnx_to_openvino(model, directory):
    export_onnx(model, directory)
    return load_in_openvino(str(directory / "model.onnx"), range(len(model.outputs)))


def export_openvino(model, directory):
    path = str(directory / "model.xml")
    model.export(path, "openvino", verbose=False, input_signature=get_input_signature(model))
    # Outputs are sorted by name, and there is one for each unused node of a TensorFlow graph.
    names = ["Identity:0", *(f"Identity_{index}:0" for index in range(1, len(model.outputs)))]
    is_tensorflow = keras.backend.backend() == "tensorflow"
    return load_in_openvino(path, names if is_tensorflow else range(len(model.outputs)))


def load_in_openvino(path, output_keys):
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda inputs: list(map(compiled(inputs).__getitem__, output_keys))


def export_torch_program(model, directory):
    import torch

    def get_dynamic_axes(x):
        return {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(x.shape) if not size}

    # `Model.export` would trace with sizes of 2, which are smaller than some windows.
    samples = [torch.zeros([size or 64 for size in x.shape]) for x in model.inputs]
    dynamic_shapes = [(list(map(get_dynamic_axes, model.inputs)),)]
    program = torch.export.export(model, (samples,), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, directory / "model.pt2")
    module = torch.export.load(directory / "model.pt2").module()
    return lambda inputs: [
        y.detach().numpy() for y in keras.tree.flatten(module(list(map(torch.tensor, inputs))))
    ]


def name_inputs(model, arrays):
    return {x.name: array for x, array in zip(model.inputs, arrays, strict=True)}
