"""A run's output directory: its file names, its ownership, and its files' formats."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import filelock
import numpy as np

from ordpool_keras.files import write_atomically

SETTINGS, CHECKPOINT = "settings.json", "checkpoint.npz"
MODEL, SAVED_MODEL = "model.keras", "saved_model"
PREDICTIONS, RANK_WEIGHTS = "predictions.npz", "rank_weights.npz"
CURVES_FIGURE, WEIGHTS_FIGURE = "learning_curves.png", "rank_weights.png"
CONFUSION_FIGURE = "confusion_matrix.png"
TABLE, TABLE_DATA = "comparison.md", "comparison.json"
RESULTS = "results.json"  # Written last: a directory that has it holds a finished run.
OUTPUTS = (
    *(CHECKPOINT, MODEL, SAVED_MODEL, PREDICTIONS, RANK_WEIGHTS, RESULTS),
    *(CURVES_FIGURE, WEIGHTS_FIGURE, CONFUSION_FIGURE, TABLE, TABLE_DATA),
)


@contextlib.contextmanager
def claim(directory: Path, identity: Mapping[str, Any]) -> Iterator[None]:
    """Locks `directory` for the work that `identity` describes, unless it holds other work."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another process is writing to {directory}") from None
    with lock:
        outputs = [name for name in OUTPUTS if (directory / name).exists()]
        stored = read_json(directory / SETTINGS) if (directory / SETTINGS).exists() else None
        if (directory / SETTINGS).exists() and not _is_identity(stored):
            reject(directory, f"already holds another program's {SETTINGS}")
        if not outputs:  # A run that failed before its first checkpoint has nothing to lose.
            write_json(directory / SETTINGS, identity)
        elif stored is None:
            reject(directory, f"already holds {', '.join(outputs)}, from no resumable run")
        elif differences := list(_find_differences(stored, identity)):
            reject(directory, f"belongs to a different run: {'; '.join(differences[:3])}")
        yield


def reject(directory: Path, reason: str) -> NoReturn:
    raise FileExistsError(f"{directory} {reason}. Choose another output directory.")


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with write_atomically(path) as partial:
        np.savez(partial, **arrays)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error


def _is_identity(value: Any) -> bool:
    """Whether `value` has a run's or a comparison's keys, and data set fingerprints."""
    if not isinstance(value, dict) or not ("variants" in value or {"model", "seed"} <= set(value)):
        return False
    return all(re.fullmatch("[0-9a-f]{16}", str(x)) for x in np.ravel(value.get("data", "")))


def _find_differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    if "architecture" in stored and "graph" not in stored:
        # 0.2.0 stored no graph, and standardized inputs whose scaling must now be declared.
        declared = {"scaling": "standard"} if current.get("scaling") == "standard" else {}
        stored = {"graph": current.get("graph"), **declared, **stored}
    for name in dict.fromkeys([*current, *stored]):
        old, new = stored.get(name), current.get(name)
        if name == "initial_outputs":
            # These depend on the random number generator, and their rounding on the hardware.
            if old and new and abs(old["random_draw"] - new["random_draw"]) < 1e-6:
                old, new = old["values"], new["values"]
                if len(old) != len(new) or not np.allclose(old, new, 0.01, 0.01 * np.std(old)):
                    yield "the untrained model's outputs or loss have changed"
        elif old != new:
            yield f"{name} is {old!r} there and {new!r} here"
