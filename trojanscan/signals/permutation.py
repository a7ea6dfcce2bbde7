"""Looks for an all-to-all backdoor: one trigger that sends each class to another, and no two to the same one.

No class stands out under such a backdoor. But an ordinary weakness pulls all images towards the same few classes, so
a trigger that permutes them is hard to come by unless it was planted.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from trojanscan.signals.bench import Bench
from trojanscan.signals.climbing import NO_TARGET, Candidates, Climber, climb_together, one_step, promise
from trojanscan.signals.families import FAMILIES, Family
from trojanscan.signals.summary import SHORT_BELOW, Evidence, Features

LEAST_SOURCES, MOST_FITTED, MOST_CHECKED = 3, 8, 24
# The steps that each family's trigger takes, and those that the best few go on to. The search took the first ones.
FIRST_STEPS, LAST_STEPS, KEPT = range(2, 6), range(6, 13), 2
# The weight of the latest step in a trigger's table.
FRESHNESS = 0.4
# Images of each source, to settle its destination and again to try it.
CHECKS = 2
NAMES = ("margin", "weak_margin", "success", "promise", "contrast", "sureness")


class Attempt(NamedTuple):
    """One trigger, and its running margins for each of the sources and each class."""

    family: Family
    found: Candidates
    sources: Tensor
    table: Tensor

    def merit(self) -> float:
        return float(self.table.gather(1, assigned(self.table, self.sources)[:, None]).mean())


def assigned(table: Tensor, sources: Tensor) -> Tensor:
    """The best destinations for the sources, no two alike and none the source itself."""
    allowed = table.scatter(1, sources[:, None], -torch.inf).cpu().numpy()
    return sources.new_tensor(linear_sum_assignment(allowed, maximize=True)[1])


def _tables(bench: Bench, family: Family, rows: Tensor, sources: Tensor, each: int) -> Tensor:
    """Each trigger's margins for each source and class, on fitting images."""
    clean = bench.fit[bench.draw(sources[:, None] == bench.fit.labels, each).flatten()]
    painted = family.paint(rows, clean.images.expand(len(rows), -1, -1, -1, -1))
    return bench.margins(bench.probe.logits(painted.flatten(0, 1))).unflatten(0, (len(rows), -1, each)).mean(2)


def _attempts(bench: Bench, sources: Tensor) -> list[Attempt]:
    """Each family's finalist that comes nearest to permuting the sources."""
    nobody = sources.new_tensor([NO_TARGET])
    attempts = [
        Attempt(family, Candidates.starting(nobody, nobody, row[None].clone()), sources, table)
        for family, rows in bench.finalists
        for row, table in zip(rows, _tables(bench, family, rows, sources, 1), strict=True)
    ]
    return list({attempt.family.name: attempt for attempt in sorted(attempts, key=Attempt.merit)}.values())


def _climb(bench: Bench, attempt: Attempt, steps: range) -> Climber[None]:
    """Assigns the destinations and improves the trigger for them, in turn."""
    family, found, sources, table = attempt
    for step, shown in zip(steps, bench.draw(sources[:, None] == bench.fit.labels, len(steps)).T, strict=True):
        margins = yield from one_step(bench, family, found, shown[None], assigned(table, sources), step)
        table.lerp_(margins, FRESHNESS)


def _check(bench: Bench, attempt: Attempt, sources: Tensor) -> Evidence:
    """Settles the destinations on fitting images, and tries them on others."""
    family, rows = attempt.family, attempt.found.rows
    destinations = assigned(_tables(bench, family, rows, sources, CHECKS)[0], sources)
    shown = bench.draw(sources[:, None] == bench.check.labels, CHECKS).flatten()
    clean = bench.check[shown]
    logits = bench.probe.logits(family.paint(rows, clean.images[None])[0])

    def by_pair(scores: Tensor) -> Tensor:
        """The margins for each source and each source's destination."""
        return bench.margins(scores).unflatten(0, (-1, CHECKS)).mean(1)[:, destinations]

    record = {
        "family": torch.tensor(list(FAMILIES).index(family.name)),
        "strength": torch.tensor(family.strength),
        "rows": rows[0].half(),
        "sources": sources,
        "destinations": destinations,
        "margins": by_pair(logits),
        "clean": by_pair(clean.logits),
        "shown": shown,
        "predicted": logits.argmax(1),
        "images": clean.images.mul(255).round().byte(),
        "copied": bench.copied[shown],
    }
    return {key: value.cpu().numpy() for key, value in record.items()}


def measure(bench: Bench) -> Evidence:
    """A large model's budget has no room for this, and synthesised images give way too easily."""
    evidence = {"classes": np.array(bench.classes)}
    sources = bench.sources[bench.uniform(len(bench.sources)).argsort()]
    if bench.passes < SHORT_BELOW or bench.synthesised or len(sources) < LEAST_SOURCES:
        return evidence
    attempts = _attempts(bench, sources[:MOST_FITTED])
    for steps in FIRST_STEPS, LAST_STEPS:
        climb_together(bench, {attempt.family.name: _climb(bench, attempt, steps) for attempt in attempts})
        attempts = sorted(attempts, key=Attempt.merit)[-KEPT:]
    checks = [_check(bench, attempt, sources[:MOST_CHECKED].sort().values) for attempt in attempts]
    return evidence | max(checks, key=lambda check: check["margins"].trace())


def wanted_of(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """Each checked image's class, and that class's destination."""
    return evidence["sources"].repeat(CHECKS), evidence["destinations"].repeat(CHECKS)


def _beyond_chance(evidence: Evidence) -> list[float]:
    """In the order of NAMES. Clean models nearly always stay below zero, where nothing is to be learnt."""
    table = evidence["margins"].astype(float)
    own, elsewhere = table.diagonal(), np.where(np.eye(len(table), dtype=bool), -np.inf, table).max(0)
    measures = [
        own.mean() + 0.1,
        np.quantile(own, 0.25) + 0.1,
        (evidence["predicted"] == wanted_of(evidence)[1]).mean() - 0.5,
        promise(own, evidence["clean"].diagonal()).mean() + 0.1,
        (own - elsewhere).mean(),
        own.mean() * (len(own) / (0.1 + own.var())) ** 0.5,
    ]
    return [max(0.0, float(value)) ** 0.5 for value in measures]


def features(evidence: Evidence) -> Features:
    """The same for every class, since each is a target."""
    values = _beyond_chance(evidence) if "margins" in evidence else [np.nan] * len(NAMES)
    columns = np.outer(values, np.ones(int(evidence["classes"])))
    return Features(classes={f"permutation.{name}+": column for name, column in zip(NAMES, columns, strict=True)})
