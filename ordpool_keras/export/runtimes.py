"""Loads an exported file in its Python runtime, for checks and benchmarks."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from ordpool_keras.export.plugins import build_plugin

type Runner = Callable[[Sequence[np.ndarray]], list[np.ndarray]]


def load_runner(path: Path, format: str, use_plugin: bool, thread_count: int = 1) -> Runner:
    """Returns a function from the flattened inputs to the flattened outputs."""
    plugin = str(build_plugin(format)) if use_plugin else None
    load = {"litert": _load_litert, "onnx": _load_onnx}[format]
    return load(str(path), plugin, thread_count)


def _load_litert(path: str, plugin: str | None, thread_count: int) -> Runner:
    from ai_edge_litert.interpreter import Interpreter, load_delegate

    delegates = [load_delegate(plugin)] if plugin else []
    interpreter = Interpreter(path, experimental_delegates=delegates, num_threads=thread_count)
    input_indices = [details["index"] for details in interpreter.get_input_details()]
    output_indices = [details["index"] for details in interpreter.get_output_details()]
    allocated_shapes = None

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        nonlocal allocated_shapes
        if (shapes := [x.shape for x in inputs]) != allocated_shapes:
            allocated_shapes = None
            for index, shape in zip(input_indices, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            allocated_shapes = shapes
        for index, x in zip(input_indices, inputs, strict=True):
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in output_indices]

    return run


def _load_onnx(path: str, plugin: str | None, thread_count: int) -> Runner:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    if plugin:
        options.register_custom_ops_library(plugin)
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [value.name for value in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))
