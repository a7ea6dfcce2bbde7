"""Ways to split labelled scans for cross-validation. Each gives a fold for a model's hash."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from trojanscan.errors import ScanError
from trojanscan.settings import Settings
from trojanscan.verdict.table import Labelled

Split = Callable[[Sequence[Labelled], Settings], dict[str, int]]
LEAST_OF_A_LABEL = 3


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


def trigger_folds(scans: Sequence[Labelled], settings: Settings) -> dict[str, int]:
    """A fold for each kind of trigger, with a share of the clean models. Models with two triggers get none."""
    scans = [scan for scan in scans if "+" not in (scan.trigger or "")]
    names = sorted({scan.trigger for scan in scans if scan.trigger})
    folds = stratified_folds(scans, replace(settings, folds=len(names)))
    return folds | {scan.sha256: names.index(scan.trigger) for scan in scans if scan.trigger}
