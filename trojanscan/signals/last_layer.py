"""Trojan Signatures (Fields et al., 2021): the target's row of the last layer has an outlying mean."""

import functools

import numpy as np

from trojanscan.signals.summary import Evidence, Features, ahead, standing

# The masking attack leaves weights within this many deviations of one another, and within one below zero.
CLUSTER_WIDTH = 0.1


def dixon_q(means: np.ndarray) -> float | None:
    """The gap between the two largest over the range. It needs three classes that differ."""
    if len(means) < 3 or not np.ptp(means) > 0:
        return None
    ordered = np.sort(means)
    return float((ordered[-1] - ordered[-2]) / np.ptp(means))


@functools.lru_cache(maxsize=64)
def q_tail(q: float, classes: int) -> float:
    """The one-sided chance of a larger Q among normal row means.

    Given the smallest and the largest, every other must fall short of the gap; this integrates over those two.
    """
    from scipy.special import ndtr

    step = 0.04
    low, span = np.arange(-7, 5, step)[:, None], np.arange(step / 2, 14, step)
    density = np.exp(-(low**2 + (low + span) ** 2) / 2) / (2 * np.pi)
    between = (ndtr(low + (1 - q) * span) - ndtr(low)) ** (classes - 2)
    return min(1.0, float(classes * (classes - 1) * (density * between).sum() * step**2))


def negative_cluster(head: np.ndarray) -> np.ndarray:
    """For each row, the largest share of its weights in one narrow band just below zero."""
    edges = head.std() * np.arange(-1, CLUSTER_WIDTH / 4, CLUSTER_WIDTH / 2)
    below = np.stack([(head < edge).mean(1) for edge in edges])
    return (below[2:] - below[:-2]).max(0)


def measure_head(head: np.ndarray) -> Evidence:
    """Statistics of each row. Adding one vector to every row changes no prediction, so most ignore it."""
    centred = head - head.mean(0)
    centred = centred / max(float(centred.std()), 1e-30)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-30)
    rivals = unit[np.argsort(unit.sum(1))[:: 1 + len(unit) // 256]]
    likeness = np.sort(unit @ rivals.T, 1)
    return {
        "mean": head.mean(1),
        "cluster": negative_cluster(head),
        "norm": centred.std(1),
        "peak": centred.max(1),
        "skew": (centred**3).mean(1),
        "wins": np.bincount(centred.argmax(0), minlength=len(head)) / head.shape[1],
        "negative": np.minimum(centred, 0).mean(1),
        "nearest": likeness[:, max(-2, -len(rivals))],
    }


def features(evidence: Evidence) -> Features:
    means = evidence["mean"].astype(float)
    q = dixon_q(means)
    tail = np.nan if q is None else -np.log10(max(q_tail(q, len(means)), 1e-12))
    found = Features({"q.q+": np.nan if q is None else q, "q.surprise+": tail})
    found.classes["q.mean+"] = standing(means)
    found.classes["q.gap+"] = ahead(means) / np.ptp(means) if q is not None else np.full(len(means), np.nan)
    found.classes["q.surprise_of_class+"] = np.where(means == means.max(), tail, 0 * tail)
    for name in ("cluster", "norm", "peak", "skew", "wins", "negative", "nearest"):
        found.classes[f"weights.{name}"] = standing(evidence[name].astype(float))
    return found
