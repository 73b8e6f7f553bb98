"""`ordpool export`."""

import re

import keras
import numpy as np
import pytest

import ordpool_keras as opk
from ordpool_cli import main
from ordpool_keras.export import runtimes
from tests.export.support import assert_matches_keras, draw_normal


def build_model(input_shape=(4, 4, 1), num_classes=2):
    pooling = opk.layers.OrdinalPooling2D(2)
    head = keras.layers.Flatten(), keras.layers.Dense(num_classes)
    return keras.Sequential([keras.Input(input_shape), pooling, *head])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    images = np.random.default_rng(0).integers(256, size=(40, 4, 4), dtype="uint8")
    np.savez("data.npz", images=images, labels=np.arange(40) % 2)
    (model := build_model()).save("model.keras")
    return model


def read_errors(output):
    assert re.search(r"^Wrote out: \w+, [\d.]+ kB$", output, re.M)
    rows = re.findall(r"(Without|With) the plug-in: +[\d.,]+ µs, error (\S+)", output)
    assert [name for name, _ in rows] == ["Without", "With"]
    return [float(error) for _, error in rows]


def test_exports_a_keras_file(model, capsys):
    assert main(["export", "model.keras", "--format", "onnx", "--out", "out"]) == 0
    assert max(read_errors(capsys.readouterr().out)) < 1e-5
    assert_matches_keras("out", "onnx", model, draw_normal(3, 4, 4, 1), 1)


@pytest.mark.integration
def test_int8_calibrates_on_the_training_data_of_a_run(model, capsys):
    main(["train", "--model", "model.keras", "--dataset", "data.npz", "--out", "run", "--epochs=1"])
    assert main(["export", "run", "--format", "litert", "--int8", "--out", "out"]) == 0
    assert all(0 < error < 0.05 for error in read_errors(capsys.readouterr().out))


def test_differing_outputs_leave_the_previous_file(model, tmp_path, monkeypatch, capsys):
    (tmp_path / "out").write_text("previous")
    monkeypatch.setattr(opk.export, "export_model", lambda _, path, *rest: path.write_text("new"))
    monkeypatch.setattr(runtimes, "load_runner", lambda *_, **__: lambda x: [np.zeros((1, 2))])
    with pytest.raises(SystemExit, match="1"):
        main(["export", "model.keras", "--format", "onnx", "--out", "out"])
    assert "out was not written" in capsys.readouterr().err
    assert (tmp_path / "out").read_text() == "previous"
    assert {path.name for path in tmp_path.iterdir()} == {"data.npz", "model.keras", "out"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.keras --format onnx --out out", "no model file"),
        ("model.keras --format onnx --int8 --out out", "requires `--format litert`"),
        ("model.keras --format litert --int8 --out out", "requires `--dataset`"),
        ("model.keras --format litert --out model.keras", "other than the model"),
        ("model.keras --format litert --out absent/out", "existing directory"),
        ("model.keras --format litert --out out --dataset data.npz --image-size 6 6", "must fit"),
    ],
)
def test_invalid_arguments_exit_with_a_message(model, arguments, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["export", *arguments.split()])
    assert message in capsys.readouterr().err
