"""Tests a trained classifier, and assembles and reads a run's results."""

import platform
from importlib import import_module
from pathlib import Path
from typing import Any

import keras
import numpy as np

from ordpool_keras import __version__, kernel_status
from ordpool_keras.experiments import run_directory, scores
from ordpool_keras.experiments.checkpoint import Checkpoint
from ordpool_keras.experiments.classifier import Classifier
from ordpool_keras.experiments.data import Dataset
from ordpool_keras.experiments.fitting import validate
from ordpool_keras.experiments.inputs import pack_inputs
from ordpool_keras.experiments.schedule import Schedule

FORMAT = 3


def evaluate(
    directory: Path,
    classifier: Classifier,
    dataset: Dataset,
    schedule: Schedule,
    checkpoint: Checkpoint,
) -> dict[str, Any]:
    """Writes the predictions for the test split, and returns the run's results."""
    backend, history, specs = keras.backend.backend(), checkpoint.history, classifier.specs
    loss = classifier.training_model.loss
    objective = {"loss": getattr(loss, "__name__", str(loss))}
    if isinstance(loss, keras.losses.Loss):
        generic = keras.losses.Loss().get_config()
        options = {k: v for k, v in loss.get_config().items() if k not in generic}
        objective = {"loss": type(loss).__name__, **keras.saving.serialize_keras_object(options)}
    return {
        "format": FORMAT,
        **_test(directory, classifier, dataset, schedule.batch_size),
        **validate(classifier, schedule),
        "tested_epoch": checkpoint.get_best_epoch(schedule.monitor),
        "steps": schedule.step_count,
        # The fastest epoch is the one least disturbed by other processes.
        "step_seconds": min(history.get("step_seconds", ()), default=None),
        "parameters": sum(int(np.prod(w.shape)) for w in classifier.model.trainable_weights),
        "objective": objective,
        "scaling": pack_inputs([spec.scaling for spec in specs]),
        "outputs": classifier.network.output_type,
        "model_inputs": [spec._asdict() for spec in specs],
        "dataset": {
            **dataset.describe(),
            "input_shape": pack_inputs([spec.shape for spec in specs]),
            "input_dtype": pack_inputs([spec.dtype for spec in specs]),
            "training_images": len(schedule.training),
            "validation_images": len(schedule.validation),
            "test_images": len(dataset.test),
        },
        "kernel": str(kernel_status()) if classifier.pooling_layers else None,
        "versions": {"python": platform.python_version(), "ordpool-keras": __version__}
        | {name: import_module(name).__version__ for name in ("keras", backend, "numpy")},
        "history": history,
    }


def read_results(directory: Path) -> dict[str, Any]:
    """Reads a finished run's results, and derives the entries that older formats lack."""
    if not (directory / run_directory.RESULTS).exists():
        raise FileNotFoundError(
            f"{directory} is not a finished run: it has no {run_directory.RESULTS}. "
            "A comparison has its runs in DATASET/VARIANT/seedN."
        )
    results = run_directory.read_json(directory / run_directory.RESULTS)
    data = results["dataset"]
    if results["format"] < FORMAT:
        derived = {"step_seconds": None, "outputs": "logits"}
        if (directory / run_directory.PREDICTIONS).exists():
            with np.load(directory / run_directory.PREDICTIONS) as arrays:
                logits, labels = arrays["logits"], arrays["labels"]
            derived |= scores.compute_test_scores(logits, labels, data["class_names"])
        if accuracies := results["history"].get("validation_accuracy"):
            derived["validation_accuracy"] = accuracies[results["tested_epoch"] - 1]
        spec = {"shape": data["input_shape"], "dtype": data.get("input_dtype", "float32")}
        results = derived | {"model_inputs": [spec]} | results
    return results


def _test(directory: Path, classifier: Classifier, dataset: Dataset, batch_size: int) -> dict:
    split, labels = dataset.test, dataset.test.labels
    outputs = classifier.predict(split, np.arange(len(split)), batch_size)
    logits = classifier.compute_logits(outputs)
    results = scores.compute_test_scores(logits, labels, dataset.class_names)
    arrays = {"labels": labels, "predictions": scores.predict_labels(logits, labels)}
    arrays |= {"logits": logits} | ({} if split.files is None else {"files": split.files})

    def compute_accuracy(outputs: np.ndarray, mode: str = "mean") -> float | None:
        rows = ~np.isnan(outputs).all(axis=(1, 2))
        predictions = scores.predict_labels(classifier.compute_logits(outputs, mode), labels)
        return float(np.mean((predictions == labels)[rows])) if rows.any() else None

    if classifier.branched:
        arrays["branch_logits"], modes = outputs, ("mean", "strong")
        results["inference_accuracies"] = {mode: compute_accuracy(outputs, mode) for mode in modes}
        branches = np.split(outputs, outputs.shape[1], axis=1)
        results["branch_accuracies"] = [compute_accuracy(branch) for branch in branches]
    for index, name in enumerate(() if split.present is None else dataset.input_names):
        if len(rows := np.flatnonzero(split.present[:, index])):  # type: ignore[index]
            logits = classifier.compute_logits(classifier.predict(split, rows, batch_size, index))
            results.setdefault("modalities", {})[name] = scores.compute_scores(logits, labels[rows])
    run_directory.write_arrays(directory / run_directory.PREDICTIONS, arrays)
    return results
