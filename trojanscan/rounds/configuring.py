"""Fits a detector on labelled models: NIST's `configure` and `trojanscan train`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trojanscan.errors import ScanError
from trojanscan.rounds.evaluation import request_for, split_labelled
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import Entry
from trojanscan.rounds.metrics import Metrics, measure
from trojanscan.rounds.worker import Failure
from trojanscan.scanning import Request, run_for_training
from trojanscan.settings import Settings
from trojanscan.verdict.bundle import Bundle, write_bundle
from trojanscan.verdict.features import CASES, WITH_EXAMPLES
from trojanscan.verdict.folds import Split, stratified_folds
from trojanscan.verdict.table import Labelled

if TYPE_CHECKING:
    from trojanscan.verdict.fitting import Fitted


@dataclass(frozen=True)
class Training:
    """Cross-validated metrics for each case, the main judge's feature importances, and the models left out."""

    models: int
    metrics: dict[str, Metrics]
    importances: dict[str, float]
    skipped: list[str]


def variants(request: Request) -> list[Request]:
    """The scans that one model teaches with. Each has another seed, so that each adds something new."""
    settings = replace(request.settings, effort="standard")
    scans = [replace(request, settings=settings)]
    if settings.fit_least_passes and settings.trigger_search:
        short = replace(settings, most_passes=settings.least_passes, seed=settings.seed + 1)
        scans.append(replace(request, settings=short))
    if settings.fit_thorough:
        scans.append(replace(request, settings=replace(settings, effort="thorough")))
    if settings.fit_no_examples:
        scans.append(replace(request, settings=settings, without_examples=True))
    return scans


def scan_labelled(entries: Sequence[Entry], template: Request, executor: Executor) -> tuple[list[Labelled], list[str]]:
    """The feature table of a round, and a line for each model that could not be used."""
    entries, skipped = split_labelled(entries)
    skipped += [f"{entry.name}: {entry.error}" for entry in entries if entry.error]
    jobs = [(entry, job) for entry in entries if not entry.error for job in variants(request_for(entry, template))]
    table = {}
    for index, outcome in executor.run(run_for_training, [job for _, job in jobs], "scanning"):
        entry = jobs[index][0]
        if isinstance(outcome, Failure):
            skipped.append(f"{entry.name}: {outcome.message}")
        else:
            facts = entry.label or 0, entry.targets, entry.architecture, entry.trigger, entry.sources
            table[index] = Labelled(outcome[0], *facts, outcome[1])
    return [table[index] for index in sorted(table)], sorted(set(skipped))


def configure(
    entries: Sequence[Entry], out: Path, template: Request, executor: Executor, tune: bool, base: Bundle | None = None
) -> Training:
    """With a `base`, its feature table is fitted along with the new models."""
    settings = template.settings
    if base:
        base.check(settings)
    out.mkdir(parents=True, exist_ok=True)
    table, skipped = scan_labelled(entries, template, executor)
    if not table:
        raise ScanError(f"no model could be scanned ({skipped[0]})")
    if base:
        new = {scan.sha256 for scan in table}
        table = [scan for scan in base.table() if scan.sha256 not in new] + table
    return replace(fit_and_write(table, out, settings, tune), skipped=skipped)


def fit_judges(
    table: list[Labelled], cases: Sequence[str], candidates: Sequence[Settings], splits: Sequence[Split]
) -> dict[str, "Fitted"]:
    """The first split gives the calibration and the metrics. The thresholds hold under every one."""
    from trojanscan.verdict.fitting import as_cautious_as, fit_cases

    fitted, *others = (fit_cases(table, cases, candidates, split(table, candidates[0])) for split in splits)
    return {
        case: replace(fit, judge=as_cautious_as(fit.judge, [other[case].judge for other in others if case in other]))
        for case, fit in fitted.items()
    }


def write_fitted(fitted: dict[str, "Fitted"], table: list[Labelled], out: Path) -> Training:
    if "standard" not in fitted:
        raise ScanError("too few models have clean examples: put some beside at least three of each label")
    scanned = {scan.sample.case for scan in table}
    metrics = {
        case: measure(np.array([scan.label for scan in fit.scans]), fit.probabilities)
        for case, fit in fitted.items()
        if case in scanned or case not in WITH_EXAMPLES
    }
    main = fitted["standard"]
    validation = {case: asdict(figures) for case, figures in metrics.items()}
    write_bundle(out, {case: fit.judge for case, fit in fitted.items()}, table, main.settings, validation)
    return Training(len({scan.sha256 for scan in table}), metrics, main.judge.suspects.importances, [])


def fit_and_write(
    table: list[Labelled],
    out: Path,
    settings: Settings,
    tune: bool = False,
    splits: Sequence[Split] = (stratified_folds,),
) -> Training:
    from trojanscan.verdict.fitting import alternatives

    return write_fitted(
        fit_judges(table, list(CASES), alternatives(settings) if tune else [settings], splits), table, out
    )
