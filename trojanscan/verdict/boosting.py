"""Fits one scorer on bags of rows. A backdoored model's bag has a guilty row, but nobody says which one it is."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import lightgbm
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from trojanscan.settings import Settings
from trojanscan.verdict.features import Columns
from trojanscan.verdict.judge import Scorer, tamed

# The trees see only the rows of a bag that the linear score finds likeliest, since the others weigh next to nothing.
ROWS_FOR_TREES = 8
# The log odds by which a bag should be on its right side. Without this only the few doubtful models would teach, and
# the fit would follow their accidents. Scores are too bold as a result, which calibration undoes.
MARGIN = 5.0


class Bag(NamedTuple):
    """One scan's rows, and which of them may be the guilty one: none, if the model is clean."""

    columns: Columns
    may_be_guilty: np.ndarray


@dataclass(frozen=True)
class _Loss:
    """A bag's odds are the mean of its rows'. Those that may be guilty should add up to much, and the rest to little.

    Rows have the number of their bag and the log of its size.
    """

    bag: np.ndarray
    log_size: np.ndarray
    may_be_guilty: np.ndarray

    def __call__(self, scores: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The loss, and its slope and a bound on its curvature along each row's score."""
        odds, side = np.exp(np.clip(scores - self.log_size, -80, 80), dtype=float), 2 * self.bag + self.may_be_guilty
        total, sign = np.bincount(side, odds)[side], np.where(self.may_be_guilty, 1, -1)
        share, shortfall = odds / total, MARGIN - sign * np.log(total)
        pull = share * expit(shortfall)
        return share @ np.logaddexp(0, shortfall), -sign * pull, pull

    def likeliest(self, scores: np.ndarray) -> np.ndarray:
        """The rows for the trees: each bag's best, and the best of those that may be guilty."""

        def rank(values: np.ndarray) -> np.ndarray:
            return np.lexsort((-values, self.bag)).argsort() - np.searchsorted(self.bag, self.bag)

        best_guilty = rank(np.where(self.may_be_guilty, scores, -np.inf)) == 0
        return np.flatnonzero((rank(scores) < ROWS_FOR_TREES) | (best_guilty & self.may_be_guilty))

    def repeated(self, rows: np.ndarray, copies: int) -> "_Loss":
        bags = self.bag[rows] + (self.bag[-1] + 1) * np.arange(copies)[:, None]
        return _Loss(bags.ravel(), np.tile(self.log_size[rows], copies), np.tile(self.may_be_guilty[rows], copies))


def stack(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _ridge(table: np.ndarray, loss: _Loss, penalty: float) -> tuple[np.ndarray, float]:
    def penalised(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = point[:-1], point[-1]
        value, slope, _ = loss(table @ weights.astype(table.dtype) + bias)
        slopes = np.append(slope.astype(table.dtype) @ table + penalty * weights, slope.sum())
        return value + penalty / 2 * weights @ weights, slopes

    best = minimize(penalised, np.zeros(table.shape[1] + 1), jac=True, method="L-BFGS-B", options={"maxiter": 80}).x
    return best[:-1], float(best[-1])


def fit_scorer(bags: Sequence[Bag], scans_a_model: float, settings: Settings) -> Scorer:
    columns, sizes = stack([bag.columns for bag in bags]), np.array([len(bag.may_be_guilty) for bag in bags])
    may_be_guilty = np.concatenate([bag.may_be_guilty for bag in bags])
    loss = _Loss(np.arange(len(bags)).repeat(sizes), np.log(sizes).repeat(sizes), may_be_guilty)
    table = np.stack(list(columns.values()), 1).astype(np.float32)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # columns that were never measured
        mean, deviation = np.nan_to_num(np.nanmean(table, 0)), np.nan_to_num(np.nanstd(table, 0))
    deviation[deviation < 1e-6] = 1
    table = (table - mean) / deviation
    # Trees alone waste a small round on finding out that many weak signs add up, so they start from a ridge fit.
    terms = tamed(table)
    weights, bias = _ridge(terms, loss, settings.ridge * scans_a_model)

    kept, copies = loss.likeliest(terms @ weights), 1 + settings.augmentation_copies
    noise = np.random.default_rng(settings.seed).standard_normal((copies, len(kept), table.shape[1]), np.float32)
    noise[0] = 0
    table = (table[kept] + settings.augmentation_noise * noise).reshape(-1, table.shape[1])
    augmented = loss.repeated(kept, copies)
    parameters = {
        "objective": lambda scores, _: augmented(scores)[1:],
        "learning_rate": settings.learning_rate,
        "max_depth": settings.max_depth,
        "lambda_l1": settings.lambda_l1,
        "lambda_l2": settings.lambda_l2,
        "min_gain_to_split": settings.min_gain_to_split,
        "min_data_in_leaf": max(
            2, min(int(3 * copies * (scans_a_model * len(kept) / len(bags)) ** 0.5), len(table) // 6)
        ),
        "monotone_constraints": [{"+": 1, "-": -1}.get(name[-1], 0) for name in columns],
        "feature_fraction": 0.2,
        "extra_trees": True,
        "max_bin": 31,
        "seed": settings.seed,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 1,
        "verbose": -1,
    }
    start = tamed(table) @ weights + bias
    data = lightgbm.Dataset(table, init_score=start, params={"bin_construct_sample_cnt": 10_000})
    booster = lightgbm.train(parameters, data, settings.trees)
    scorer = Scorer(booster, list(columns), mean.astype(float), deviation.astype(float), weights, bias, {})
    some = kept[:: 1 + len(kept) // 300]
    parts = np.abs(scorer.contributions({name: column[some] for name, column in columns.items()})).sum(0)
    shares = parts / max(parts.sum(), 1e-30)
    return replace(scorer, importances={scorer.names[i]: round(float(shares[i]), 5) for i in np.argsort(-shares)})
