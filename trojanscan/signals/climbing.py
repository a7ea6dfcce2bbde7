"""Improves triggers along their slopes. Searches share their batches: one alone has too few images to fill them."""

from collections.abc import Generator
from dataclasses import dataclass, fields
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.bench import Bench, may_carry
from trojanscan.signals.families import Family
from trojanscan.signals.leads import Table

T = TypeVar("T")
# Yields images and their targets, and is sent every class's margin and the slope along the pixels.
Climber = Generator[tuple[Tensor, Tensor], tuple[Tensor, Tensor], T]
# A trigger with this target climbs the residue alone, and its score means nothing.
NO_TARGET = -1
MOMENTUM = 0.6
# What full agreement with the batch norms' residue is worth, beside a loss of about 3 on a clean image.
WORTH_OF_AGREEMENT = 3.0


@dataclass
class Candidates:
    """Triggers in the making, one a row."""

    sources: Tensor
    targets: Tensor
    rows: Tensor
    slope: Tensor
    square: Tensor
    score: Tensor

    @classmethod
    def starting(cls, sources: Tensor, targets: Tensor, rows: Tensor) -> "Candidates":
        return cls(sources, targets, rows, torch.zeros_like(rows), torch.zeros_like(rows), rows.new_zeros(len(rows)))

    def __getitem__(self, kept: Tensor) -> "Candidates":
        return Candidates(*(getattr(self, item.name)[kept] for item in fields(self)))


def promise(margins: Table, before: Table) -> Table:
    """The margin alone favours look-alike classes and the gain alone distant ones, so this lies between."""
    return margins - 0.5 * (before + 1)


def one_step(
    bench: Bench, family: Family, found: Candidates, shown: Tensor, targets: Tensor, step: int
) -> Climber[Tensor]:
    """Improve each trigger in place on its row of fitting images, which have a target each. Returns their margins."""
    images = bench.shifted(bench.fit.images[shown.flatten()])
    with torch.enable_grad():
        painted = family.paint(found.rows.requires_grad_(), images.unflatten(0, shown.shape)).flatten(0, 1)
    margins, pixel_slope = yield painted.detach(), targets
    with torch.enable_grad():
        (slope,) = torch.autograd.grad((painted * pixel_slope).sum(), found.rows)
    slope = slope / slope.norm(dim=1, keepdim=True).clamp_min(1e-20)
    found.slope.lerp_(slope, max(1 - MOMENTUM, 1 / (step + 1)))
    found.square.lerp_(slope**2, max(0.1, 1 / (step + 1)))
    found.rows = family.improve(found.rows.detach(), found.slope, found.square.sqrt() + 1e-8, step)
    return margins


def climb(bench: Bench, family: Family, found: Candidates, steps: range, each: int) -> Climber[None]:
    """Improve the triggers in place, and score them by the later steps."""
    allowed = may_carry(bench.fit.labels, found.sources, found.targets)
    targets = found.targets.repeat_interleave(each)
    clean = bench.margins(bench.fit.logits)
    scores = []
    for step, shown in zip(steps, bench.draw(allowed, len(steps) * each).split(each, 1), strict=True):
        margins = yield from one_step(bench, family, found, shown, targets, step)
        promises = promise(margins, clean[shown.flatten()]).gather(1, targets.clamp_min(0)[:, None])
        scores.append(promises.view(-1, each).mean(1))
    found.score = torch.stack(scores[len(scores) // 2 :]).mean(0)


def _slopes(bench: Bench, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    aimed, targets = targets != NO_TARGET, targets.clamp_min(0)

    def gain(logits: Tensor, part: slice) -> Tensor:
        logits, wanted = logits / bench.scale, targets[part, None]
        rivals = (8 * logits).scatter(1, wanted, -torch.inf).logsumexp(1) / 8
        return -functional.softplus(1 + 2 * (rivals - logits.gather(1, wanted)[:, 0])) * aimed[part]

    guide = bench.guide
    bonus = None if guide is None else lambda moments: WORTH_OF_AGREEMENT * guide.agreement(moments)
    logits, slopes = bench.probe.gradient(images, gain, bonus)
    return bench.margins(logits), slopes


def climb_together(bench: Bench, climbers: dict[str, Climber[T]]) -> dict[str, T]:
    """Run the climbers in step, and return what each returns."""
    asked, results = {name: next(climber) for name, climber in climbers.items()}, {}
    while asked:
        images, targets = zip(*asked.values(), strict=True)
        sizes = list(map(len, targets))
        margins, slopes = _slopes(bench, torch.cat(images), torch.cat(targets))
        for name, margin, slope in zip(list(asked), margins.split(sizes), slopes.split(sizes), strict=True):
            try:
                asked[name] = climbers[name].send((margin, slope))
            except StopIteration as finished:
                results[name] = finished.value
                del asked[name]
    return results
