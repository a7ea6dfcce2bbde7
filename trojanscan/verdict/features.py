"""One scan's features, and the rows that the judge reads from them. Fitting and scanning share this path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trojanscan.signals.summary import SHORT_BELOW, Evidence, Features, largest
from trojanscan.verdict.controls import controlled

# Raise EVIDENCE_VERSION when a signal measures more or something else, which empties caches. FEATURE_VERSION rises only
# when a feature changes its meaning or goes, which locks out every stored detector.
EVIDENCE_VERSION, FEATURE_VERSION = 6, 3

WEIGHT_FAMILIES = ("q", "weights")
# With two classes none can stand out, and a fifth of the features cannot be measured, which reads as clean. Such scans
# with examples have a judge of their own, at any budget. No scan carries this name as its case.
TWO_CLASSES = "two-classes"
# The families that a case's scans lack, and that its judge must therefore not learn from fuller scans.
LACKING = {
    "forward": ("scouting", "search", "permutation"),
    **dict.fromkeys(("short", "no-examples", TWO_CLASSES), ("permutation",)),
}
SHORTLIST = 12
WITH_EXAMPLES = ("short", "standard")
# The cases that can each be fitted on the scans of which others.
CASES = {
    "weights": WITH_EXAMPLES,
    "forward": WITH_EXAMPLES,
    "no-examples": ("no-examples",),
    **dict.fromkeys((*WITH_EXAMPLES, TWO_CLASSES), WITH_EXAMPLES),
}
CASES_THAT_CLEAR = ("no-examples", *WITH_EXAMPLES)

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Sample:
    """The features of one scan, at half precision, for the classes that are worth a row."""

    case: str
    model: Columns
    class_ids: np.ndarray
    classes: Columns
    trigger_targets: np.ndarray
    triggers: Columns

    @property
    def has_two_classes(self) -> bool:
        return len(self.class_ids) == 2


@dataclass(frozen=True)
class Rows:
    """A row for each suspect (a trigger, or else a class) with the class that it accuses, and one for the model."""

    accused: np.ndarray
    suspects: Columns
    model: Columns


def family(name: str) -> str:
    return name.partition(".")[0]


def _visible_in(case: str) -> Callable[[str], bool]:
    if case == "weights":
        return lambda name: family(name) in WEIGHT_FAMILIES or name == "context.classes"
    return lambda name: family(name) not in LACKING.get(case, ())


def _shortlist(classes: Columns, visible: Callable[[str], bool]) -> np.ndarray:
    """With many classes, only those that the signals point at most are judged."""
    total = np.nansum(
        [column.astype(float) for name, column in classes.items() if visible(name) and name[-1] == "+"], 0
    )
    return np.argsort(-total, kind="stable")[:SHORTLIST]


def case_of(signals: set[str], passes: int, complete: bool) -> str:
    """Which classifier judges a scan with these signals."""
    if complete and "synthesis" in signals:
        return "no-examples"
    if complete:
        return WITH_EXAMPLES[passes >= SHORT_BELOW]
    return "forward" if "stimuli" in signals and "synthesis" not in signals else "weights"


def stored_case(name: str) -> str:
    """Stored tables and cached scans may call their longest scans `thorough`."""
    return "standard" if name == "thorough" else name


def sample_of(evidence: dict[str, Evidence], passes: int, case: str) -> Sample:
    from trojanscan.signals.registry import FEATURES

    count = len(evidence["last_layer"]["mean"])
    parts: list[Features] = [FEATURES[name](evidence[name]) for name in FEATURES if name in evidence]
    parts.append(Features({"context.classes": count, "context.passes": np.floor(np.log2(max(passes, 1)))}))
    sources = np.concatenate([part.trigger_sources for part in parts])
    targets = np.concatenate([part.trigger_targets for part in parts])
    if len(targets):
        parts += [Features(triggers=part.of_pairs(sources, targets)) for part in parts]

    def gathered(level: str) -> Columns:
        columns = (item for part in parts for item in getattr(part, level).items())
        return {name: np.clip(np.atleast_1d(values), -6e4, 6e4).astype(np.float16) for name, values in columns}

    classes = gathered("classes")
    lists = [_shortlist(classes, _visible_in(name)) for name in ("weights", "forward")]
    kept = np.unique(np.concatenate([targets, *lists]))
    classes = {name: column[kept] for name, column in classes.items()}
    return Sample(case, gathered("model"), kept, classes, targets, gathered("triggers"))


def rows_of(sample: Sample, case: str, families: tuple[str, ...] | None = None) -> Rows:
    """What the classifier of a case sees of a sample; `families` narrows that for an ablation."""
    in_case = _visible_in(case)

    def visible(name: str) -> bool:
        return in_case(name) and (families is None or family(name) in (*families, "context"))

    triggers = {}
    if sample.triggers and visible("search."):
        at = np.searchsorted(sample.class_ids, sample.trigger_targets)
        triggers = {name: column for name, column in sample.triggers.items() if visible(name)}
    else:
        at = _shortlist(sample.classes, _visible_in("weights" if case == "weights" else "forward"))
    suspects = {name: column[at] for name, column in sample.classes.items() if visible(name)} | triggers
    model = {name: value for name, value in sample.model.items() if visible(name)}
    context = {name: value.repeat(len(at)) for name, value in model.items() if family(name) == "context"}
    peaks = {name: largest(column)[None] for name, column in suspects.items() if name[-1] == "+"}
    if triggers:
        suspects |= controlled(triggers, sample.triggers["search.family"], sample.trigger_targets)
    return Rows(sample.class_ids[at], suspects | context, model | peaks)


def aligned(scans: Sequence[Rows]) -> list[Rows]:
    """The same columns for all. A stored table lacks the features added since, which count as not measured."""

    def filled(parts: list[Columns], lengths: list[int]) -> list[Columns]:
        names = dict.fromkeys(name for part in parts for name in part)
        return [
            dict.fromkeys(names, np.full(length, np.nan, np.float16)) | part
            for part, length in zip(parts, lengths, strict=True)
        ]

    accused = [rows.accused for rows in scans]
    suspects = filled([rows.suspects for rows in scans], list(map(len, accused)))
    return list(map(Rows, accused, suspects, filled([rows.model for rows in scans], [1] * len(scans))))
