"""What a scan answers."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from trojanscan.signals.summary import Evidence
from trojanscan.verdict.trigger import Trigger
from trojanscan.version import __version__

CLEAR, SUSPECTED, NOT_SCANNED, INCONCLUSIVE = "no-backdoor-found", "backdoor-suspected", "not-scanned", "inconclusive"
# In order of precedence over several models.
EXIT_STATUS = {SUSPECTED: 1, NOT_SCANNED: 2, INCONCLUSIVE: 3, CLEAR: 0}


@dataclass(frozen=True)
class AllToAll:
    """The trigger sent `flipped` of `tried` images that it was not fitted to along these (source, target) pairs."""

    pairs: list[tuple[int, int]]
    flipped: int
    tried: int


class Demonstration(NamedTuple):
    """The images that a trigger was tried on, their classes without and with it, and which went where it aimed."""

    images: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    flipped: np.ndarray


@dataclass(frozen=True)
class Exhibits:
    """What a page needs beyond the verdict."""

    evidence: dict[str, Evidence]
    class_names: list[str] | None
    settings: dict[str, Any]
    clean: list[float]
    backdoored: list[float]
    thresholds: tuple[float, float]
    demonstration: Demonstration | None


@dataclass(frozen=True)
class Verdict:
    """The fields are described in docs/api.md."""

    model: str
    verdict: str
    probability: float | None = None
    suspect_class: int | None = None
    suspect_name: str | None = None
    source_classes: list[int] | None = None
    trigger: Trigger | None = None
    reasons: list[str] = field(default_factory=list)
    q: float | None = None
    q_class: int | None = None
    q_tail: float | None = None
    preprocessing: str | None = None
    skipped: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    contributions: dict[str, float] = field(default_factory=dict)
    topology: dict[str, float] | None = None
    case: str | None = None
    passes: int = 0
    seed: int | None = None
    in_training_set: bool = False
    sha256: str | None = None
    detector: str | None = None
    version: str = __version__
    all_to_all: AllToAll | None = None
    features: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    exhibits: Exhibits | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The object that `scan --json` prints."""
        record = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        if self.trigger:
            record["trigger"] = {item.name: getattr(self.trigger, item.name) for item in fields(Trigger) if item.repr}
        if self.all_to_all:
            record["all_to_all"] = asdict(self.all_to_all)
        return record


def exit_status(verdicts: Iterable[str], fail_on: str = "inconclusive") -> int:
    seen = set(verdicts) - ({INCONCLUSIVE} if fail_on == "suspected" else set())
    return next((status for verdict, status in EXIT_STATUS.items() if verdict in seen), 0)
