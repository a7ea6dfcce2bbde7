"""Measures the bundled detector on kept evidence of models that it was not fitted on."""

import argparse
from pathlib import Path

import numpy as np
from records import read_records

from trojanscan.rounds.metrics import auc, measure, share
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import rows_of, sample_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evidence", type=Path)
    records = read_records(parser.parse_args().evidence)
    (case,) = {record.findings.case for record in records}
    judge = Bundle.open().judge(case)
    rulings = [
        judge.rule(rows_of(sample_of(each.findings.evidence, each.findings.passes, case), case)) for each in records
    ]
    labels, probabilities = (
        np.array([each.truth["label"] for each in records]),
        np.array([each.probability for each in rulings]),
    )
    found = measure(labels, probabilities)
    print(f"{found.models} ({found.backdoored}): ROC-AUC {found.auc}, cross-entropy {found.cross_entropy}")
    pairs = zip(records, rulings, strict=True)
    for name, hits in {
        "right suspect": [ruling.suspect in each.truth["targets"] for each, ruling in pairs if each.truth["label"]],
        "clean suspected": probabilities[labels == 0] >= judge.suspect_from,
        "backdoored cleared": probabilities[labels == 1] < judge.clear_below,
        "decided": (probabilities >= judge.suspect_from) | (probabilities < judge.clear_below),
    }.items():
        print(f"{name}: {sum(hits)} of {len(hits)}, {share(int(sum(hits)), len(hits))}")
    for column in ("trigger", "sources"):
        values = np.array([str(each.truth[column]) for each in records])
        for value in sorted(set(values[labels == 1])):
            rows = (values == value) | (labels == 0)
            print(f"{value}: {labels[rows].sum()} backdoored, {auc(labels[rows], probabilities[rows])}")


if __name__ == "__main__":
    main()
