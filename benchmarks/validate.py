"""Cross-validates a detector on its own feature table: by held-out architectures or triggers, and by signal family."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

from trojanscan.rounds.metrics import auc, measure, share
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import CASES, WITH_EXAMPLES
from trojanscan.verdict.fitting import Fitted, fit_cases
from trojanscan.verdict.folds import architecture_folds, stratified_folds, trigger_folds

PAPERS = ("q", "logits", "topology", "graph")
FORWARD = (*PAPERS, "weights", "idle", "pairs", "norms", "stimuli")
EVERY_FAMILY = (*FORWARD, "scouting", "search", "looks", "permutation")


def all_but(*names: str) -> tuple[str, ...]:
    return tuple(name for name in EVERY_FAMILY if name not in names)


ABLATIONS = {
    **{name: (name,) for name in all_but("looks", "permutation")},
    "all but the stand-in": all_but("looks"),
    "all but the permutation": all_but("permutation"),
    "both papers": PAPERS,
    "all but scouting, search, the stand-in and the permutation": FORWARD,
    "all but topology and graph": all_but("topology", "graph"),
    "all but norms and scouting": all_but("norms", "scouting"),
    "all": None,
}


def show(name: str, fitted: Fitted, suspects: bool = False, detail: bool = False) -> None:
    labels = np.array([scan.label for scan in fitted.scans])
    found = measure(labels, fitted.probabilities)
    hits = [c in s.targets for s, c in zip(fitted.scans, fitted.suspects, strict=True) if len(s.targets or ()) == 1]
    # In an ablation the order of the rows still hints at the target, so the suspect would flatter a family.
    right = f" {share(sum(hits), len(hits))} |" if suspects else ""
    print(f"| {name} | {found.models} | {found.auc} | {found.cross_entropy} |{right}", flush=True)
    has_norms = np.array([scan.sample.model["context.has_norms"][0] > 0 for scan in fitted.scans])
    for part, rows in {"with batch norms": has_norms, "without": ~has_norms}.items() if detail else ():
        found = measure(labels[rows], fitted.probabilities[rows])
        print(f"|   {part} | {found.models} | {found.auc} | {found.cross_entropy} |")
    for column in ("trigger", "sources", "architecture") if detail else ():
        values = np.array([str(getattr(scan, column)) for scan in fitted.scans])
        for value in sorted(set(values[labels == 1])):
            rows = (values == value) | ((labels == 0) & (column != "architecture"))
            if "+" not in value:
                print(
                    f"|   {value} | {labels[rows].sum()} backdoored | {auc(labels[rows], fitted.probabilities[rows])} |"
                )


def show_gains(labels: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    """The change on the same models, with a bootstrap over them. `before` has a column for each of its runs."""
    draws = [np.arange(len(labels)), *np.random.default_rng(0).integers(len(labels), size=(1000, len(labels)))]
    for name, metric in {"ROC-AUC": roc_auc_score, "Cross-entropy": log_loss}.items():
        old = np.array([np.mean([metric(labels[rows], run[rows]) for run in before.T]) for rows in draws])
        new = np.array([metric(labels[rows], after[rows]) for rows in draws])
        low, high = np.percentile((new - old)[1:], (2.5, 97.5))
        print(
            f"{name} of {len(labels)}: {old[0]:.3f} to {new[0]:.3f}, {new[0] - old[0]:+.3f} ({low:+.3f} to {high:+.3f})"
        )


def by_model(fitted: Fitted) -> dict[str, list[float]]:
    """Each model's probabilities, in the table's order. In the bundled table its usual scan is the last."""
    found = defaultdict(list)
    for scan, probability in zip(fitted.scans, fitted.probabilities, strict=True):
        found[scan.sha256].append(probability)
    return dict(found)


def compare(short: Fitted, long: Fitted) -> None:
    """What the larger budget gains."""
    first, second = by_model(short), by_model(long)
    label_of = {scan.sha256: scan.label for scan in long.scans if scan.sha256 in first}
    labels, before, after = np.array([(label, first[key][-1], second[key][-1]) for key, label in label_of.items()]).T
    show_gains(labels, before[:, None], after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("architectures", "triggers", "ablation"))
    parser.add_argument("--detector", type=Path)
    flags = parser.parse_args()
    bundle = Bundle.open(flags.detector)
    # Models of two classes are judged apart from the others.
    table = [scan for scan in bundle.table() if not scan.sample.has_two_classes] or bundle.table()
    settings = bundle.settings
    print("| | Scans | ROC-AUC | Cross-entropy | Right suspect |")
    if flags.what == "ablation":
        table = [scan for scan in table if scan.sample.case == "standard"] or table
        for name, families in ABLATIONS.items():
            show(
                name,
                fit_cases(table, ["standard"], [settings], stratified_folds(table, settings), families)["standard"],
            )
        return
    folds = (architecture_folds if flags.what == "architectures" else trigger_folds)(table, settings)
    scanned = {scan.sample.case for scan in table}
    cases = [case for case in CASES if case in scanned and case != "no-examples"]
    fitted = fit_cases(table, cases, [settings], folds)
    for case in fitted:
        show(case, fitted[case], suspects=True, detail=case == "standard")
    if fitted.keys() >= set(WITH_EXAMPLES):
        print("From short to standard:")
        compare(fitted["short"], fitted["standard"])


if __name__ == "__main__":
    main()
