"""The paper's equations for one sample, `(branches, classes)`, written literally in float64."""

import numpy as np


def log_softmax(logits):
    exponentials = np.exp(np.asarray(logits, "float64"))
    return np.log(exponentials / exponentials.sum(-1, keepdims=True))  # Eq. 1


def weakness(log_probs, label):
    target = np.eye(log_probs.shape[1])[label]
    return target + (-1) ** (1 - target) * log_probs / log_probs.sum(0)  # Eq. 2 and 5


def route(logits, label):
    log_probs = log_softmax(logits)
    return np.choose(weakness(log_probs, label).argmax(0), log_probs)  # Eq. 3


def strong(logits):
    log_probs = log_softmax(logits)
    pseudo_label = log_probs.max(0).argmax()  # Eq. 4
    return np.choose(weakness(log_probs, pseudo_label).argmin(0), log_probs)  # Eq. 6


def mean(logits):
    return log_softmax(logits).mean(0)  # Eq. 7


def loss(logits, target, routed=0, branch=0, ensemble=0):
    """`target` holds a weight for each class."""
    return -sum(
        weight * routed * log_softmax(route(logits, label))[label]
        + weight * branch * log_softmax(logits)[:, label].mean()
        + weight * ensemble * log_softmax(logits.mean(0))[label]
        for label, weight in enumerate(target)
        if weight
    )


def map_samples(function, logits, *labels):
    samples = logits.shape[:-2]
    results = [function(logits[i], *(part[i] for part in labels)) for i in np.ndindex(samples)]
    return np.reshape(results, samples + np.shape(results[0]))


def estimate_gradient(function, point, step=1e-5):
    point = np.asarray(point, "float64")
    offsets = step * np.eye(point.size).reshape(-1, *point.shape)
    gradient = [
        (function(point + offset) - function(point - offset)) / (2 * step) for offset in offsets
    ]
    return np.reshape(gradient, point.shape)


def expand_to_two_classes(logits):
    """A sigmoid is a softmax over a logit and 0. Returns `(labels, branches, 2)`."""
    return np.stack([np.zeros_like(logits.T), logits.T], -1)


def binary_loss(logits, target, routed=0, branch=0, ensemble=0):
    pairs = zip(expand_to_two_classes(logits), target, strict=True)
    return np.mean([loss(z, [1 - t, t], routed, branch, ensemble) for z, t in pairs])
