"""Applies a finished run's model to new samples, preprocessed as its data was."""

import contextlib
import csv
import dataclasses
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import special

from ordpool_keras.experiments import data, run_directory
from ordpool_keras.experiments.builders import load_model
from ordpool_keras.experiments.inputs import (
    InputSpec,
    convert_inputs,
    pack_inputs,
    predict_by_length,
)
from ordpool_keras.experiments.reporting import read_results
from ordpool_keras.experiments.scores import convert_to_logits
from ordpool_keras.experiments.training import PathLike

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")  # A spreadsheet would evaluate these.


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The result of `predict`.

    Attributes:
        files: Each sample's file. An array's samples are `FILE[0]`, `FILE[1]` and so on.
        class_names: The run's classes.
        probabilities: `(samples, classes)`.
        multi_label: Whether each class has its own probability.
    """

    files: list[str]
    class_names: list[str]
    probabilities: np.ndarray
    multi_label: bool = False

    @property
    def labels(self) -> list[Any]:
        """Each sample's most probable class or, if multi-label, a list of those above 0.5."""
        names = np.array(self.class_names, object)
        if self.multi_label:
            return [names[row > 0.5].tolist() for row in self.probabilities]
        return names[self.probabilities.argmax(-1)].tolist()

    def to_csv(self) -> str:
        """The file, the prediction and every class's probability. No cell starts a formula."""
        text = io.StringIO()
        writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerow(["file", "prediction", *(f"p({name})" for name in self.class_names)])
        rows = self.probabilities.astype("float64").round(6).tolist()
        for file, label, row in zip(self.files, self.labels, rows, strict=True):
            path = f"./{file}" if file.startswith(FORMULA_PREFIXES) else file
            writer.writerow([path, _escape("|".join(label) if self.multi_label else label), *row])
        return data.escape_surrogates(text.getvalue())


def predict(
    run: PathLike, files: PathLike | Sequence[PathLike], exclude: Sequence[str] | None = None
) -> Predictions:
    """Classifies new samples with a finished run's model and preprocessing.

    Args:
        run: The run directory.
        files: Images, array files, directories of them, or a table that names them, as a run with
            several inputs requires. Of several arrays in one file, the test samples are taken.
        exclude: Patterns of files to skip in the directories.

    Example:
        ```python
        train("digits", "runs/reader", Settings("opn_cnn", epochs=2))
        np.save("new.npy", load_dataset("digits").test.images[:3])
        predict("runs/reader", "new.npy").labels
        ```
    """
    results = read_results(directory := Path(run).expanduser())
    description, batch_size = results["dataset"], results["settings"]["batch_size"]
    split = data.read_samples(files, description, exclude=exclude)
    specs = [InputSpec(**spec)._replace(scaling="none") for spec in results["model_inputs"]]
    indices, batch_size = np.arange(len(split)), min(batch_size, len(split))
    predictor = _load_predictor(directory)
    outputs = predict_by_length(
        lambda batch: predictor(pack_inputs(convert_inputs(batch, specs))),
        split,
        indices,
        batch_size,
    )
    names, multi_label = np.asarray(split.files).tolist(), description.get("multi_label", False)
    if len(invalid := np.flatnonzero(~np.isfinite(outputs).all(-1))):
        raise ValueError(f"The model's outputs are not finite for {names[invalid[0]]}")
    logits = convert_to_logits(outputs, results["outputs"], multi_label)
    probabilities = special.expit(logits) if multi_label else special.softmax(logits, -1)
    return Predictions(names, description["class_names"], probabilities, multi_label)


def _load_predictor(directory: Path) -> Callable[[Any], Any]:
    # The SavedModel is preferred, because it runs without the code of custom layers.
    saved_model = directory / run_directory.SAVED_MODEL
    if keras.backend.backend() == "tensorflow" and saved_model.exists():
        import tensorflow as tf

        served = tf.saved_model.load(str(saved_model))
        return lambda inputs: served.serve(inputs)  # The closure keeps the variables alive.
    if not (directory / run_directory.MODEL).exists():
        raise FileNotFoundError(f"{directory} has no {run_directory.MODEL}: the run saved no model")
    return load_model(directory / run_directory.MODEL, compile=False).predict_on_batch


def _escape(label: str) -> str:
    with contextlib.suppress(ValueError):
        float(label)
        return label
    return f"'{label}" if label.startswith(FORMULA_PREFIXES) else label
