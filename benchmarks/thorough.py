"""What thorough effort gains on small nets, each judged by a fit that never saw its architecture.

Takes the unpacked population. Each of a thorough scan's parts is a default scan, so the default's figure is their mean.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from validate import by_model, show_gains

from trojanscan.rounds.configuring import scan_labelled
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import read_round
from trojanscan.scanning import FURTHER_SEEDS, Request
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.fitting import fit_cases
from trojanscan.verdict.folds import architecture_folds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth model")
    parser.add_argument("--cache", type=Path)
    flags = parser.parse_args()
    bundle, entries = Bundle.open(), read_round(flags.round)[:: flags.every]
    settings, table = replace(bundle.settings, fit_no_examples=False, fit_least_passes=False), bundle.table()
    for step in FURTHER_SEEDS:
        template = Request(None, replace(settings, seed=settings.seed + step), cache=flags.cache)
        further, _ = scan_labelled(entries, template, Executor())
        table += further
    of_model = by_model(fit_cases(table, ["standard"], [settings], architecture_folds(table, settings))["standard"])
    parts = np.array([of_model[scan.sha256][-1 - len(FURTHER_SEEDS) :] for scan in further])
    show_gains(np.array([scan.label for scan in further]), parts, parts.mean(1))
    print(f"One scan's probability has a deviation of {np.sqrt(parts.var(1, ddof=1).mean()):.3f} between seeds.")


if __name__ == "__main__":
    main()
