"""Parses the label and group cells of a table."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ordpool_keras.experiments.data.names import NUMBER, require_one_spelling
from ordpool_keras.experiments.data.table import Column
from ordpool_keras.experiments.data.validation import require_class_limit

INDICATORS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1}
MISSING_VALUE = re.compile(r"nan|n/?a|null|-?inf|#.+|[-?]", re.IGNORECASE)


def parse_labels(
    columns: Sequence[Column], multi_label: bool, separator: str | None
) -> tuple[Any, list[str] | None]:
    """Returns a class or a row of 0 and 1 for each sample, and the names of such rows' entries."""
    if len(columns) > 1 or (multi_label and not separator):
        expected = "0 or 1, or other `label_column`s, or a `label_separator` (--label-separator)"
        values = [c.convert(lambda cell: INDICATORS.get(cell.lower()), expected) for c in columns]
        return np.transpose(values), [column.heading or str(column.number) for column in columns]
    if separator:
        return _parse_joined_labels(columns[0], separator)
    return _parse_classes(columns[0], may_be_joined=separator is None), None


def parse_names(column: Column, role: str) -> list[str]:
    return column.convert(lambda cell: unicodedata.normalize("NFC", cell) or None, f"a {role}")


def _parse_joined_labels(column: Column, separator: str) -> tuple[np.ndarray, list[str]]:
    cells = [unicodedata.normalize("NFC", cell) for cell in column.cells]
    label_sets = [{part.strip() for part in cell.split(separator)} - {""} for cell in cells]
    indices = {name: index for index, name in enumerate(sorted(set().union(*label_sets)))}
    require_class_limit(len(indices))
    require_one_spelling(indices, "label")
    rows = np.zeros((len(cells), len(indices)), bool)
    for row, labels in zip(rows, label_sets, strict=True):
        row[[indices[label] for label in labels]] = True
    return rows, list(indices)


def _parse_classes(column: Column, may_be_joined: bool) -> Sequence[str | int]:
    labels = parse_names(column, "label")
    classes = dict.fromkeys(labels)
    require_one_spelling(classes, "label")
    texts = [label for label in classes if not NUMBER.fullmatch(label)]
    if 0 < len(texts) < len(classes) and all(map(MISSING_VALUE.fullmatch, texts)):
        column.convert(NUMBER.fullmatch, "a number, as in the other rows")  # raises
    for label in classes if may_be_joined else ():
        parts = re.split(r"\s*[|;,+&/ ]\s*", label)
        if len(parts) > 1 and ("|" in label or all(part in classes for part in parts)):
            raise ValueError(
                f"{label!r} could be one class or several labels. Set `label_separator` "
                "(--label-separator) to the character between labels, or to '' for one class."
            )
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes):
        return list(map(int, labels))  # Whole numbers sort numerically.
    return labels
