"""Deterministic stratified hold-outs and folds that keep groups together."""

import math

import numpy as np
from scipy.sparse import coo_array, csgraph


def draw_hold_out(
    labels: np.ndarray, fraction: float, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices to keep and to hold out: `fraction` of each class, but never all of it.

    With `groups`, whole groups are drawn, and those of mixed classes form one more stratum.
    Stored runs resume on this draw, so it must not change.
    """
    strata = get_strata(labels)
    if groups is not None:
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
        group_strata = strata[first]
        group_strata[group[strata != group_strata[group]]] = -1
        held = np.isin(group, draw_hold_out(group_strata, fraction)[1])
    else:
        order = np.random.default_rng(0).permutation(len(strata))
        held = np.zeros(len(strata), bool)
        for stratum in np.unique(strata):
            members = order[strata[order] == stratum]
            held[members[: min(math.ceil(fraction * len(members)), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def draw_cluster_hold_out(
    labels: np.ndarray, fraction: float, clusters: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`draw_hold_out` by cluster. A class that only mixed clusters contain keeps one of them."""
    strata = get_strata(labels)
    held = np.isin(np.arange(len(strata)), draw_hold_out(strata, fraction, clusters)[1])
    for stratum in np.setdiff1d(strata, strata[~held]):
        held[clusters == clusters[np.argmax(strata == stratum)]] = False
    return np.flatnonzero(~held), np.flatnonzero(held)


def assign_folds(labels: np.ndarray, clusters: np.ndarray, fold_count: int) -> np.ndarray:
    """Returns each sample's fold index.

    Each cluster, largest first, joins the fold with the smallest fraction of its classes. Unlike
    scikit-learn's `StratifiedGroupKFold`, the result does not depend on a library version.
    """
    strata = get_strata(labels)
    counts = coo_array((np.ones(len(strata)), (clusters, strata))).tocsr()
    weights, sizes = 1 / np.bincount(strata) ** 2, np.bincount(clusters)
    order = np.random.default_rng(0).permutation(len(sizes))
    fold_counts, fold_sizes = np.zeros((fold_count, len(weights))), np.zeros(fold_count)
    folds = np.empty(len(sizes), "int64")
    for cluster in order[np.argsort(-sizes[order], kind="stable")]:
        entries = slice(*counts.indptr[cluster : cluster + 2])
        classes, added = counts.indices[entries], counts.data[entries]
        costs = (fold_counts[:, classes] * added * weights[classes]).sum(1)
        folds[cluster] = fold = np.lexsort((fold_sizes, costs))[0]
        fold_counts[fold, classes] += added
        fold_sizes[fold] += sizes[cluster]
    return folds[clusters]


def find_clusters(digests: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """Numbers the connected components of samples that are identical or share a group."""
    _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
    nodes = np.arange(len(digests)) if groups is None else np.unique(groups, return_inverse=True)[1]
    edges = coo_array((np.ones(len(nodes)), (nodes, nodes[first[inverse]])), (nodes.max() + 1,) * 2)
    return csgraph.connected_components(edges, directed=False)[1][nodes]


def get_strata(labels: np.ndarray) -> np.ndarray:
    """Numbers the classes from 0. A multi-label sample is stratified by its rarest label."""
    if labels.ndim == 2:
        by_frequency = labels[:, np.argsort(labels.sum(0), kind="stable")]
        labels = np.where(labels.any(1), by_frequency.argmax(1), -1)
    return np.unique(labels, return_inverse=True)[1]
