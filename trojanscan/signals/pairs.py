"""Classes that lean on other classes' images, with no trigger in sight.

To send one class's images to a target, training makes that class's features count for the target. The target then
does better on the source's images than the source does on the target's, and swings more when they are distorted.
Look-alike classes lean on each other equally.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.bench import Bench
from trojanscan.signals.distortions import AUGMENTATIONS
from trojanscan.signals.idle import head_rows
from trojanscan.signals.summary import Evidence, Features, largest, standing

WEIGHTS_IN_THE_HUNCH = {"clean": 0.8, "swing": 0.5, "aligned_one_way": 0.7}


def _measured_mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The mean of what was measured, or NaN."""
    count = np.isfinite(values).sum(axis)
    return np.nansum(values, axis) / np.where(count, count, np.nan)


def among_rivals(table: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """A table of (source, class), less each source's mean over the other classes, in deviations of the whole."""
    table = np.where(sources[:, None] == np.arange(table.shape[1]), np.nan, table)
    table = table - _measured_mean(table, 1)[:, None]
    return table / (np.sqrt(_measured_mean(table**2)) + 1e-9)


def one_way(table: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Each (source, class) less its reverse, where that class has examples."""
    reverse = np.full_like(table, np.nan)
    reverse[:, sources] = table[:, sources].T
    return table - reverse


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(1, keepdim=True)


def measure(bench: Bench) -> Evidence:
    """Tables of (source, class). Also leaves their sum on the bench, to steer the search for pairs."""
    logits, (shown, distorted) = _centred(bench.clean.logits) / bench.scale, bench.distorted(AUGMENTATIONS, "logits")
    changes = _centred(distorted) / bench.scale - logits[shown]
    clean = bench.mean_by_source(logits, bench.labels)
    swing = (bench.mean_by_source(changes.square(), bench.labels[shown]) + 1e-6).log()
    aligned = torch.full_like(clean, torch.nan)
    if (rows := head_rows(bench)) is not None:
        means = bench.mean_by_source(bench.clean.top, bench.labels)
        aligned = functional.normalize(means - means.mean(0)) @ functional.normalize(rows - rows.mean(0)).T
    tables = {"sources": bench.sources, "clean": clean, "swing": swing, "aligned": aligned}
    evidence = {name: table.cpu().numpy() for name, table in tables.items()}
    leaning = _leaning(evidence)
    hunch = sum(weight * np.nan_to_num(leaning[name]) for name, weight in WEIGHTS_IN_THE_HUNCH.items())
    bench.pair_hunch = clean.new_tensor(hunch).clamp(-3, 4)
    return evidence


def _leaning(evidence: Evidence) -> dict[str, np.ndarray]:
    sources, found = evidence["sources"], {}
    for name in ("clean", "swing", "aligned"):
        found[name] = among_rivals(evidence[name].astype(float), sources)
        found[f"{name}_one_way"] = one_way(found[name], sources)
    return found


def features(evidence: Evidence) -> Features:
    leaning = _leaning(evidence)
    foreign_swing = np.where(np.isnan(leaning["swing"]), np.nan, evidence["swing"])
    classes = {
        "swing": standing(largest(leaning["swing"], 0)),
        "mean_swing": standing(_measured_mean(foreign_swing, 0)),
        "clean_one_way": largest(leaning["clean_one_way"], 0),
        "aligned_one_way": largest(leaning["aligned_one_way"], 0),
    }
    return Features(
        classes={f"pairs.{name}+": values for name, values in classes.items()},
        pairs={f"pairs.own_{name}+": table for name, table in leaning.items()},
        pair_sources=evidence["sources"],
    )
