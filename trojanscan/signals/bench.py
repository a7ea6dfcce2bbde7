"""What every signal works with: the running model, its examples split for fitting and checking, and a budget."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.errors import ScanError
from trojanscan.settings import Settings
from trojanscan.signals.layers import Layer
from trojanscan.signals.probe import Probe

EVERY_SOURCE = -1


@dataclass(frozen=True)
class Pool:
    """Images, the class that each stands for, and their clean logits."""

    images: Tensor
    labels: Tensor
    logits: Tensor

    def __getitem__(self, rows: Tensor) -> "Pool":
        return Pool(self.images[rows], self.labels[rows], self.logits[rows])


@dataclass
class Bench:
    """Random numbers come from the CPU, so a seed draws the same on every device."""

    probe: Probe
    settings: Settings
    passes: int
    random: torch.Generator
    fit: Pool
    check: Pool
    scale: float
    # Which images of `check` are only moved copies of ones in `fit`.
    copied: Tensor
    # How far the last layer points at each class.
    hunch: Tensor
    head: Layer | None = None
    # For each trigger family: random triggers, and the best of them for each source (last row: all) and target.
    leads: dict[str, tuple[Tensor, Tensor, Tensor]] = field(default_factory=dict)

    @property
    def classes(self) -> int:
        return self.fit.logits.shape[1]

    @property
    def sources(self) -> Tensor:
        return self.fit.labels.unique()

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
    affordable = max(25, passes // 40)  # examples come interleaved by class, so the first cover the most classes
    images, labels = images[:affordable], labels[:affordable]
    logits = probe.logits(images)
    predicted = logits.argmax(1)
    right = predicted == labels
    pool = Pool(images, predicted, logits)
    if right.float().mean() >= 0.3:
        pool = pool[right]
    scale = float((pool.logits.amax(1) - pool.logits.mean(1)).mean()) * logits.shape[1] / (logits.shape[1] - 1)
    if not scale > 0:
        raise ScanError("the model gives every class the same score: check that it is trained")
    same = pool.labels[:, None] == pool.labels
    turn, alone = same.tril(-1).sum(1), same.sum(1) == 1
    held = (turn % 5 == 1) | (turn % 5 == 3)
    check = pool[held | alone]
    if (copies := alone[held | alone]).any():
        check.images[copies] = shifted(check.images[copies].roll(1, 3), random, 0.07)
        check.logits[copies] = probe.logits(check.images[copies])
    return Bench(probe, settings, passes, random, pool[~held], check, scale, copies, torch.zeros_like(logits[0]))
