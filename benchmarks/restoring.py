"""What restoring gains on compressed examples, each model judged by a fit that never saw its architecture.

Takes the unpacked population. The bundled table holds the scans with the same examples unrestored, and uncompressed.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from validate import show_gains

from trojanscan.forge.lossy import with_lossy_examples
from trojanscan.loading.locate import model_sha256
from trojanscan.rounds.configuring import scan_labelled
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import read_round
from trojanscan.scanning import Request
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import rows_of
from trojanscan.verdict.fitting import fit_cases
from trojanscan.verdict.folds import architecture_folds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("work", type=Path, help="a folder for the compressed examples and the cache")
    flags = parser.parse_args()
    bundle = Bundle.open()
    settings, table = replace(bundle.settings, fit_no_examples=False, fit_least_passes=False), bundle.table()
    standard = [scan for scan in table if scan.sample.case == "standard"]
    # A model's scan with compressed examples comes first in the table, and its usual scan last.
    whole, unrestored = ({scan.sha256: scan.sample for scan in scans} for scans in (standard, standard[::-1]))
    entries = [
        entry
        for entry in with_lossy_examples(read_round(flags.round), flags.work / "lossy")
        if whole[model_sha256(entry.model)].model["context.has_norms"]
        and Image.open(next(entry.model.parent.glob("clean-example-data/*.png"))).mode == "RGB"
    ]
    scans, _ = scan_labelled(entries, Request(None, settings, cache=flags.work / "cache"), Executor())
    folds, rows = architecture_folds(table, settings), []
    for fold in {folds[scan.sha256] for scan in scans}:
        others = {model: place for model, place in folds.items() if place != fold}
        judge = fit_cases(table, ["standard"], [settings], others)["standard"].judge
        for scan in (scan for scan in scans if folds[scan.sha256] == fold):
            samples = unrestored[scan.sha256], scan.sample, whole[scan.sha256]
            rows.append([scan.label, *(judge.rule(rows_of(sample, "standard")).probability for sample in samples)])
    labels, before, *afters = np.array(rows).T
    for name, after in zip(("restored", "uncompressed"), afters, strict=True):
        print(f"From compressed to {name}, {labels.sum():.0f} backdoored:")
        show_gains(labels, before[:, None], after)


if __name__ == "__main__":
    main()
