"""Last-layer weight that a class's own images leave idle.

Training lines each row of the last layer up with the features of its class. A target's row must also reward the
trigger's features, which its clean images do not show. This holds whatever the trigger looks like.
"""

import numpy as np

from trojanscan.signals.bench import Bench
from trojanscan.signals.summary import Evidence, Features, standing

NAMES = ("unused", "dormant", "dormant_sum", "surplus", "misalignment")


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def statistics(head: np.ndarray, inputs: np.ndarray, labels: np.ndarray) -> Evidence:
    """For each class, from the head's weights and its inputs on examples. Most need an example of the class."""
    head, spread = head - head.mean(0), inputs.std(0) + 0.1 * inputs.std(0).mean() + 1e-30
    rewarding, shown = np.maximum(head, 0), np.unique(labels)
    means = np.stack([inputs[labels == label].mean(0) for label in shown])
    means -= means.mean(0)
    of_shown = {
        "unused": np.linalg.norm(rewarding[shown] * (means < 0), axis=1),
        "surplus": ((_unit(head[shown]) - _unit(means)) ** 3).sum(1),
        "misalignment": -(_unit(head[shown] * spread) * _unit(means / spread)).sum(1),
    }
    evidence = {"dormant": (rewarding**2 / spread).sum(1), "dormant_sum": (head / spread).sum(1)}
    for name, values in of_shown.items():
        evidence[name] = np.full(len(head), np.nan)
        evidence[name][shown] = values
    return evidence


def measure(bench: Bench) -> Evidence:
    """Also adds what it finds to the bench's hunch, which steers the search."""
    if bench.head is None or bench.head.channels != bench.classes:
        return dict.fromkeys(NAMES, np.full(bench.classes, np.nan))
    pools = bench.fit, bench.check[~bench.copied]
    inputs = [bench.probe.inputs(pool.images, bench.head).cpu().numpy() for pool in pools if len(pool.images)]
    labels = np.concatenate([pool.labels.cpu().numpy() for pool in pools])
    evidence = statistics(bench.head.weight.flatten(1).cpu().double().numpy(), np.concatenate(inputs), labels)
    pointing = sum(np.nan_to_num(standing(evidence[name])) for name in ("unused", "dormant"))
    bench.hunch = (bench.hunch + bench.hunch.new_tensor(pointing)) / 2
    return evidence


def features(evidence: Evidence) -> Features:
    return Features(classes={f"idle.{name}+": standing(evidence[name]) for name in NAMES})
