"""Fits judges and cross-validates them. Scaling, augmentation, tuning and calibration stay inside the training fold."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import lightgbm
import numpy as np
from sklearn.linear_model import LogisticRegression

from trojanscan.errors import ScanError
from trojanscan.rounds.metrics import cross_entropies
from trojanscan.settings import Settings
from trojanscan.verdict.features import CASES, Columns, Rows, rows_of
from trojanscan.verdict.judge import Calibration, Judge, Scorer, tamed
from trojanscan.verdict.table import Labelled

LEAST_OF_A_LABEL = 3
LEAST_TO_CALIBRATE = 30
# The share of clean models that may be suspected, and of backdoored ones that may be cleared.
ERROR_RATE = 0.05
ROWS_OF_A_SCAN = 16


@dataclass(frozen=True)
class Fitted:
    """A judge, and for each scan of its case the probability and the suspect from a fit that never saw its model."""

    judge: Judge
    settings: Settings
    scans: list[Labelled]
    probabilities: np.ndarray
    suspects: np.ndarray


def alternatives(settings: Settings) -> list[Settings]:
    """What `--automatic_configuration` chooses among."""
    grid = itertools.product((2, 4), ((0.0, 5.0), (2.0, 100.0)), (0.0, 2.0))
    return [
        settings,
        *(replace(settings, max_depth=d, lambda_l1=l1, lambda_l2=l2, min_gain_to_split=g) for d, (l1, l2), g in grid),
    ]


def stratified_folds(scans: Sequence[Labelled], settings: Settings) -> dict[str, int]:
    """A fold for each model, so that all its scans stay together."""
    folds: dict[str, int] = {}
    for label in (0, 1):
        models = sorted({scan.sha256 for scan in scans if scan.label == label})
        if len(models) < LEAST_OF_A_LABEL:
            kind = ("clean", "backdoored")[label]
            raise ScanError(f"fitting needs at least {LEAST_OF_A_LABEL} {kind} models, and {len(models)} could be used")
        order = np.random.default_rng(settings.seed).permutation(len(models))
        folds |= {models[index]: turn % settings.folds for turn, index in enumerate(order)}
    return folds


def architecture_folds(scans: Sequence[Labelled], settings: Settings) -> dict[str, int]:
    """Folds of whole architectures, so that each model is judged by a fit that never saw its kind."""
    names = sorted({str(scan.architecture) for scan in scans})
    return {scan.sha256: names.index(str(scan.architecture)) % settings.folds for scan in scans}


def _stack(parts: Sequence[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _boost(columns: Columns, labels: np.ndarray, rows_a_model: float, settings: Settings) -> Scorer:
    table = np.stack(list(columns.values()), 1).astype(np.float32)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # columns that were never measured
        mean, deviation = np.nan_to_num(np.nanmean(table, 0)), np.nan_to_num(np.nanstd(table, 0))
    deviation[deviation < 1e-6] = 1
    table = (table - mean) / deviation
    # Trees alone waste a small round on finding out that many weak signs add up, so they start from a ridge fit.
    weights, bias = np.zeros(table.shape[1]), 0.0
    if labels.any() and not labels.all():
        ridge = LogisticRegression(C=1 / (settings.ridge * rows_a_model), max_iter=300).fit(tamed(table), labels)
        weights, bias = ridge.coef_[0].astype(float), float(ridge.intercept_[0])
    copies = 1 + settings.augmentation_copies
    noise = np.random.default_rng(settings.seed).standard_normal((copies, *table.shape), np.float32)
    noise[0] = 0
    table = (table + settings.augmentation_noise * noise).reshape(-1, table.shape[1])
    parameters = {
        "objective": "binary",
        "learning_rate": settings.learning_rate,
        "max_depth": settings.max_depth,
        "lambda_l1": settings.lambda_l1,
        "lambda_l2": settings.lambda_l2,
        "min_gain_to_split": settings.min_gain_to_split,
        "min_data_in_leaf": max(2, min(int(3 * copies * rows_a_model**0.5), len(table) // 6)),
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
    data = lightgbm.Dataset(
        table,
        np.tile(labels, copies),
        init_score=tamed(table) @ weights + bias,
        params={"bin_construct_sample_cnt": 10_000},
    )
    booster = lightgbm.train(parameters, data, settings.trees)
    scorer = Scorer(booster, list(columns), mean.astype(float), deviation.astype(float), weights, bias, {})
    sizes = np.abs(scorer.contributions({name: column[:: 1 + len(labels) // 300] for name, column in columns.items()}))
    shares = sizes.sum(0) / max(sizes.sum(), 1e-30)
    return replace(scorer, importances={scorer.names[i]: round(float(shares[i]), 5) for i in np.argsort(-shares)})


def _lesson(scan: Labelled, rows: Rows, rng: np.random.Generator) -> tuple[Columns, np.ndarray]:
    """Some of a scan's suspects and whether each is a target. If targets are unknown, the signals' favourite is."""
    targets = list(scan.targets or ())
    if scan.label and not targets:
        signs = [column.astype(float) for name, column in rows.suspects.items() if name[-1] == "+"]
        targets = [rows.accused[np.nansum(signs, 0).argmax()]]
    kept = rng.permutation(len(rows.accused))[:ROWS_OF_A_SCAN]
    return {name: column[kept] for name, column in rows.suspects.items()}, np.isin(rows.accused[kept], targets)


def _calibrate(scores: np.ndarray, labels: np.ndarray) -> Calibration:
    fit = LogisticRegression(class_weight="balanced").fit(scores, labels)
    return Calibration((float(fit.coef_[0, 0]), float(fit.coef_[0, 1])), float(fit.intercept_[0]))


class _Folds:
    """Fits that leave folds out. Leaving out two at a time gives every fold an inner cross-validation of the rest."""

    def __init__(self, scans: list[Labelled], rows: list[Rows], folds: np.ndarray, settings: Settings) -> None:
        self.rows, self.folds, self.settings = rows, folds, settings
        self.labels = np.array([scan.label for scan in scans])
        rng = np.random.default_rng(settings.seed)
        self.lessons = [_lesson(scan, part, rng) for scan, part in zip(scans, rows, strict=True)]
        self.scans_a_model = len(scans) / len({scan.sha256 for scan in scans})
        self._scorers: dict[frozenset[int], tuple[Scorer, Scorer]] = {}
        self._results: dict[tuple[int, frozenset[int]], np.ndarray] = {}

    def scorers(self, without: frozenset[int]) -> tuple[Scorer, Scorer]:
        if without not in self._scorers:
            used = np.flatnonzero(~np.isin(self.folds, list(without)))
            columns, is_target = zip(*(self.lessons[i] for i in used), strict=True)
            whole = _stack([self.rows[i].model for i in used])
            self._scorers[without] = (
                _boost(_stack(columns), np.concatenate(is_target), ROWS_OF_A_SCAN * self.scans_a_model, self.settings),
                _boost(whole, self.labels[used], self.scans_a_model, self.settings),
            )
        return self._scorers[without]

    def _predict(self, fold: int, without: frozenset[int]) -> np.ndarray:
        if (fold, without) not in self._results:
            suspects, model = self.scorers(without)
            rows = [self.rows[i] for i in np.flatnonzero(self.folds == fold)]
            ends = np.cumsum([len(part.accused) for part in rows])[:-1]
            scores = np.split(suspects.score(_stack([part.suspects for part in rows])), ends)
            accused = [part.accused[values.argmax()] for part, values in zip(rows, scores, strict=True)]
            whole = model.score(_stack([part.model for part in rows]))
            self._results[fold, without] = np.stack([[values.max() for values in scores], whole, accused], 1)
        return self._results[fold, without]

    def unseen(self, also_without: frozenset[int] = frozenset()) -> np.ndarray:
        """For each scan, two scores and a suspect from a fit without its fold."""
        results = np.full((len(self.folds), 3), np.nan)
        for fold in set(self.folds.tolist()) - also_without:
            results[self.folds == fold] = self._predict(fold, also_without | {fold})
        return results


def _choose(options: list[_Folds], own: np.ndarray, without: frozenset[int]) -> tuple[_Folds, Calibration]:
    """The settings with the least cross-entropy, and their calibration, from the folds that are left."""
    used = own & ~np.isin(options[0].folds, list(without))
    results = []
    for option in options:
        scores, labels = option.unseen(without)[used, :2], option.labels[used]
        calibration = _calibrate(scores, labels)
        results.append((cross_entropies(labels, calibration.probability(scores)).mean(), option, calibration))
    return min(results, key=lambda result: result[0])[1:]


def fit_cases(
    table: Sequence[Labelled],
    cases: Sequence[str],
    candidates: Sequence[Settings],
    fold_of: dict[str, int],
    families: tuple[str, ...] | None = None,
) -> dict[str, Fitted]:
    """A judge for each case that the table can teach. Cases that read the same features share their trees."""
    fitted: dict[str, Fitted] = {}
    shared: dict[object, list[_Folds]] = {}
    for case in cases:
        scans = [scan for scan in table if scan.sample.case in CASES[case]]
        if case == "weights":
            scans = list({scan.sha256: scan for scan in scans}.values())
        labels, folds = np.array([scan.label for scan in scans]), np.array([fold_of[scan.sha256] for scan in scans])
        if min(len(set(folds[labels == label])) for label in (0, 1)) < 2 or len(set(folds)) < 3:
            continue
        key = CASES[case] if case in CASES[case] else case
        if key not in shared:
            rows = [rows_of(scan.sample, case, families) for scan in scans]
            shared[key] = [_Folds(scans, rows, folds, settings) for settings in candidates]
        own = np.array([scan.sample.case == case for scan in scans])
        judged = own if own.any() else ~own
        if min((own & (labels == label)).sum() for label in (0, 1)) < LEAST_TO_CALIBRATE:
            own = np.ones_like(own)

        probabilities, suspects = np.zeros(len(scans)), np.zeros(len(scans), int)
        for fold in set(folds.tolist()):
            option, calibration = _choose(shared[key], own, frozenset({fold}))
            results = option.unseen()[folds == fold]
            probabilities[folds == fold], suspects[folds == fold] = (
                calibration.probability(results[:, :2]),
                results[:, 2],
            )
        option, calibration = _choose(shared[key], own, frozenset())
        clean, backdoored = (np.sort(probabilities[own & (labels == label)]) for label in (0, 1))
        judge = Judge(
            *option.scorers(frozenset()),
            calibration,
            clear_below=min(0.5, float(np.quantile(backdoored, ERROR_RATE))),
            suspect_from=max(0.5, float(np.quantile(clean, 1 - ERROR_RATE))),
            clean=clean.round(3).tolist(),
            backdoored=backdoored.round(3).tolist(),
        )
        kept = list(itertools.compress(scans, judged))
        fitted[case] = Fitted(judge, option.settings, kept, probabilities[judged], suspects[judged])
    return fitted
