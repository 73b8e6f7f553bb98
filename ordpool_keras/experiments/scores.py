"""Classification scores. Labels are class indices or, if multi-label, `(samples, labels)`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special
from sklearn import metrics

MAX_CONFUSION_CLASSES = 300
RANKING_SCORES = {
    "roc_auc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
}


def convert_to_logits(outputs: np.ndarray, output_type: str, multi_label: bool) -> np.ndarray:
    """Returns one logit per class, also for probabilities and for a single binary score."""
    outputs, tiny = outputs.astype("float32"), np.finfo("float32").tiny
    single = outputs.shape[-1] == 1 and not multi_label
    if output_type == "logits":
        return np.concatenate([np.zeros_like(outputs), outputs], -1) if single else outputs
    negative, positive = (np.log(np.maximum(x, tiny)) for x in (1 - outputs, outputs))
    if single:
        return np.concatenate([negative, positive], -1)
    return positive - negative if multi_label else positive


def predict_labels(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns predictions in the form of `labels`."""
    return (logits > 0).astype(labels.dtype) if labels.ndim == 2 else logits.argmax(-1)


def compute_scores(logits: np.ndarray, labels: np.ndarray, ranking: bool = True) -> dict[str, Any]:
    """Returns scores averaged over the classes for which they are defined, or `None`."""
    correct, logits = predict_labels(logits, labels) == labels, logits.astype("float64")
    if labels.ndim == 2:
        members, log_probabilities = labels == 1, logits
        recalls = [_compute_recalls(x, correct) for x in (members, ~members)]
        loss = -special.log_expit(np.where(members, logits, -logits)).mean()
    else:
        members = labels[:, None] == np.arange(logits.shape[1])
        log_probabilities = special.log_softmax(logits, -1)
        recalls = [_compute_recalls(members, correct[:, None])]
        loss = -log_probabilities[members].mean()
    scores = {"accuracy": correct.mean(), "balanced_accuracy": np.nanmean(recalls), "loss": loss}
    columns = np.flatnonzero(members.any(0) & ~members.all(0))
    for name, metric in RANKING_SCORES.items() if ranking and np.isfinite(loss) else ():
        values = [metric(members[:, column], log_probabilities[:, column]) for column in columns]
        scores[name] = np.mean(values) if values else None
    return {name: None if score is None else float(score) for name, score in scores.items()}


def compute_test_scores(
    logits: np.ndarray, labels: np.ndarray, class_names: Sequence[str]
) -> dict[str, Any]:
    """Returns the entries of `results.json` that the test split's logits determine."""
    scores, count = compute_scores(logits, labels), len(class_names)
    predictions = predict_labels(logits, labels)
    correct = (predictions == labels).reshape(len(labels), -1)
    if labels.ndim == 2:
        members = labels == 1
        majority_count = np.maximum(members.sum(0), (~members).sum(0)).sum()
    else:
        members, majority_count = labels[:, None] == np.arange(count), np.bincount(labels).max()
    if labels.ndim == 1 and count <= MAX_CONFUSION_CLASSES:
        confusion = np.bincount(labels * count + predictions, minlength=count**2)
        scores["confusion_matrix"] = confusion.reshape(count, count).tolist()
    recalls = zip(class_names, _compute_recalls(members, correct).tolist(), strict=True)
    return {
        "test_accuracy": scores.pop("accuracy"),
        "test_loss": scores.pop("loss"),
        "majority_accuracy": float(majority_count / correct.size),
        "beats_majority": bool(correct.sum() > majority_count),
        "recall": {name: None if np.isnan(recall) else recall for name, recall in recalls},
        **scores,
        "misclassified": np.flatnonzero(~correct.all(1)).tolist(),
    }


def _compute_recalls(members: np.ndarray, correct: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A class without samples gives NaN.
        return (members & correct).sum(0) / members.sum(0)
