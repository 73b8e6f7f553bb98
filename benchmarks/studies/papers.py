"""The papers' own networks and data: docs/results.md."""

from functools import partial

import numpy as np

from benchmarks.runner import Study, create_grid
from benchmarks.training import train_cases
from ordpool_keras import initializers
from ordpool_keras.experiments import Comparison, Settings, load_dataset, plots
from ordpool_keras.experiments.summary import summarize
from ordpool_keras.experiments.tables import format_difference, format_percent

MODELS = {
    "resnet_ensemble": "M1",
    "googlenet_auxiliary": "M2",
    "darknet_grid": "M3",
    "quadtree_columns": "M4",
}
SCRIPTS = ("bangla", "devanagari", "telugu")
LOSSES = {
    "averaged": "Averaged logits",
    "guidebp": "Paper's loss",
    "default": "Default",
    "independent": "Independent",
}
# Table 2 of Ghosh et al.: averaged logits, then GuideBP with mean and with strong inference.
PAPER_ACCURACIES = {
    "M1": ((99.50, 99.80, 99.70), (99.48, 99.50, 99.55), (99.10, 99.50, 99.30)),
    "M2": ((98.70, 99.30, 99.00), (99.40, 99.50, 99.35), (99.00, 99.60, 99.20)),
    "M3": ((98.70, 99.80, 99.70), (99.40, 99.85, 99.60), (99.00, 99.80, 99.80)),
    "M4": ((99.10, 99.50, 99.40), (99.10, 99.60, 99.30), (98.90, 99.70, 99.20)),
}

POOLINGS = ("max", "ordinal", "location")
RECORDED_KEYS = ("test_accuracy", "inference_accuracies", "branch_accuracies", "misclassified")
RECORDED_KEYS += ("tested_epoch", "steps", "settings", "objective", "parameters", "kernel")


def create_cases(experiment, datasets, models, seed_count, **options):
    """Returns a batch for each data set and model. Each option lists values of a setting."""
    return [
        create_grid(
            experiment=[experiment], dataset=[x], model=[model], **options, seed=range(seed_count)
        )
        for x in datasets
        for model in models
    ]


CMATERDB, MNIST, OPN = [f"cmaterdb/{script}" for script in SCRIPTS], ["mnist"], ["opn_cnn"]
NARROW = {"width": [0.25], "epochs": [10]}
SHORT = {"epochs": [12], "batch_size": [100], "learning_rate": [0.2]}
ORIGINAL_START = {"epochs": [20], "initialization": ["original"]}
CASES = [
    *create_cases("pooling", [*MNIST, "fashion-mnist"], OPN, 5, pooling=POOLINGS, **SHORT),
    *create_cases("full_schedule", MNIST, OPN, 1, pooling=POOLINGS[:2]),
    *create_cases("early_training", MNIST, OPN, 5, pooling=POOLINGS, **ORIGINAL_START),
    *create_cases("objectives", CMATERDB, MODELS, 3, loss=LOSSES, **NARROW),
    *create_cases("combined", CMATERDB, list(MODELS)[2:], 3, pooling=["ordinal"], **NARROW),
    *create_cases("cpu", MNIST, OPN, 1, **SHORT),
    *create_cases("cpu", CMATERDB[2:], ["quadtree_columns"], 1, **NARROW),
]


def extract_values(results, directory):
    """Keeps what the tables and figures need of a run's results, which excludes all paths."""
    history, run = (
        results["history"],
        {key: results[key] for key in RECORDED_KEYS if key in results},
    )
    curve = "validation_accuracy" if "validation_accuracy" in history else "accuracy"
    run["history"] = {curve: history[curve]}
    run["dataset"] = {key: results["dataset"][key] for key in ("name", "fingerprint")}
    if results["settings"]["model"] == "opn_cnn" and results["kernel"]:
        with np.load(directory / "rank_weights.npz") as pairs:
            run["rank_weights"] = {
                k: x[1].astype(float).round(3).tolist() for k, x in pairs.items()
            }
    return {"run": run}


def measure_accuracy(context, cases):
    dataset = load_dataset(context.data_directory / cases[0]["dataset"], progress=False)
    runs = train_cases(context, dataset, cases, lambda experiment, dataset, **x: Settings(**x))
    return [extract_values(*run) for run in runs]


def select_runs(records, experiment, **case):
    for key, value in (case | {"experiment": experiment}).items():
        records = records[records[key] == value]
    return list(records.run)


def compare_poolings(experiment, records):
    by_dataset = records[records.experiment == experiment].groupby("dataset", sort=False)
    runs = {name: x.groupby("pooling", sort=False).run.agg(list) for name, x in by_dataset}
    return Comparison({name: by_pooling.to_dict() for name, by_pooling in runs.items()})


def format_poolings(experiment, records):
    return str(compare_poolings(experiment, records))


