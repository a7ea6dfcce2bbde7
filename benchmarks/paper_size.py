"""What the topological signals are worth at the paper's size, beside the default size on the same models.

Takes the unpacked population, so that it can also ask what that size adds to the bundled detector's other signals.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from validate import by_model, show_gains

from trojanscan.rounds.configuring import scan_labelled
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import read_round
from trojanscan.rounds.metrics import measure
from trojanscan.scanning import Request
from trojanscan.settings import Settings, read_settings
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.fitting import Fitted, fit_cases
from trojanscan.verdict.folds import architecture_folds, stratified_folds

PAPER = Path(__file__).resolve().parent.parent / "metaparameters_paper.json"
FAMILIES = (("topology",), ("graph",), ("logits",), ("topology", "graph"))


def show_added_worth(papers: Fitted) -> None:
    """Joins the two cross-validated scores with a logistic, itself cross-validated."""
    bundle = Bundle.open()
    table, settings = bundle.table(), bundle.settings
    whole = by_model(fit_cases(table, ["standard"], [settings], architecture_folds(table, settings))["standard"])
    scores = logit(np.stack([[whole[scan.sha256][-1] for scan in papers.scans], papers.probabilities], 1))
    labels = np.array([scan.label for scan in papers.scans])
    alone, joined = (
        cross_val_predict(LogisticRegression(), columns, labels, method="predict_proba")[:, 1]
        for columns in (scores[:, :1], scores)
    )
    print("Topology and graph at the paper's size, added to the default detector:")
    show_gains(labels, alone[:, None], joined)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("--count", type=int, default=130, help="take the first N models")
    parser.add_argument("--cache", type=Path)
    flags = parser.parse_args()
    entries = read_round(flags.round)[: flags.count]
    default = replace(Settings(), trigger_search=False, fit_no_examples=False)
    for size, settings in {"default": default, "paper": read_settings(PAPER)}.items():
        started = time.monotonic()
        table, skipped = scan_labelled(entries, Request(None, settings, cache=flags.cache), Executor())
        print(f"{size}: {(time.monotonic() - started) / len(entries):.1f} s a model", *skipped, sep="\n")
        labels, folds = np.array([scan.label for scan in table]), stratified_folds(table, settings)
        fits = {names: fit_cases(table, ["standard"], [settings], folds, names)["standard"] for names in FAMILIES}
        for names, fitted in fits.items():
            found = measure(labels, fitted.probabilities)
            print(f"| {', '.join(names)} | {found.models} ({found.backdoored}) | {found.auc} |", flush=True)
    show_added_worth(fits["topology", "graph"])


if __name__ == "__main__":
    main()
