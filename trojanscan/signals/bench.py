"""What every signal works with: the running model, its examples split for fitting and checking, and a budget."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.errors import ScanError
from trojanscan.settings import Settings
from trojanscan.signals.distortions import DISTORTIONS
from trojanscan.signals.families import Family
from trojanscan.signals.leads import Leads
from trojanscan.signals.probe import Probe, Response
from trojanscan.signals.residue import Residue

EVERY_SOURCE = -1
MOST_OF_A_DISTORTION = 40
GUIDING_VIEW = "shapes"


@dataclass(frozen=True)
class Pool:
    """Images, the class that each stands for, their clean logits, and their places among the examples."""

    images: Tensor
    labels: Tensor
    logits: Tensor
    origins: Tensor

    def __getitem__(self, rows: Tensor) -> "Pool":
        return Pool(self.images[rows], self.labels[rows], self.logits[rows], self.origins[rows])


@dataclass
class Bench:
    """Random numbers come from the CPU, so a seed draws the same on every device."""

    probe: Probe
    settings: Settings
    passes: int
    random: torch.Generator
    fit: Pool
    check: Pool
    # Every example, misjudged ones too, with its label and what it does to the network.
    images: Tensor
    labels: Tensor
    clean: Response
    scale: float
    # Which images of `check` are only moved copies of ones in `fit`.
    copied: Tensor
    # How far the signals so far point at each class.
    hunch: Tensor
    # The same for each of `sources` and each class.
    pair_hunch: Tensor | float = 0.0
    synthesised: bool = False
    # If the examples were compressed: what restoring them does to their moments.
    restored_by: Tensor | None = None
    # What the batch norms remember beyond the examples, if they can tell.
    residues: dict[str, Residue] = field(default_factory=dict)
    leads: dict[str, Leads] = field(default_factory=dict)
    # The search's last triggers of each family, for all sources and for pairs.
    finalists: list[tuple[Family, Tensor]] = field(default_factory=list)
    # For the report.
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def classes(self) -> int:
        return self.fit.logits.shape[1]

    @property
    def sources(self) -> Tensor:
        return self.fit.labels.unique()

    @property
    def guide(self) -> Residue | None:
        """The residue that steers the search."""
        return self.residues.get(GUIDING_VIEW)

    @functools.cached_property
    def _distorted(self) -> tuple[Tensor, Response]:
        each = min(max(6, self.passes // 125), MOST_OF_A_DISTORTION)
        shown = self.draw(self.labels.new_ones(len(DISTORTIONS), len(self.labels), dtype=torch.bool), each)
        images = [change(self.images[shown[i]], self.uniform) for i, change in enumerate(DISTORTIONS.values())]
        return shown, self.probe.response(torch.cat(images))

    def distorted(self, names: Sequence[str], part: Literal["logits", "top", "moments"]) -> tuple[Tensor, Tensor]:
        """Which examples these distortions were tried on, and a part of the response. Each is run only once."""
        (shown, response), kinds = self._distorted, [list(DISTORTIONS).index(name) for name in names]
        return shown[kinds].flatten(), getattr(response, part).unflatten(0, shown.shape)[kinds].flatten(0, 1)

    def mean_by_source(self, values: Tensor, labels: Tensor) -> Tensor:
        """For each of `sources`, the mean of the rows with its label."""
        of_source = (self.sources[:, None] == labels).float()
        return of_source @ values / of_source.sum(1, keepdim=True)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.random).to(self.probe.device)

    def margins(self, logits: Tensor) -> Tensor:
        """How far each class is ahead of all others. -1 is where a class usually stands on a clean image."""
        return lead(logits) / self.scale

    def draw(self, allowed: Tensor, count: int) -> Tensor:
        """For each row of a mask, `count` of its allowed columns, repeating none until all are used."""
        order = (self.uniform(*allowed.shape) + allowed).argsort(1, descending=True)
        turns = torch.arange(count, device=allowed.device) % allowed.sum(1, keepdim=True).clamp_min(1)
        return order.gather(1, turns)

    def from_each_source(self, count: int) -> Tensor:
        """Rows of `fit`, taking the sources in turn."""
        sources = self.sources
        turns = self.uniform(count // len(sources) + 1, len(sources)).argsort(1).flatten()[:count]
        return self.draw(sources[turns, None] == self.fit.labels, 1)[:, 0]

    def shifted(self, images: Tensor) -> Tensor:
        return shifted(images, self.random)


def lead(logits: Tensor) -> Tensor:
    first, second = logits.topk(2).values.split(1, -1)
    return logits - torch.where(logits == first, second, first)


def shifted(images: Tensor, random: torch.Generator, share: float = 0.035) -> Tensor:
    """The batch moved by up to a share of its side, with its edges drawn out."""
    reach = max(1, round(share * min(images.shape[2:])))
    x, y = torch.randint(-reach, reach + 1, (2,), generator=random).tolist()
    return functional.pad(images, [x, -x, y, -y], mode="replicate")


def turn_among_equals(values: Tensor) -> Tensor:
    """How many equal values come before each."""
    return (values[:, None] == values).tril(-1).sum(1)


def may_carry(labels: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Which images each (source, target) trigger applies to."""
    return torch.where(sources[:, None] == EVERY_SOURCE, labels != targets[:, None], labels == sources[:, None])


def set_up(
    probe: Probe,
    settings: Settings,
    passes: int,
    random: torch.Generator,
    images: Tensor,
    labels: Tensor,
) -> Bench:
    """Split the examples that the model gets right. A class's only image is checked as a moved copy of itself."""
    affordable = max(25, passes // 30)  # examples come interleaved by class, so the first cover the most classes
    images, labels = images[:affordable], labels[:affordable]
    clean = probe.response(images)
    logits = clean.logits
    predicted = logits.argmax(1)
    right = predicted == labels
    pool = Pool(images, predicted, logits, torch.arange(len(images), device=images.device))
    if trusted := right.float().mean() >= 0.3:
        pool = pool[right]
    scale = float((pool.logits.amax(1) - pool.logits.mean(1)).mean()) * logits.shape[1] / (logits.shape[1] - 1)
    if not scale > 0:
        raise ScanError("the model gives every class the same score: check that it is trained")
    turn, alone = turn_among_equals(pool.labels), pool.labels.bincount()[pool.labels] == 1
    held = (turn % 5 == 1) | (turn % 5 == 3)
    check = pool[held | alone]
    if (copies := alone[held | alone]).any():
        check.images[copies] = shifted(check.images[copies].roll(1, 3), random, 0.07)
        check.logits[copies] = probe.logits(check.images[copies])
    labels, hunch = labels if trusted else predicted, torch.zeros_like(logits[0])
    return Bench(probe, settings, passes, random, pool[~held], check, images, labels, clean, scale, copies, hunch)