def format_convergence(records):
    def find_first_epoch(run, level):
        accuracies = enumerate(run["history"]["validation_accuracy"], start=1)
        return next((str(epoch) for epoch, accuracy in accuracies if accuracy >= level), "never")

    for experiment, title, dataset, level in (
        ("pooling", "Shortened", "mnist", 0.99),
        ("pooling", "Shortened", "fashion-mnist", 0.90),
        ("early_training", "Original start", "mnist", 0.90),
        ("full_schedule", "Full schedule", "mnist", 0.99),
    ):
        row = {"Training": title, "Data set": dataset, "Level": f"{level:.0%}"}
        for pooling in POOLINGS:
            runs = select_runs(records, experiment, dataset=dataset, pooling=pooling)
            row[pooling.capitalize()] = ", ".join(find_first_epoch(run, level) for run in runs)
        yield row


def format_accuracy(records):
    for model, name in MODELS.items():
        for dataset, script, paper in zip(CMATERDB, SCRIPTS, PAPER_ACCURACIES[name], strict=True):
            row = {"Model": name, "Data set": script}
            for loss, label in LOSSES.items():
                runs = select_runs(records, "objectives", dataset=dataset, model=model, loss=loss)
                row[label] = " / ".join(
                    format_percent(summarize(runs)[x]) for x in ("mean", "strong")
                )
            row["Paper: averaged"] = f"{paper[0]:.2f}"
            yield row | {"Paper: GuideBP": f"{paper[1]:.2f} / {paper[2]:.2f}"}


def format_paired_cells(runs, baseline):
    """Returns the mean difference, and the count of pairs that McNemar's test separates."""
    summary = summarize(runs, baseline)
    signs = [
        np.sign(run["test_accuracy"] - paired_run["test_accuracy"])
        for run, paired_run, p in zip(runs, baseline, summary["mcnemar"], strict=True)
        if p < 0.05
    ]
    counts = f"{signs.count(1)} / {signs.count(-1)}"
    return {
        "Difference [95% CI]": format_difference(summary),
        "Pairs of 9 better / worse at p < 0.05": counts,
    }


def format_objectives(records):
    for model, name in MODELS.items():
        by_loss = {x: select_runs(records, "objectives", model=model, loss=x) for x in LOSSES}
        for loss, runs in by_loss.items():
            row, summary = {"Model": name, "Objective": LOSSES[loss]}, summarize(runs)
            row["Accuracy (%)"] = format_percent(summary["mean"])
            row["Worst branch (%)"] = format_percent(summary["worst_branch"])
            row["Difference [95% CI]"] = "baseline"
            yield (
                row if loss == "averaged" else row | format_paired_cells(runs, by_loss["averaged"])
            )


def format_combined(records):
    for model, name in MODELS.items():
        if ordinal := select_runs(records, "combined", model=model):
            standard = select_runs(records, "objectives", model=model, loss="default")
            groups = {"Max pooling (%)": standard, "Ordinal pooling (%)": ordinal}
            cells = {k: format_percent(summarize(runs)["accuracy"]) for k, runs in groups.items()}
            yield {"Model": name} | cells | format_paired_cells(ordinal, standard)


def format_cpu(records):
    for run in select_runs(records, "cpu"):
        row = {"Model": run["settings"]["model"], "Data set": run["dataset"]["name"]}
        row["Test accuracy (%)"] = format_percent(run["test_accuracy"])
        yield row | {"Kernel": run["kernel"] or "no ordinal pooling"}


def create_figures(records):
    poolings = compare_poolings("pooling", records).curves()
    for name, title in (("early_training", "original start"), ("full_schedule", "full schedule")):
        (poolings[f"mnist, validation, {title}"],) = (
            compare_poolings(name, records).curves().values()
        )
    objectives = {f"{name}, bangla, training": {} for name in MODELS.values()}
    for model, curves in zip(MODELS, objectives.values(), strict=True):
        for loss, label in LOSSES.items():
            runs = select_runs(records, "objectives", dataset=CMATERDB[0], model=model, loss=loss)
            curves[label] = [run["history"]["accuracy"] for run in runs]
    after = select_runs(records, "full_schedule", pooling="ordinal")[0]["rank_weights"]
    before = {name: np.array(initializers.Ordinal()(np.shape(w))) for name, w in after.items()}
    return {
        "pooling_curves": plots.learning_curves(poolings, columns=2),
        "objective_curves": plots.learning_curves(objectives, columns=2),
        "rank_weights": plots.weight_heatmaps(before, after),
    }


TABLES = {x: partial(format_poolings, x) for x in ("pooling", "full_schedule", "early_training")}
TABLES |= {"convergence": format_convergence, "accuracy": format_accuracy, "cpu": format_cpu}
TABLES |= {"objectives": format_objectives, "combined": format_combined}
STUDIES = [
    Study("papers", CASES, measure_accuracy, TABLES, is_timing=False, create_figures=create_figures)
]
