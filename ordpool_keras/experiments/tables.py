"""Formats summaries of runs as Markdown tables and text."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]
MAX_LISTED_CLASSES = 10
_AT_MAJORITY = "no better than always answering the majority class ({:.2%})"


def format_comparison(rows: Sequence[Row]) -> str:
    """Formats summaries that also have a `"dataset"` and a `"variant"`."""
    parts = [_format_table(rows, _ACCURACY_COLUMNS)]
    for key, columns in _OPTIONAL_TABLES.items():
        if any(key in row for row in rows):
            parts.append(_format_table(rows, columns))
    for row in rows:
        if seeds := row.get("seeds_at_majority"):
            parts.append(
                f"{_escape(row['dataset'])}, {_escape(row['variant'])}: {len(seeds)} of "
                f"{row['runs']} runs are {_AT_MAJORITY.format(row['majority_accuracy'])}."
            )
    return "\n\n".join(parts)


def format_run(results: Row) -> str:
    names = {"balanced_accuracy": "balanced", "roc_auc": "ROC AUC"}
    names["average_precision"] = "average precision"
    scores = [f"{title} {results[k]:.2%}" for k, title in names.items() if results.get(k)]
    lines = [
        f"Test accuracy {results['test_accuracy']:.2%} at epoch {results['tested_epoch']}, "
        f"{', '.join(scores)}.",
        f"Recall by class (%): {_format_by_name(results['recall'], str)}",
    ]
    if "modalities" in results:
        lines.append(f"Accuracy by modality alone (%): {_format_modalities(results, 'accuracy')}")
    if not results["beats_majority"]:
        lines.append(f"This run is {_AT_MAJORITY.format(results['majority_accuracy'])}.")
    return "\n".join(lines)


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.2f}"


def format_difference(row: Row, prefix: str = "") -> str:
    """Formats a summary's paired difference and its interval, in percentage points."""
    if f"{prefix}difference" not in row:
        return "" if "difference" in row else "baseline"
    values = (row[f"{prefix}difference"], *(row[f"{prefix}interval"] or ()))
    mean, *interval = (f"{100 * value:+z.2f}" for value in values)
    return f"{mean} [{', '.join(interval)}]" if interval else mean


def format_markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """Formats a table with aligned columns, which is also readable in a terminal."""
    cells = [header, *lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _escape(name: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))


def _format_by_name(scores: Row, escape: Callable[[str], str] = _escape) -> str:
    """Lists every score or, if there are many, the lowest."""
    known = {name: value for name, value in scores.items() if value is not None}
    lowest = sorted(known, key=known.__getitem__)[:MAX_LISTED_CLASSES]
    text = ", ".join(f"{escape(k)}: {100 * v:.1f}" for k, v in known.items() if k in lowest)
    return text if len(known) <= MAX_LISTED_CLASSES else f"lowest: {text}"


def _format_modalities(row: Row, score: str) -> str:
    return _format_by_name({k: v.get(score) for k, v in row.get("modalities", {}).items()})


def _format_table(rows: Sequence[Row], columns: Mapping[str, Callable[[Row], str]]) -> str:
    """Omits the columns that are empty in every row."""
    names = {"Data set": _get_cell("dataset", _escape), "Variant": _get_cell("variant", _escape)}
    cells = {heading: list(map(cell, rows)) for heading, cell in (names | dict(columns)).items()}
    cells = {heading: column for heading, column in cells.items() if any(column)}
    return format_markdown(list(cells), zip(*cells.values(), strict=True))


def _get_cell(key: str, format_value: Callable[[Any], str] = format_percent) -> Callable:
    return lambda row: "" if row.get(key) is None else format_value(row[key])


_ACCURACY_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Folds": _get_cell("folds", str),
    "Seeds": lambda row: str(len(row["seeds"])),
    "Test accuracy (%)": lambda row: " ± ".join(
        format_percent(row[key]) for key in ("accuracy", "deviation") if row[key] is not None
    ),
    "Balanced (%)": _get_cell("balanced_accuracy"),
    "Majority (%)": _get_cell("majority_accuracy"),
    "Validation (%)": _get_cell("validation_accuracy"),
    "Strong (%)": _get_cell("strong"),
    "Worst branch (%)": _get_cell("worst_branch"),
    "Difference [95% CI]": format_difference,
    "McNemar p by seed": _get_cell("mcnemar", lambda ps: ", ".join(f"{p:.2g}" for p in ps)),
    "Parameters": _get_cell("parameters", "{:,.0f}".format),
    "Step (ms)": _get_cell("step_seconds", lambda seconds: f"{1000 * seconds:.1f}"),
}
_OPTIONAL_TABLES: dict[str, dict[str, Callable[[Row], str]]] = {
    "roc_auc": {
        "ROC AUC (%)": _get_cell("roc_auc"),
        "AUC difference [95% CI]": lambda row: format_difference(row, "roc_auc_"),
        "Average precision (%)": _get_cell("average_precision"),
        "AP difference [95% CI]": lambda row: format_difference(row, "average_precision_"),
    },
    "modalities": {
        "Accuracy by modality alone (%)": lambda row: _format_modalities(row, "accuracy"),
        "Average precision alone (%)": lambda row: _format_modalities(row, "average_precision"),
    },
    "recall": {
        "Balanced difference [95% CI]": lambda row: format_difference(row, "balanced_"),
        "Recall by class (%)": _get_cell("recall", _format_by_name),
    },
}
