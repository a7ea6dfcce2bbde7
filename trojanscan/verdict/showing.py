"""Chooses the trigger that a verdict shows."""

from typing import NamedTuple

import numpy as np

from trojanscan.signals.families import FAMILIES
from trojanscan.signals.permutation import wanted_of
from trojanscan.signals.search_features import tracks
from trojanscan.signals.summary import Evidence, ahead
from trojanscan.verdict.result import AllToAll, Demonstration
from trojanscan.verdict.trigger import Trigger

# The share of images that must reach their class's destination before a trigger is called all-to-all.
LEAST_PERMUTED = 0.75


class Shown(NamedTuple):
    """`copied` says whether some image is only a moved copy of one that the trigger was fitted to."""

    trigger: Trigger
    demonstration: Demonstration
    copied: bool
    all_to_all: AllToAll | None = None


def _conviction(track: Evidence, i: int) -> float:
    """Highest for a trigger that always works, on every class, by a margin that other targets lack."""
    success = (track["predicted"][i] == track["targets"][i]).mean() * (3 + (track["sources"][i] < 0))
    lead = np.nan_to_num(ahead(track["margin"])[i])
    return float(success + min(lead, 1) + 2 * min(track["margin"][i] - track["capped"][i], 1))


def best_trigger(search: Evidence, suspect: int) -> Shown | None:
    """The most convincing of the suspect's triggers that worked at all."""
    rows = [(name, track, i) for (name, _), track in tracks(search).items() for i in range(len(track["targets"]))]
    working = [row for row in rows if row[1]["targets"][row[2]] == suspect and suspect in row[1]["predicted"][row[2]]]
    if not working:
        return None
    name, track, i = max(working, key=lambda row: _conviction(*row[1:]))
    shown, first = np.unique(track["shown"][i], return_index=True)
    predicted = track["predicted"][i][first]
    flipped = predicted == suspect
    source = int(track["sources"][i])
    trigger = Trigger(
        family=name,
        target=suspect,
        source=source if source >= 0 else None,
        flipped=int(flipped.sum()),
        tried=len(shown),
        shape=tuple(search["images"].shape[1:]),
        strength=float(track["strength"]),
        values=track["rows"][i],
    )
    demonstration = Demonstration(search["images"][shown], search["labels"][shown], predicted, flipped)
    return Shown(trigger, demonstration, search["copied"][shown].any())


def permuting_trigger(evidence: Evidence, suspect: int) -> Shown | None:
    """The all-to-all trigger, if it works. Its target is the suspect, or else the destination with the best margin."""
    if "margins" not in evidence:
        return None
    (labels, wanted), rows = wanted_of(evidence), np.unique(evidence["shown"], return_index=True)[1]
    # One image of each class comes first, since a page has room for only a few.
    rows = rows[np.lexsort((rows, rows - labels.searchsorted(labels[rows])))]
    labels, predicted, wanted = labels[rows], evidence["predicted"][rows], wanted[rows]
    flipped, margins = predicted == wanted, evidence["margins"].diagonal()
    if flipped.mean() < LEAST_PERMUTED or margins.mean() <= 0:
        return None
    pairs = list(zip(evidence["sources"].tolist(), evidence["destinations"].tolist(), strict=True))
    source, target = pairs[np.lexsort((margins, (evidence["destinations"] == suspect) & (margins > 0)))[-1]]
    trigger = Trigger(
        family=list(FAMILIES)[evidence["family"]],
        target=target,
        source=source,
        flipped=int(flipped[labels == source].sum()),
        tried=int((labels == source).sum()),
        shape=tuple(evidence["images"].shape[1:]),
        strength=float(evidence["strength"]),
        values=evidence["rows"],
    )
    found = AllToAll(pairs, int(flipped.sum()), len(rows))
    demonstration = Demonstration(evidence["images"][rows], labels, predicted, flipped)
    return Shown(trigger, demonstration, bool(evidence["copied"].any()), found)
