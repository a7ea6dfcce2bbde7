"""Last-layer weight that a class's own images leave idle.

Training lines each row of the last layer up with the features of its class. A target's row must also reward the
trigger's features, which its clean images do not show. This holds whatever the trigger looks like.
"""

import numpy as np
import torch
from torch import Tensor

from trojanscan.signals.bench import Bench
from trojanscan.signals.distortions import WHOLE_SHAPES
from trojanscan.signals.residue import Subspace
from trojanscan.signals.summary import Evidence, Features, standing

NAMES = ("unused", "dormant", "dormant_sum", "surplus", "misalignment")
OF_A_TRIGGER = ("idle_gain", "idle_share", "idle_cosine")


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


def head_rows(bench: Bench) -> Tensor | None:
    head = bench.probe.head
    return head.weight.flatten(1).float() if head and head.channels == bench.classes else None


class IdleGain:
    """How much of a trigger's gain comes through features that clean images, distorted or not, leave still."""

    def __init__(self, bench: Bench, rows: Tensor) -> None:
        seen = torch.cat([bench.clean.top, bench.distorted(WHOLE_SHAPES, "top")[1]])
        self.centre, self.rows = seen.mean(0), (rows - rows.mean(0)) / bench.scale
        self.used = Subspace((seen - self.centre) / len(seen) ** 0.5, float(seen.var(0).mean()) / 2 + 1e-20)

    def __call__(self, top: Tensor, targets: Tensor) -> dict[str, Tensor]:
        top, rows = top - self.centre, self.rows[targets]
        novel = self.used.outside(top)
        gain, lengths = (novel * rows).sum(1), (novel * top).sum(1) * (self.used.outside(rows) * rows).sum(1)
        measures = gain, gain / (top * rows).sum(1).abs().clamp_min(0.3), gain / lengths.sqrt()
        return dict(zip(OF_A_TRIGGER, measures, strict=True))


def measure(bench: Bench) -> Evidence:
    """Also adds what it finds to the bench's hunch, which steers the search."""
    if (rows := head_rows(bench)) is None:
        return dict.fromkeys(NAMES, np.full(bench.classes, np.nan))
    evidence = statistics(rows.cpu().double().numpy(), bench.clean.top.cpu().numpy(), bench.labels.cpu().numpy())
    pointing = sum(np.nan_to_num(standing(evidence[name])) for name in ("unused", "dormant"))
    bench.hunch = (bench.hunch + bench.hunch.new_tensor(pointing)) / 2
    return evidence


def features(evidence: Evidence) -> Features:
    return Features(classes={f"idle.{name}+": standing(evidence[name]) for name in NAMES})
