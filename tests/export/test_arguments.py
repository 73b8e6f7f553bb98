"""Invalid arguments raise an error and leave the output file unchanged."""

import errno
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from tests.export.support import draw_normal
from tests.support import run_python


def build_model():
    return keras.Sequential([keras.Input((4, 3), name="x"), opk.layers.OrdinalPooling1D(2)])


def build_stateful_model():
    return keras.Sequential([keras.Input((4, 3), 1), keras.layers.SimpleRNN(2, stateful=True)])


def build_subclassed_model():
    class Subclassed(keras.Model):
        def call(self, x):
            return x

    (model := Subclassed())(draw_normal(1, 3))
    return model


def build_ragged_model():
    x = keras.Input((None, 3), ragged=True)
    return keras.Model(x, opk.layers.GlobalTopKPooling1D()(x))


def build_model_with_ambiguous_name():
    x = keras.Input((3,), name="x")
    return keras.Model(x, {"x": x + 1})


BATCH = draw_normal(2, 4, 3)


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (build_model, {"format": "tflite"}, "must be 'litert' or 'onnx'"),
        (build_model, {"format": "onnx", "representative_dataset": [BATCH]}, "format='litert'"),
        (build_model, {"representative_dataset": []}, "at least one batch"),
        (build_model, {"representative_dataset": BATCH}, r"shapes=\[\(4, 3\)\]"),
        (build_model, {"representative_dataset": [(BATCH, np.zeros(2))]}, "without labels"),
        (build_model, {"representative_dataset": [{"y": BATCH}]}, r"the keys \['x'\]"),
        (build_model, {"representative_dataset": [BATCH * np.inf]}, "must be finite"),
        (build_model, {"input_signature": keras.InputSpec("float32", (1, 4, 3))}, "must be a list"),
        (build_model, {"filepath": "absent/model"}, "in an existing directory"),
        (keras.Sequential, {}, "must be a built"),
        (build_subclassed_model, {}, "requires `input_signature`"),
        (build_stateful_model, {}, "updates variables"),
        (build_ragged_model, {}, "must be dense"),
        (build_model_with_ambiguous_name, {"format": "onnx"}, "different names"),
    ],
)
def test_invalid_argument_raises_value_error(build, arguments, message, tmp_path):
    (path := tmp_path / "model").write_text("previous")
    with pytest.raises(ValueError, match=message):
        opk.export.export_model(build(), **{"filepath": path, "format": "litert"} | arguments)
    assert path.read_text() == "previous"


def test_failed_write_leaves_the_previous_file(tmp_path, monkeypatch):
    def write_partially(path, content):
        path.write_text("partial")
        raise OSError(errno.ENOSPC, "full")

    (path := tmp_path / "model").write_text("previous")
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space left"):
        opk.export.export_model(build_model(), path, "onnx")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]


def test_missing_converter_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "ordpool_keras.export.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"ordpool-keras\[export\]"):
        opk.export.export_model(build_model(), tmp_path / "model", "onnx")


@pytest.mark.integration
def test_importing_the_package_imports_no_converter():
    stdout, _ = run_python("import sys, ordpool_keras; print(*sys.modules)")
    assert not {"ai_edge_litert", "onnx", "onnxruntime", "tf2onnx"} & set(stdout.split())
