"""The experiments' figures. Each function returns a matplotlib `Figure` and opens no window."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

Curves = Mapping[str, Sequence[Sequence[float]]]
MAX_LABELLED_CLASSES = 15


def weight_heatmaps(before: Mapping[str, ArrayLike], after: Mapping[str, ArrayLike]) -> Figure:
    """Draws ordinal pooling weights before and after training, and their difference.

    Args:
        before: Layer name to starting effective weights, `(channels, K)`.
        after: The same layers' trained weights.

    Example:
        ```python
        before, after = [[0.6, 0.25, 0.1, 0.05]], [[0.9, 0.3, 0.1, 0.0]]
        weight_heatmaps({"pool": before}, {"pool": after}).savefig("weights.png")
        ```
    """
    if not before or set(before) != set(after):
        raise ValueError(
            "`before` and `after` must name the same layers, at least one. "
            f"Received: {list(before)} and {list(after)}"
        )
    figure = Figure(figsize=(14, 0.4 + 1.9 * len(before)), layout="constrained")
    for row, name in zip(figure.subplots(len(before), 3, squeeze=False), before, strict=True):
        pair = np.array([before[name], after[name]], "float64")
        _, channels, ranks = pair.shape
        change = pair[1] - pair[0]
        limit = np.nanmax(np.abs(change)) or 1.0
        scale = {"vmin": min(np.nanmin(pair), 0), "vmax": np.nanmax(pair)}
        panels = {
            "before training": (pair[0], scale),
            "after training": (pair[1], scale),
            "difference": (change, {"vmin": -limit, "vmax": limit, "cmap": "RdBu_r"}),
        }
        for axes, (title, (weights, colours)) in zip(row, panels.items(), strict=True):
            extent = (-0.5, channels - 0.5, ranks + 0.5, 0.5)
            axes.imshow(weights.T, aspect="auto", extent=extent, **colours)
            axes.set_title(f"{name}, {title}", parse_math=False, fontsize="medium")
            axes.set_xlabel("channel")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        row[0].set_ylabel("rank (1 = largest)")
        figure.colorbar(row[1].images[0], ax=row[1], label="weight", pad=0.02)
        figure.colorbar(row[2].images[0], ax=row[2], label="after − before", pad=0.02)
    return figure


def confusion_matrix(counts: ArrayLike, class_names: Sequence[str]) -> Figure:
    """Draws how each class was classified, coloured by the fraction of its samples.

    Args:
        counts: `(true class, predicted class)`, as in a run's results.
        class_names: In the order of the rows.
    """
    counts = np.asarray(counts)
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure = Figure(figsize=(6.5, 5.5), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted class", ylabel="true class")
    image = axes.imshow(fractions, vmin=0, vmax=1, cmap="Blues")
    figure.colorbar(image, label="fraction of the true class")
    if len(counts) <= MAX_LABELLED_CLASSES:
        indices, names = range(len(counts)), [name[:20] for name in class_names]
        axes.set_xticks(indices, names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(indices, names, parse_math=False)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.6 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, size="small")
    return figure


def learning_curves(panels: Mapping[str, Curves], columns: int = 3) -> Figure:
    """Draws error against epoch: the mean over seeds, in a band from the lowest to the highest.

    Args:
        panels: Panel title to curve label to accuracies as fractions, `(seeds, epochs)`.
        columns: The maximum number of panels side by side.

    Example:
        ```python
        learning_curves({"digits": {"max": [[0.8, 0.9]], "ordinal": [[0.85, 0.92]]}})
        ```
    """
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(1 + 4.2 * columns, 3.4 * rows), layout="constrained")
    for position, (title, curves) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, position)
        lowest, highest = np.inf, 0.0
        for label, accuracies in curves.items():
            errors = 100 * (1 - np.array(accuracies, "float64"))
            epochs = np.arange(1, errors.shape[1] + 1)
            marker = "." if len(epochs) <= 30 else None
            (line,) = axes.plot(epochs, errors.mean(0), label=label, marker=marker, linewidth=1.2)
            axes.fill_between(
                epochs, errors.min(0), errors.max(0), color=line.get_color(), alpha=0.15, lw=0
            )
            lowest, highest = min(lowest, errors.min()), max(highest, errors.max())
        if highest > 10 * lowest:
            # Linear below 1%, because an error can reach zero.
            axes.set_yscale("symlog", linthresh=1, linscale=0.7)
            axes.set_yticks([0, 0.5, 1, 2, 5, 10, 20, 50, 100])
            axes.set_ylim(0.8 * lowest, 1.1 * highest)
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set_title(title, parse_math=False, fontsize="medium")
        axes.set(xlabel="epoch", ylabel="error (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        for text in axes.legend(fontsize="small").get_texts():
            text.set_parse_math(False)
    return figure
