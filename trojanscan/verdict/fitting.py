"""Fits judges and cross-validates them. Scaling, augmentation, tuning and calibration stay inside the training fold."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.linear_model import LogisticRegression

from trojanscan.rounds.metrics import cross_entropies
from trojanscan.settings import Settings
from trojanscan.verdict.boosting import Bag, fit_scorer, stack
from trojanscan.verdict.features import CASES, TWO_CLASSES, Rows, aligned, rows_of
from trojanscan.verdict.judge import Calibration, Judge, Scorer, permuted, pooled
from trojanscan.verdict.table import Labelled

LEAST_TO_CALIBRATE = 30
# The share of clean models that may be suspected, and of backdoored ones that may be cleared.
ERROR_RATE = 0.05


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


def _may_be_guilty(scan: Labelled, rows: Rows) -> np.ndarray:
    """The suspects that accuse a target, or all of a backdoored model's if none does or the targets are unknown."""
    accuses = np.isin(rows.accused, scan.targets or ())
    return bool(scan.label) & (accuses | ~accuses.any())


def _calibrate(scores: np.ndarray, labels: np.ndarray) -> Calibration:
    fit = LogisticRegression(class_weight="balanced").fit(scores, labels)
    return Calibration(tuple(fit.coef_[0].tolist()), float(fit.intercept_[0]))


class _Folds:
    """Fits that leave folds out. Leaving out two at a time gives every fold an inner cross-validation of the rest."""

    def __init__(self, scans: list[Labelled], rows: list[Rows], folds: np.ndarray, settings: Settings) -> None:
        self.rows, self.folds, self.settings = rows, folds, settings
        self.labels = np.array([scan.label for scan in scans])
        self.suspects = [Bag(part.suspects, _may_be_guilty(scan, part)) for scan, part in zip(scans, rows, strict=True)]
        self.wholes = [Bag(part.model, np.array([bool(scan.label)])) for scan, part in zip(scans, rows, strict=True)]
        self.scans_a_model = len(scans) / len({scan.sha256 for scan in scans})
        self._scorers: dict[frozenset[int], tuple[Scorer, Scorer]] = {}
        self._results: dict[tuple[int, frozenset[int]], np.ndarray] = {}

    def scorers(self, without: frozenset[int]) -> tuple[Scorer, Scorer]:
        if without not in self._scorers:
            used = np.flatnonzero(~np.isin(self.folds, list(without)))
            suspects, model = (
                fit_scorer([bags[i] for i in used], self.scans_a_model, self.settings)
                for bags in (self.suspects, self.wholes)
            )
            self._scorers[without] = suspects, model
        return self._scorers[without]

    def _predict(self, fold: int, without: frozenset[int]) -> np.ndarray:
        if (fold, without) not in self._results:
            suspects, model = self.scorers(without)
            rows = [self.rows[i] for i in np.flatnonzero(self.folds == fold)]
            ends = np.cumsum([len(part.accused) for part in rows])[:-1]
            scores = np.split(suspects.score(stack([part.suspects for part in rows])), ends)
            odds, accused = zip(*map(pooled, scores, (part.accused for part in rows)), strict=True)
            whole = model.score(stack([part.model for part in rows]))
            self._results[fold, without] = np.stack([odds, whole, list(map(permuted, rows)), accused], 1)
        return self._results[fold, without]

    def unseen(self, also_without: frozenset[int] = frozenset()) -> np.ndarray:
        """For each scan, three scores and a suspect from a fit without its fold."""
        results = np.full((len(self.folds), 4), np.nan)
        for fold in set(self.folds.tolist()) - also_without:
            results[self.folds == fold] = self._predict(fold, also_without | {fold})
        return results


def _choose(options: list[_Folds], own: np.ndarray, without: frozenset[int]) -> tuple[_Folds, Calibration]:
    """The settings with the least cross-entropy, and their calibration, from the folds that are left."""
    used = own & ~np.isin(options[0].folds, list(without))
    results = []
    for option in options:
        scores, labels = option.unseen(without)[used, :-1], option.labels[used]
        calibration = _calibrate(scores, labels)
        results.append((cross_entropies(labels, calibration.probability(scores)).mean(), option, calibration))
    return min(results, key=lambda result: result[0])[1:]


def _teachers(table: Sequence[Labelled], case: str) -> list[Labelled]:
    """A model's short scan is a noisier copy of its standard one, and only blurs the standard judge."""
    scans = [scan for scan in table if scan.sample.case in CASES[case]]
    if case == "weights":
        return list({scan.sha256: scan for scan in scans}.values())
    if case == "standard":
        scanned = {scan.sha256 for scan in scans if scan.sample.case == case}
        return [scan for scan in scans if scan.sample.case == case or scan.sha256 not in scanned]
    return scans


def _is_of(case: str, scan: Labelled) -> bool:
    return scan.sample.has_two_classes if case == TWO_CLASSES else scan.sample.case == case


def fit_cases(
    table: Sequence[Labelled],
    cases: Sequence[str],
    candidates: Sequence[Settings],
    fold_of: dict[str, int],
    families: tuple[str, ...] | None = None,
) -> dict[str, Fitted]:
    """A judge for each case that the models with a fold can teach. Cases with the same rows share trees."""
    fitted: dict[str, Fitted] = {}
    shared: dict[str, list[_Folds]] = {}
    for case in cases:
        scans = [scan for scan in _teachers(table, case) if scan.sha256 in fold_of]
        labels, folds = np.array([scan.label for scan in scans]), np.array([fold_of[scan.sha256] for scan in scans])
        if min(len(set(folds[labels == label])) for label in (0, 1)) < 2 or len(set(folds)) < 3:
            continue
        own = np.array([_is_of(case, scan) for scan in scans])
        too_few = min((own & (labels == label)).sum() for label in (0, 1)) < LEAST_TO_CALIBRATE
        if case == TWO_CLASSES and (too_few or own.all()):
            continue
        key = "short" if case == TWO_CLASSES or (case == "standard" and not own.any()) else case
        if key not in shared:
            rows = aligned([rows_of(scan.sample, case, families) for scan in scans])
            shared[key] = [_Folds(scans, rows, folds, settings) for settings in candidates]
        judged = own if own.any() else ~own
        if too_few:
            own = np.ones_like(own)

        probabilities, suspects = np.zeros(len(scans)), np.zeros(len(scans), int)
        for fold in set(folds.tolist()):
            option, calibration = _choose(shared[key], own, frozenset({fold}))
            results = option.unseen()[folds == fold]
            probabilities[folds == fold], suspects[folds == fold] = (
                calibration.probability(results[:, :-1]),
                results[:, -1],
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


def as_cautious_as(judge: Judge, others: Sequence[Judge]) -> Judge:
    """The judge, inconclusive at every probability where it or one of the others is."""
    return replace(
        judge,
        clear_below=min(each.clear_below for each in (judge, *others)),
        suspect_from=max(each.suspect_from for each in (judge, *others)),
    )
