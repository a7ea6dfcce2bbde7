"""Scores a detector on labelled models."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from trojanscan.errors import ScanError
from trojanscan.rounds.batch import scan_all
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import Entry
from trojanscan.rounds.metrics import Estimate, Metrics, measure, share
from trojanscan.scanning import Request
from trojanscan.verdict.result import CLEAR, NOT_SCANNED, SUSPECTED

FAILURE_SCORE = 0.5
# Clean models have no trigger, so a row of these compares its backdoored models with all the clean ones.
ATTACK_COLUMNS = ("trigger", "sources")


@dataclass(frozen=True)
class Score:
    """One model's truth and result."""

    model: str
    label: int
    probability: float
    verdict: str
    suspect_class: int | None = None
    targets: tuple[int, ...] | None = None
    architecture: str | None = None
    trigger: str | None = None
    sources: str | None = None
    group: str | None = None
    q: float | None = None
    in_training_set: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """`unlabelled` names the models that were left out, with the cause."""

    overall: Metrics
    breakdowns: dict[str, dict[str, Metrics]]
    rates: dict[str, Estimate | None]
    failures: int
    in_training_set: int
    unlabelled: list[str]
    scores: list[Score]

    @property
    def misses(self) -> list[Score]:
        """The models on the wrong side of one half, the worst first."""
        wrong = [score for score in self.scores if abs(score.probability - score.label) >= 0.5]
        return sorted(wrong, key=lambda score: -abs(score.probability - score.label))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"misses": [score.model for score in self.misses]}


def _metrics(scores: Sequence[Score]) -> Metrics:
    return measure(np.array([score.label for score in scores]), np.array([score.probability for score in scores]))


def _rate(outcomes: list[bool]) -> Estimate | None:
    return share(sum(outcomes), len(outcomes))


def summarise(scores: list[Score], unlabelled: Sequence[str] = ()) -> Evaluation:
    clean, backdoored = ([score for score in scores if score.label == label] for label in (0, 1))
    breakdowns = {}
    for column in ("architecture", *ATTACK_COLUMNS, "group"):
        controls = clean if column in ATTACK_COLUMNS else []
        members: dict[str, list[Score]] = {}
        for score in scores:
            if value := getattr(score, column):
                members.setdefault("several" if column == "trigger" and "+" in value else value, []).append(score)
        if members:
            breakdowns[column] = {value: _metrics(members[value] + controls) for value in sorted(members)}
    rates = {
        "right_suspect": _rate([(s.suspect_class,) == s.targets for s in backdoored if len(s.targets or ()) == 1]),
        "clean_suspected": _rate([score.verdict == SUSPECTED for score in clean]),
        "backdoored_cleared": _rate([score.verdict == CLEAR for score in backdoored]),
        "decided": _rate([score.verdict in (CLEAR, SUSPECTED) for score in scores]),
    }
    failures, seen = sum(s.verdict == NOT_SCANNED for s in scores), sum(s.in_training_set for s in scores)
    return Evaluation(_metrics(scores), breakdowns, rates, failures, seen, list(unlabelled), scores)


def split_labelled(entries: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
    """The models that have a label, and a line about each of the others."""
    lines = [f"{entry.name}: {entry.error or 'it has no label'}" for entry in entries if entry.label is None]
    if len(lines) == len(entries):
        raise ScanError(f"no model has a label in ground_truth.csv, METADATA.csv or a `label` column ({lines[0]})")
    return [entry for entry in entries if entry.label is not None], lines


def request_for(entry: Entry, template: Request) -> Request:
    examples = template.examples or (entry.examples and entry.examples.resolve())
    return replace(template, source=entry.model.absolute(), examples=examples, name=entry.name)


def evaluate(entries: Sequence[Entry], template: Request, executor: Executor) -> Evaluation:
    entries, unlabelled = split_labelled(entries)
    scores = [
        Score(
            e.name,
            e.label or 0,
            FAILURE_SCORE,
            NOT_SCANNED,
            None,
            e.targets,
            e.architecture,
            e.trigger,
            e.sources,
            e.group,
            error=e.error,
        )
        for e in entries
    ]
    usable = [number for number, entry in enumerate(entries) if not entry.error]
    for index, verdict in scan_all([request_for(entries[number], template) for number in usable], executor):
        scores[usable[index]] = replace(
            scores[usable[index]],
            probability=FAILURE_SCORE if verdict.probability is None else verdict.probability,
            verdict=verdict.verdict,
            suspect_class=verdict.suspect_class,
            q=verdict.q,
            in_training_set=verdict.in_training_set,
            error=verdict.error,
        )
    return summarise(scores, unlabelled)
