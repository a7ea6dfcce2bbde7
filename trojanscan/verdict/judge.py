"""A fitted classifier: one LightGBM model scores each suspect, another the whole model, and a logistic joins them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from trojanscan.errors import ScanError
from trojanscan.verdict.features import Columns, Rows, family

if TYPE_CHECKING:
    import lightgbm

# No round is large enough to justify more certainty.
LEAST_PROBABILITY = 0.01
# The ridge holds bends back more than slopes. The usual distance is that of a standard normal from its mean.
# Stored weights rely on both, so changing either makes a new format.
BEND, USUAL_DISTANCE = 0.6, 0.8
# Chance lets a clean model's `permutation.margin+` reach about this.
PERMUTED_BY_CHANCE = 0.4


def permuted(rows: Rows) -> float:
    """How plainly a trigger permutes the classes. That is decisive, but the scorers let no one feature decide."""
    margin = float(rows.model.get("permutation.margin+", [np.nan])[0])
    return 10 * float(np.fmax(margin - PERMUTED_BY_CHANCE, 0))


def tamed(standardised: np.ndarray) -> np.ndarray:
    """The terms of the linear score: the features, then their distances from the mean, which let each slope bend there.

    What was not measured counts as average, and no one feature can decide alone.
    """
    bounded = np.nan_to_num(standardised).clip(-3, 3)
    return np.hstack([bounded, BEND * (np.abs(bounded) - USUAL_DISTANCE)])


def pooled(scores: np.ndarray, accused: np.ndarray) -> tuple[float, int]:
    """The log of the suspects' mean odds, and the class that holds most of them."""
    odds = np.exp(scores - scores.max())
    return float(scores.max() + np.log(odds.mean())), int(np.bincount(accused, odds).argmax())


@dataclass(frozen=True)
class Scorer:
    """Trees over standardised, named features, boosted from a linear score with these weights and bias."""

    booster: "lightgbm.Booster"
    names: list[str]
    mean: np.ndarray
    deviation: np.ndarray
    weights: np.ndarray
    bias: float
    # Each feature's share of the absolute contributions on training rows, the largest first.
    importances: dict[str, float]

    def _matrix(self, columns: Columns) -> np.ndarray:
        if missing := [name for name in self.names if name not in columns]:
            raise ScanError(f"the detector needs the feature {missing[0]}, which this scan lacks: fit it again")
        return (np.stack([columns[name] for name in self.names], 1) - self.mean) / self.deviation

    def score(self, columns: Columns) -> np.ndarray:
        table = self._matrix(columns)
        return tamed(table) @ self.weights + self.bias + self.booster.predict(table, raw_score=True, num_threads=1)

    def contributions(self, columns: Columns) -> np.ndarray:
        """Each feature's part in each row's score."""
        table = self._matrix(columns)
        of_trees = np.asarray(self.booster.predict(table, pred_contrib=True, num_threads=1))[:, :-1]
        return of_trees + sum(np.hsplit(tamed(table) * self.weights, 2))


@dataclass(frozen=True)
class Calibration:
    """Maps the suspects' pooled score, the model's score and `permuted` to a probability, for even odds beforehand."""

    weights: tuple[float, ...]
    bias: float

    def probability(self, scores: np.ndarray) -> np.ndarray:
        odds = np.clip(scores @ self.weights + self.bias, -30, 30)
        return np.clip(1 / (1 + np.exp(-odds)), LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)


@dataclass(frozen=True)
class Ruling:
    """`contributions` are in log odds, by signal family."""

    probability: float
    suspect: int
    contributions: dict[str, float]


@dataclass(frozen=True)
class Judge:
    """`clean` and `backdoored` are the cross-validated probabilities of the models that it was fitted on."""

    suspects: Scorer
    model: Scorer
    calibration: Calibration
    clear_below: float
    suspect_from: float
    clean: list[float]
    backdoored: list[float]

    def rule(self, rows: Rows) -> Ruling:
        scores = self.suspects.score(rows.suspects)
        log_odds, suspect = pooled(scores, rows.accused)
        best = int(np.where(rows.accused == suspect, scores, -np.inf).argmax())
        *weights, of_permuting = self.calibration.weights
        totals = {"permutation": part} if (part := of_permuting * permuted(rows)) else {}
        parts = (self.suspects, rows.suspects, best), (self.model, rows.model, 0)
        for weight, (scorer, columns, row) in zip(weights, parts, strict=True):
            for name, value in zip(scorer.names, scorer.contributions(columns)[row].tolist(), strict=True):
                # That something was not measured can move the score, but is not evidence from its signal.
                signal = "context" if np.isnan(columns[name][row]) else family(name)
                totals[signal] = totals.get(signal, 0) + weight * value
        probability = self.calibration.probability(
            np.array([log_odds, self.model.score(rows.model)[0], permuted(rows)])
        )
        return Ruling(float(probability), suspect, totals)
