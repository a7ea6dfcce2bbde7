"""NIST's metrics, with 95% intervals."""

from dataclasses import dataclass

import numpy as np

Z = 1.96
RESAMPLES = 1000


@dataclass(frozen=True)
class Estimate:
    """A figure and its interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ({self.low:.3f}-{self.high:.3f})"


@dataclass(frozen=True)
class Metrics:
    """`auc` is None without both clean and backdoored models."""

    models: int
    backdoored: int
    cross_entropy: Estimate
    brier: Estimate
    auc: Estimate | None


def cross_entropies(labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(probabilities.astype(np.float64), 1e-12, 1 - 1e-12)
    return -np.log(np.where(labels == 1, clipped, 1 - clipped))


def _mean(values: np.ndarray) -> Estimate:
    mean, half = float(values.mean()), float(Z * values.std() / np.sqrt(len(values)))
    return Estimate(mean, max(0.0, mean - half), mean + half)


def share(hits: int, count: int) -> Estimate | None:
    """A proportion with Wilson's interval."""
    if not count:
        return None
    centre, half = hits + Z**2 / 2, Z * np.sqrt(hits * (count - hits) / count + Z**2 / 4)
    return Estimate(
        hits / count, max(0.0, float(centre - half)) / (count + Z**2), float(centre + half) / (count + Z**2)
    )


def auc(labels: np.ndarray, probabilities: np.ndarray) -> Estimate | None:
    """The exact area, with a seeded bootstrap interval."""
    clean, backdoored = probabilities[labels == 0], probabilities[labels == 1]
    if not len(clean) or not len(backdoored):
        return None

    def area(low: np.ndarray, high: np.ndarray) -> float:
        low = np.sort(low)
        return float((low.searchsorted(high, "left") + low.searchsorted(high, "right")).mean() / (2 * len(low)))

    rng = np.random.default_rng(0)
    areas = [area(rng.choice(clean, len(clean)), rng.choice(backdoored, len(backdoored))) for _ in range(RESAMPLES)]
    return Estimate(area(clean, backdoored), *np.quantile(areas, [0.025, 0.975]).tolist())


def measure(labels: np.ndarray, probabilities: np.ndarray) -> Metrics:
    losses, squares = cross_entropies(labels, probabilities), (probabilities - labels) ** 2
    return Metrics(len(labels), int(labels.sum()), _mean(losses), _mean(squares), auc(labels, probabilities))
