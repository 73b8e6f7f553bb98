import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from ordpool_keras.experiments import Comparison, plots
from ordpool_keras.experiments.scores import compute_scores, compute_test_scores
from ordpool_keras.experiments.summary import compute_mcnemar_p, summarize
from ordpool_keras.experiments.tables import format_run


def create_results(seed, errors):
    return {
        "test_accuracy": 1 - len(errors) / 100,
        "misclassified": list(errors),
        "settings": {"seed": seed},
        "dataset": {"fingerprint": "same"},
    }


def test_mcnemar_counts_only_disagreements():
    assert compute_mcnemar_p([0, 1, 2], [0, 1, *range(10, 19)]) == pytest.approx(2 * 11 / 2**10)
    assert compute_mcnemar_p([4, 5], [5, 4]) == 1


def test_runs_are_paired_by_seed():
    actual = [create_results(seed, range(count)) for seed, count in enumerate((3, 9, 20))]
    baseline = [create_results(seed, range(count)) for seed, count in enumerate((4, 15, 22))]
    row = summarize(actual, baseline[::-1])
    expected = stats.ttest_rel([0.97, 0.91, 0.80], [0.96, 0.85, 0.78]).confidence_interval()
    assert row["difference"] == pytest.approx(0.03)
    assert row["interval"] == pytest.approx(expected)
    assert row["mcnemar"] == pytest.approx([1, 2 / 2**6, 0.5])
    with pytest.raises(ValueError, match="no run with the seed"):
        summarize(actual, baseline[:2])


def test_one_seed_has_no_interval_and_names_stay_text():
    table = str(
        Comparison(
            {"a|<b>": {"max": [create_results(0, [1, 2])], "ordinal": [create_results(0, [1])]}}
        )
    )
    cells = [cell.strip() for cell in table.splitlines()[-1][1:-1].split(" | ")]
    assert cells == [r"a\|\<b\>", "ordinal", "1", "99.00", "+1.00", "1"]


def test_folds_are_the_paired_units():
    def create_runs(error_counts):
        return [
            create_results(seed, range(count))
            | {"fold": fold, "dataset": {"fingerprint": str(fold)}}
            for (fold, seed), count in np.ndenumerate(error_counts)
        ]

    row = summarize(create_runs([[1, 3], [4, 4], [0, 2]]), create_runs([[3, 5], [9, 9], [2, 2]]))
    expected = stats.ttest_1samp([0.02, 0.05, 0.01], 0).confidence_interval()
    assert (row["folds"], row["seeds"]) == (3, [0, 1])
    assert row["interval"] == pytest.approx(expected)
    assert row["mcnemar"] == pytest.approx([2 / 2**9, 2 / 2**7])


def test_class_without_samples_is_omitted_from_the_averages():
    labels, logits = np.array([0, 0, 0, 0, 2, 2]), np.eye(3)[[0, 0, 0, 1, 2, 2]]
    expected = {
        "balanced_accuracy": 0.875,
        "majority_accuracy": 4 / 6,
        "beats_majority": True,
        "recall": {"a": 0.75, "b": None, "c": 1},
        "confusion_matrix": [[3, 1, 0], [0, 0, 0], [0, 0, 2]],
        "misclassified": [3],
        "roc_auc": 0.9375,
    }
    scores = compute_test_scores(logits, labels, ("a", "b", "c"))
    assert {name: scores[name] for name in expected} == expected
    assert compute_scores(logits[:4], labels[:4])["roc_auc"] is None


def test_ranking_scores_are_macro_averages():
    labels = np.arange(50) % 4
    logits = np.random.default_rng(0).normal(np.eye(4)[labels])
    scores, probabilities = compute_scores(logits, labels), special.softmax(logits, -1)
    expected = metrics.roc_auc_score(labels, probabilities, multi_class="ovr")
    assert scores["roc_auc"] == pytest.approx(expected)
    expected = metrics.average_precision_score(labels, probabilities)
    assert scores["average_precision"] == pytest.approx(expected)


def test_majority_level_runs_are_reported():
    labels = (np.arange(100) >= 71).astype(int)
    scores = compute_test_scores(np.tile([1, 0], (100, 1)), labels, ("ok", "bad"))
    scores |= {"tested_epoch": 1, "parameters": 1234, "step_seconds": 0.0025}
    runs = [create_results(seed, range(71, 100)) | scores for seed in range(2)]
    text = " ".join(str(Comparison({"cells": {"max": runs, "ordinal": runs}})).split())
    assert "| ordinal | 2 | 71.00 ± 0.00 | 50.00 | 71.00 |" in text
    assert "| 1,234 | 2.5 |" in text
    assert "| ok: 100.0, bad: 0.0 |" in text
    verdict = "no better than always answering the majority class (71.00%)"
    assert f"cells, ordinal: 2 of 2 runs are {verdict}" in text
    assert verdict in format_run(runs[0])


def test_figures_show_the_data(tmp_path):
    before, after = np.full((3, 4), 0.25), np.arange(12).reshape(3, 4) / 12
    heatmaps = plots.weight_heatmaps({r"$\pool$": before}, {r"$\pool$": after})
    np.testing.assert_array_equal(heatmaps.axes[1].images[0].get_array(), after.T)
    np.testing.assert_array_equal(heatmaps.axes[2].images[0].get_array(), (after - before).T)
    confusion = plots.confusion_matrix([[3, 1], [0, 2]], [r"$\cat$", "dog"])
    np.testing.assert_array_equal(confusion.axes[0].images[0].get_array(), [[0.75, 0.25], [0, 1]])
    curves = plots.learning_curves({r"$\data$": {r"$\max$": [[0.5, 1.0], [0.7, 0.98]]}})
    np.testing.assert_allclose(curves.axes[0].lines[0].get_ydata(), [40, 1])
    for figure in (heatmaps, confusion, curves):
        figure.savefig(tmp_path / "figure.png")
