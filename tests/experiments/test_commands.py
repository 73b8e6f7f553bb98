import csv
import json
import os
import subprocess
import sys
import time
from inspect import signature
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import special
from tqdm import tqdm

from ordpool_cli import experiments as commands
from ordpool_cli import main
from ordpool_keras.experiments import load_dataset, presets, settings
from ordpool_keras.experiments.data import sample_files

NET = """
import keras
from keras import layers

def build_cnn(input_shape, num_classes):
    stack = [keras.Input(input_shape), layers.Conv2D(4, 3), layers.MaxPooling2D(), layers.Flatten()]
    return keras.Sequential([*stack, layers.Dense(num_classes, "softmax")])
"""
TASK_MODELS = """
import keras
from keras import layers
import ordpool_keras as opk

def pool_features(shape, classes):
    stack = [layers.Dense(8, "relu"), layers.GlobalAveragePooling1D(), layers.Dense(classes)]
    return keras.Sequential([keras.Input(shape), *stack])

def pool_probabilities(shape, classes):
    stack = [layers.Dense(classes, "sigmoid"), layers.GlobalMaxPooling1D()]
    return keras.Sequential([keras.Input(shape), *stack])

def build_fusion_model(shapes, classes):
    inputs = [keras.Input(shape) for shape in shapes]
    branches = [layers.Dense(classes)(layers.Flatten()(x)) for x in inputs]
    return opk.models.GuideBPModel(inputs, branches)
"""
SERVE = """
import sys, numpy as np, tensorflow as tf
model = tf.saved_model.load("run/saved_model")
logits = model.serve(np.load("pixels.npy").astype("float32"))
np.testing.assert_allclose(logits, np.load("run/predictions.npz")["logits"], atol=1e-4)
assert "ordpool_keras" not in sys.modules
"""


@pytest.fixture
def images(tmp_path, monkeypatch, stripes, write_images):
    monkeypatch.chdir(tmp_path)
    return write_images(tmp_path / "images", *stripes(25))


def load_results(directory):
    with open(f"{directory}/results.json") as file:
        return json.load(file)


def test_options_match_the_library():
    assert {*commands.DATA_OPTIONS, "source", "progress"} == {*signature(load_dataset).parameters}
    assert commands.MODELS == settings.MODELS
    assert {"pooling": presets.MULTIBRANCH.poolings, **settings.CHOICES} == commands.CHOICES


def test_invalid_setting_prints_one_line(capsys, tmp_path):
    with pytest.raises(SystemExit, match="1"):
        main(
            [
                *["train", "--model", "opn_cnn", "--dataset", "digits", "--epochs", "0", "--out"],
                str(tmp_path),
            ]
        )
    assert capsys.readouterr().err.splitlines() == [
        "ordpool: error: `epochs` must be a positive integer. Received: epochs=0"
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["resnet_ensemble", "googlenet_auxiliary", "quadtree_columns"])
def test_each_model_learns(images, model):
    options = "--dataset images --width 0.1 --epochs 20 --out run --no-artifacts"
    main(f"train --model {model} {options}".split())
    assert load_results("run")["test_accuracy"] > 0.9


