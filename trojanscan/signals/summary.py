"""What signals hand to the judge, and the ways in which they compare a model's classes."""

from dataclasses import dataclass, field

import numpy as np

Evidence = dict[str, np.ndarray]
# Budgets below this many passes are a large model's. They go to fewer searches and have a calibration of their own.
SHORT_BELOW = 6000


@dataclass
class Features:
    """Named numbers for the model, each class, each (source, class) and each trigger found. NaN means not measured.

    A name starts with its signal family. It ends in `+` when more can only mean more suspect, in `-` for the reverse.
    """

    model: dict[str, float] = field(default_factory=dict)
    classes: dict[str, np.ndarray] = field(default_factory=dict)
    triggers: dict[str, np.ndarray] = field(default_factory=dict)
    trigger_sources: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    trigger_targets: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    pairs: dict[str, np.ndarray] = field(default_factory=dict)
    pair_sources: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def of_pairs(self, sources: np.ndarray, targets: np.ndarray) -> dict[str, np.ndarray]:
        """What `pairs` holds for triggers from one source. It says nothing of those from every source."""
        known, rows = np.isin(sources, self.pair_sources), self.pair_sources.searchsorted(sources)
        return {name: np.where(known, table[rows, targets], np.nan) for name, table in self.pairs.items()}


def standing(values: np.ndarray) -> np.ndarray:
    """How far each class lies above the median of the others, in their mean deviations, on a compressed scale."""
    known = np.isfinite(values)
    if known.sum() < 3:
        return np.full(len(values), np.nan)
    gaps = values - np.median(values[known])
    total = np.abs(gaps[known]).sum()
    spread = (total - np.abs(gaps)) / (known.sum() - 1) + 0.1 * total / known.sum()
    return np.arcsinh(gaps / (spread + 1e-9))


def ahead(values: np.ndarray) -> np.ndarray:
    """Each class less the best of the others."""
    known = np.sort(values[np.isfinite(values)])
    if len(known) < 2:
        return np.full(len(values), np.nan)
    return values - np.where(values == known[-1], known[-2], known[-1])


def largest(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The maximum of what was measured."""
    return np.fmax.reduce(values, axis)


def mean_and_outliers(vectors: np.ndarray, count: int = 4) -> np.ndarray:
    """The mean of the rows, then the rows farthest from it by Mahalanobis distance, the farthest first.

    Positions can be as few as the statistics, so the covariance is shrunk a tenth of the way to its diagonal.
    """
    vectors = vectors[np.isfinite(vectors).all(1)].astype(float)
    if not len(vectors):
        return np.full((1 + count, vectors.shape[1]), np.nan)
    scaled = (vectors - vectors.mean(0)) / np.maximum(vectors.std(0), 1e-9)
    covariance = 0.9 * scaled.T @ scaled / len(scaled) + 0.1 * np.eye(scaled.shape[1])
    distances = (scaled * np.linalg.solve(covariance, scaled.T).T).sum(1)
    return np.vstack([vectors.mean(0), vectors[np.resize(np.argsort(-distances, kind="stable"), count)]])
