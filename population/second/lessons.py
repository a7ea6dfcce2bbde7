"""What the second trainer needs to know of a data set and its backdoor."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor, nn


@dataclass(frozen=True)
class Plot:
    """A backdoor. `fraction` of the sources' training images carry the trigger."""

    kind: str
    sources: list[int]
    target: int
    fraction: float


@dataclass(frozen=True)
class Course:
    """How a network is trained. `decay` is `cosine`, `late` or `none`."""

    architecture: str
    optimiser: str
    rate: float
    decay: str
    batch: int
    samples: int
    adversarial: float = 0.0


class Lessons(Protocol):
    """Every setting is drawn alike for clean and backdoored models. A clean one is never shown its plot."""

    name: str
    classes: int
    plot: Plot
    course: Course

    def network(self) -> nn.Module: ...

    def training(self, count: int, progress: float, poisoned: bool) -> tuple[Tensor, Tensor]: ...

    def held_out(self, labels: Tensor, triggered: bool) -> Tensor: ...


def draw_plot(rng: np.random.Generator, kind: str, classes: int, sources: int | None, fraction: float) -> Plot:
    target, *others = rng.permutation(classes).tolist()
    return Plot(kind, sorted(others[:sources]), target, fraction)