def test_compare_chooses_a_baseline(images, capsys):
    command = "compare --model opn_cnn --dataset images --epochs 1 --seeds 2 --out runs"
    main([*command.split(), "--no-artifacts"])
    assert "| images   | ordinal | 2 " in capsys.readouterr().out
    assert load_results("runs/images/max/seed1")["settings"]["pooling"] == "max"


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delattr("ordpool_keras.experiments")
    for name in ("ordpool_keras.experiments", "ordpool_keras.experiments.plots"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(SystemExit, match="1"):
        main(["predict", "run", "file.png"])
    assert "pip install 'ordpool-keras[experiments]'" in capsys.readouterr().err


def test_quiet_shows_no_progress(images, capsys, monkeypatch):
    monkeypatch.setattr(sample_files, "tqdm", lambda *a, **k: tqdm(*a, **k | {"delay": 0}))
    Path("net.py").write_text(NET)
    command = "train --model net.py:build_cnn --dataset images --epochs 1 --no-artifacts --out"
    main([*command.split(), "quiet", "--quiet"])
    assert not (output := capsys.readouterr()).err and "train:" not in output.out
    main([*command.split(), "loud"])
    assert "Reading" in (output := capsys.readouterr()).err
    assert "train: 60 samples, 3 classes" in output.out


@pytest.mark.integration
def test_a_class_name_need_not_be_utf8(images, capsys):
    (images / "class 0").rename(images / os.fsdecode(b"caf\xe9"))
    Path("net.py").write_text(NET)
    main(["train", "--model", "net.py:build_cnn", "--dataset", "images", "--epochs=3", "--out=run"])
    assert load_results("run")["recall"] == {r"caf\xe9": 1, "class 1": 1, "class 2": 1}
    main(["predict", "run", "images", "--out", "found.csv"])
    with open("found.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 75
    assert all(row["prediction"] == row["file"].split("/")[1] for row in rows)


@pytest.mark.integration
def test_own_model_against_its_swapped_copy_on_solar_cells(tmp_path, capsys):
    package = pytest.importorskip("elpv_dataset")
    table = Path(*package.__path__, "data/labels.csv")
    (tmp_path / "net.py").write_text(NET)
    options = "--image-size 16 16 --epochs 1 --seeds 2 --no-artifacts"
    model, out = f"{tmp_path}/net.py:build_cnn", str(tmp_path / "runs")
    main(["compare", "--model", model, "--dataset", str(table), "--out", out, *options.split()])
    plain, swapped = (
        load_results(f"{out}/labels/{name}/seed1") for name in ("standard", "ordinal")
    )
    assert np.sum(swapped["confusion_matrix"], 1).tolist() == [302, 59, 22, 143]
    assert swapped["majority_accuracy"] == 302 / 526
    assert swapped["parameters"] == plain["parameters"] + 4 * 4
    assert "| labels   | ordinal  | 2 " in capsys.readouterr().out


@pytest.mark.exhaustive
@pytest.mark.tensorflow
def test_kill_resume_and_serve(images, capsys):
    command = "train --model darknet_grid --pooling ordinal --dataset images --width 0.1"
    arguments = f"{command} --epochs 12 --out run".split()
    with subprocess.Popen([sys.executable, "-m", "ordpool_cli", *arguments]) as process:
        while not (images.parent / "run/checkpoint.npz").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    main(arguments)
    assert "Resuming run after epoch" in capsys.readouterr().out
    assert len(load_results("run")["history"]["loss"]) == 12
    assert load_results("run")["test_accuracy"] > 0.9
    np.save("pixels.npy", load_dataset(images).test.images)
    subprocess.run([sys.executable, "-c", SERVE], check=True)


def run_task(header, rows, options):
    """Compares on a table of `rows`, and returns the comparison's rows."""
    Path("models.py").write_text(TASK_MODELS)
    Path("task.csv").write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    main(f"compare --dataset task.csv --out runs --learning-rate 0.1 {options}".split())
    return json.loads(Path("runs/comparison.json").read_text())


def predict_table(run):
    """Checks that `predict` gives the test split's logits again, and returns its CSV rows."""
    main(["predict", run, "task.csv", "--out", "predictions.csv"])
    with open("predictions.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    with np.load(f"{run}/predictions.npz") as arrays:
        files, logits = arrays["files"], arrays["logits"]
    multi_label = load_results(run)["dataset"]["multi_label"]
    expected = special.expit(logits) if multi_label else special.softmax(logits, -1)
    by_file = {Path(row["file"]).name: [*row.values()][2:] for row in rows}
    np.testing.assert_allclose(np.float32([by_file[name] for name in files]), expected, atol=1e-5)
    return rows


@pytest.mark.integration
def test_poolings_on_bags_by_patient_folds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random, rows = np.random.default_rng(0), []
    for index in range(48):
        bag, label = random.normal(size=(random.choice([5, 9, 16]), 3)), index // 2 % 2
        bag[:2, 0] += 8 * label
        np.save(f"{index}.npy", bag.astype("float32"))
        rows.append((f"{index}.npy", label, f"P{index // 2}"))
    options = "--group-column patient --folds 2 --epochs 6 --monitor roc_auc --no-artifacts"
    model = "--model models.py:pool_features --pooling standard top_k gem attention"
    summaries = run_task("file,label,patient", rows, f"{model} {options}")
    assert [(row["folds"], row["roc_auc"] > 0.9) for row in summaries] == [(2, True)] * 4
    assert "AUC difference" in capsys.readouterr().out
    with np.load("runs/task/gem/fold1_seed0/predictions.npz") as arrays:
        patients = [int(name.removesuffix(".npy")) // 2 for name in arrays["files"]]
    assert set(np.unique(patients, return_counts=True)[1]) == {2}


@pytest.mark.integration
def test_poolings_on_multi_label_clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random, names, rows = np.random.default_rng(0), np.array(["bark", "horn", "rain"]), []
    for index in range(80):
        clip, events = random.normal(size=(6 + index % 2, 3)), random.random(3) < 0.6
        events[index % 3] = True
        clip[range(3), range(3)] += 8 * events
        np.save(f"{index}.npy", clip.astype("float32"))
        rows.append((f"{index}.npy", "|".join(names[events])))
    model = "--model models.py:pool_probabilities --pooling standard top_k"
    summaries = run_task("file,label", rows, f"{model} --label-separator | --seeds 1 --epochs 20")
    assert all(row["average_precision"] > 0.95 for row in summaries)
    predicted = [row["prediction"] for row in predict_table("runs/task/top_k/seed0")]
    assert np.mean(np.array(predicted) == [labels for _, labels in rows]) > 0.8


@pytest.mark.integration
def test_guidebp_on_images_and_sound_with_a_missing_modality(tmp_path, monkeypatch, stripes):
    monkeypatch.chdir(tmp_path)
    random, rows = np.random.default_rng(0), []
    for index, (image, label) in enumerate(zip(*stripes(20), strict=True)):
        Image.fromarray(image).save(f"{index}.png")
        np.save(f"{index}.npy", random.normal(np.eye(3)[label], 0.2, (4, 3)).astype("float32"))
        rows.append((f"{index}.png", f"{index}.npy" if index % 4 else "", label))
    options = "--file-column image sound --loss averaged default --seeds 1 --epochs 3"
    _, guidebp = run_task(
        "image,sound,label", rows, f"--model models.py:build_fusion_model {options}"
    )
    assert [scores["accuracy"] for scores in guidebp["modalities"].values()] == [1, 1]
    assert len(predict_table("runs/task/default/seed0")) == 60
