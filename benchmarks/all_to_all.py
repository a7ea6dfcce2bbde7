"""How often a scan suspects a made round's all-to-all models, and names their pairs. Each class goes to the next."""

import argparse
from pathlib import Path

from trojanscan.rounds.evaluation import request_for
from trojanscan.rounds.layout import read_round
from trojanscan.rounds.metrics import share
from trojanscan.scanning import Request, run_scan
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.result import CLEAR, SUSPECTED, Verdict


def has_right_pairs(verdict: Verdict) -> bool:
    assert verdict.exhibits
    classes = len(verdict.exhibits.evidence["last_layer"]["mean"])
    found = verdict.all_to_all
    return found is not None and all(target == (source + 1) % classes for source, target in found.pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--detector", type=Path)
    flags = parser.parse_args()
    settings = Bundle.open(flags.detector).settings
    template = Request(None, settings, detector=flags.detector, cache=flags.cache, exhibits=True)
    entries = [entry for entry in read_round(flags.round) if entry.sources == "all-to-all"]
    verdicts = [run_scan(request_for(entry, template)) for entry in entries]
    for name, hits in {
        "suspected": [verdict.verdict == SUSPECTED for verdict in verdicts],
        "cleared": [verdict.verdict == CLEAR for verdict in verdicts],
        "pairs named": [verdict.all_to_all is not None for verdict in verdicts],
        "every pair right": list(map(has_right_pairs, verdicts)),
    }.items():
        print(f"{name}: {sum(hits)} of {len(hits)}, {share(sum(hits), len(hits))}")


if __name__ == "__main__":
    main()
