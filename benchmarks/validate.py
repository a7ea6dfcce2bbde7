"""Cross-validates a detector on its own feature table: by held-out architectures or triggers, and by signal family."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from trojanscan.rounds.metrics import auc, measure, share
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import CASES
from trojanscan.verdict.fitting import Fitted, fit_cases, stratified_folds

PAPERS = ("q", "logits", "topology", "graph")
FORWARD = (*PAPERS, "weights", "idle", "stimuli")
ABLATIONS = {
    **{name: (name,) for name in FORWARD},
    "search": ("search",),
    "both papers": PAPERS,
    "all but search": FORWARD,
    "all but topology and graph": ("q", "logits", "weights", "idle", "stimuli", "search"),
    "all": None,
}


def show(name: str, fitted: Fitted, suspects: bool = False, detail: bool = False) -> None:
    labels = np.array([scan.label for scan in fitted.scans])
    found = measure(labels, fitted.probabilities)
    hits = [c in s.targets for s, c in zip(fitted.scans, fitted.suspects, strict=True) if len(s.targets or ()) == 1]
    # In an ablation the order of the rows still hints at the target, so the suspect would flatter a family.
    right = f" {share(sum(hits), len(hits))} |" if suspects else ""
    print(f"| {name} | {found.models} | {found.auc} | {found.cross_entropy} |{right}", flush=True)
    for column in ("trigger", "sources", "architecture") if detail else ():
        values = np.array([str(getattr(scan, column)) for scan in fitted.scans])
        for value in sorted(set(values[labels == 1])):
            rows = (values == value) | ((labels == 0) & (column != "architecture"))
            if "+" not in value:
                print(
                    f"|   {value} | {labels[rows].sum()} backdoored | {auc(labels[rows], fitted.probabilities[rows])} |"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("architectures", "triggers", "ablation"))
    parser.add_argument("--detector", type=Path)
    flags = parser.parse_args()
    bundle = Bundle.open(flags.detector)
    table, settings = bundle.table(), bundle.settings
    print("| | Scans | ROC-AUC | Cross-entropy | Right suspect |")
    if flags.what == "ablation":
        table = [scan for scan in table if scan.sample.case == "standard"] or table
        for name, families in ABLATIONS.items():
            show(
                name,
                fit_cases(table, ["standard"], [settings], stratified_folds(table, settings), families)["standard"],
            )
        return
    if flags.what == "architectures":
        names = sorted({str(scan.architecture) for scan in table})
        folds = {scan.sha256: names.index(str(scan.architecture)) for scan in table}
    else:
        table = [scan for scan in table if "+" not in (scan.trigger or "")]
        names = sorted({scan.trigger for scan in table if scan.trigger})
        folds = stratified_folds(table, replace(settings, folds=len(names)))
        folds |= {scan.sha256: names.index(scan.trigger) for scan in table if scan.trigger}
    scanned = {scan.sample.case for scan in table}
    cases = [case for case in CASES if case in scanned and case != "no-examples"]
    for case, fitted in fit_cases(table, cases, [settings], folds).items():
        show(case, fitted, suspects=True, detail=case == "standard")


if __name__ == "__main__":
    main()
