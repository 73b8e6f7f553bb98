"""Summarizes a variant's runs, and tests them against the baseline's."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

Results = Mapping[str, Any]
# The prefix of a summary's `difference` and `interval` entries, for each compared score.
COMPARED_SCORES = {"test_accuracy": "", "balanced_accuracy": "balanced_"}
COMPARED_SCORES |= {"roc_auc": "roc_auc_", "average_precision": "average_precision_"}
_AVERAGED_ENTRIES = (*list(COMPARED_SCORES)[1:], "majority_accuracy", "parameters", "step_seconds")


def compute_mcnemar_p(errors: Collection[Any], other_errors: Collection[Any]) -> float:
    """Returns the two-sided p-value of McNemar's exact test, from two sets of errors."""
    discordant = set(errors) ^ set(other_errors)
    if not discordant:
        return 1.0
    return float(stats.binomtest(len(discordant & set(errors)), len(discordant)).pvalue)


def compute_mean_interval(differences: Sequence[float]) -> tuple[float, float] | None:
    """Returns Student's 95% confidence interval of the mean, or `None` for a single value."""
    if len(differences) < 2:
        return None
    margin = stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)
    return float(np.mean(differences) - margin), float(np.mean(differences) + margin)


def summarize(runs: Sequence[Results], baseline: Sequence[Results] | None = None) -> dict[str, Any]:
    """Returns mean scores as fractions, and paired differences from `baseline`.

    The paired units are the folds, each averaged over its seeds, or else the runs. McNemar's test
    pools folds, whose test samples are disjoint, but not seeds, which share theirs.
    """
    accuracies = _average_by_unit(runs, [run["test_accuracy"] for run in runs])
    row: dict[str, Any] = {
        "seeds": sorted({run["settings"]["seed"] for run in runs}),
        "runs": len(runs),
        "accuracy": float(np.mean(accuracies)),
        "deviation": float(np.std(accuracies, ddof=1)) if len(accuracies) > 1 else None,
    }
    if "fold" in runs[0]:
        row["folds"] = len(accuracies)
    names = [name for name in runs[-1] if name.startswith("validation_")]
    row |= _average_entries([{k: run.get(k) for k in (*_AVERAGED_ENTRIES, *names)} for run in runs])
    if "recall" in runs[0]:
        recalls = _average_entries([run["recall"] for run in runs])
        row["recall"] = dict.fromkeys(runs[0]["recall"]) | recalls
        row["seeds_at_majority"] = [r["settings"]["seed"] for r in runs if not r["beats_majority"]]
    if "confusion_matrix" in runs[0]:
        row["confusion_matrix"] = np.sum([run["confusion_matrix"] for run in runs], 0).tolist()
    if "branch_accuracies" in runs[0]:
        row |= _average_entries([run["inference_accuracies"] for run in runs])
        worst = [min(x for x in run["branch_accuracies"] if x is not None) for run in runs]
        row["worst_branch"] = float(np.mean(worst))
    if "modalities" in runs[0]:
        row["modalities"] = _average_entries([run["modalities"] for run in runs])
    return row if baseline is None else row | _compare_runs(runs, baseline)


def _compare_runs(runs: Sequence[Results], baseline: Sequence[Results]) -> dict[str, Any]:
    by_key = {_get_pairing_key(run): run for run in baseline}
    if unpaired := {*map(_get_pairing_key, runs)} - by_key.keys():
        raise ValueError(f"The baseline has no run with the seed and data {min(unpaired)}")
    pairs, row = [(run, by_key[_get_pairing_key(run)]) for run in runs], dict[str, Any]()
    for name, prefix in COMPARED_SCORES.items():
        if all(run.get(name) is not None for pair in pairs for run in pair):
            differences = _average_by_unit(runs, [a[name] - b[name] for a, b in pairs])
            row[f"{prefix}difference"] = float(np.mean(differences))
            row[f"{prefix}interval"] = compute_mean_interval(differences)
    errors: dict[Any, tuple[set, set]] = {}
    for index, pair in enumerate(pairs):
        key = pair[0]["settings"]["seed"] if "fold" in pair[0] else index
        for found, run in zip(errors.setdefault(key, (set(), set())), pair, strict=True):
            found.update((index, sample) for sample in run["misclassified"])
    return row | {"mcnemar": [compute_mcnemar_p(*sets) for sets in errors.values()]}


def _get_pairing_key(run: Results) -> tuple[int, str]:
    return run["settings"]["seed"], run["dataset"]["fingerprint"]


def _average_by_unit(runs: Sequence[Results], values: Sequence[float]) -> list[float]:
    units = [run.get("fold", index) for index, run in enumerate(runs)]
    return list(_average_entries([{k: v} for k, v in zip(units, values, strict=True)]).values())


def _average_entries(records: Sequence[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Averages each key, recursively, over the records in which it has a value."""
    columns: dict[Any, list[Any]] = {}
    for key, value in (item for record in records for item in record.items()):
        if value is not None:
            columns.setdefault(key, []).append(value)
    return {
        key: _average_entries(values) if isinstance(values[0], dict) else float(np.mean(values))
        for key, values in columns.items()
    }
