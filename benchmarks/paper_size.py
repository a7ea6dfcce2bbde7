"""What the topological signals are worth at the paper's size, beside the default size on the same models."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from trojanscan.rounds.configuring import scan_labelled
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import read_round
from trojanscan.rounds.metrics import measure
from trojanscan.scanning import Request
from trojanscan.settings import Settings, read_settings
from trojanscan.verdict.fitting import fit_cases
from trojanscan.verdict.folds import stratified_folds

PAPER = Path(__file__).resolve().parent.parent / "metaparameters_paper.json"
FAMILIES = (("topology",), ("graph",), ("logits",), ("topology", "graph", "logits"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("--count", type=int, default=90, help="take the first N models")
    parser.add_argument("--cache", type=Path)
    flags = parser.parse_args()
    entries = read_round(flags.round)[: flags.count]
    default = replace(Settings(), trigger_search=False, fit_no_examples=False)
    for size, settings in {"default": default, "paper": read_settings(PAPER)}.items():
        started = time.monotonic()
        table, skipped = scan_labelled(entries, Request(None, settings, cache=flags.cache), Executor())
        print(f"{size}: {(time.monotonic() - started) / len(entries):.1f} s a model", *skipped, sep="\n")
        labels, folds = np.array([scan.label for scan in table]), stratified_folds(table, settings)
        for families in FAMILIES:
            found = measure(
                labels, fit_cases(table, ["standard"], [settings], folds, families)["standard"].probabilities
            )
            print(f"| {', '.join(families)} | {found.models} ({found.backdoored}) | {found.auc} |", flush=True)


if __name__ == "__main__":
    main()
