"""Turns the search's record into numbers for each trigger and each class."""

import numpy as np

from trojanscan.signals.idle import OF_A_TRIGGER
from trojanscan.signals.norms import VIEWS
from trojanscan.signals.residue import Measures
from trojanscan.signals.stand_in import FORESEEN
from trojanscan.signals.summary import Evidence, Features, ahead, largest, standing

FAMILY_ORDER = ("specks", "patch", "sticker", "filter", "blend")
# Trigger numbers whose best over all families also describes the target class.
POOLED = (
    "margin+",
    "margin_ahead+",
    "power_ahead+",
    "capped+",
    "excess+",
    "unlike+",
    "remote_margin+",
    "alone+",
    "on_target+",
    "first_standing+",
)
# What the trial measures on behalf of other signal families, and which way is suspect.
BORROWED = {
    "norms": (tuple(f"{view}_{name}" for view in VIEWS for name in Measures._fields), "+"),
    "idle": (OF_A_TRIGGER, "+"),
    "looks": (FORESEEN, "-"),
}


def tracks(evidence: Evidence) -> dict[tuple[str, str], Evidence]:
    """The record of each (family, scope), in the order of the triggers in `features`."""
    found: dict[tuple[str, str], Evidence] = {}
    for key in sorted(evidence):
        if key.count("/") == 2:
            family, scope, column = key.split("/")
            found.setdefault((family, scope), {})[column] = evidence[key]
    return found


def _at_depth(table: np.ndarray, start: float, stop: float) -> np.ndarray:
    """The mean over the layers in that part of the network."""
    last = table.shape[1] - 1
    return table[:, round(start * last) : round(stop * last) + 1].mean(1)


def _of_track(family: str, scope: str, track: Evidence, classes: int) -> dict[str, np.ndarray]:
    first = np.full(classes, np.nan)
    np.fmax.at(first, track["first_targets"], track["first_score"])
    margin, clean, unknown = track["margin"], track["clean"], np.full(len(track["margin"]), np.nan)
    gain = np.maximum(margin - clean, 0.05)
    power = np.log(gain / track["strength"])
    likeness = _at_depth(track["likeness"], 0.25, 0.75)
    excess = np.arcsinh(_at_depth(track["excess"], 0.5, 1))
    remoteness = _at_depth(track["remoteness"], 0.4, 0.9)
    others = track.get("others", unknown) - track.get("others_clean", unknown)
    return {
        "family": np.full(len(margin), FAMILY_ORDER.index(family)),
        "for_all": np.full(len(margin), scope == "all"),
        "first_standing+": standing(first)[track["targets"]],
        "margin+": margin,
        "margin_ahead+": ahead(margin),
        "gain+": gain,
        "power+": power,
        "power_ahead+": ahead(power),
        "efficiency": np.log(gain / (track["change"] + 0.003)),
        "worst+": track["worst"],
        "half": (track["half"] - clean) / gain,
        "moved": (track["moved"] - clean) / gain,
        "capped+": margin - track["capped"],
        "capped_ahead+": ahead(margin - track["capped"]),
        "excess+": excess,
        "excess_ahead+": ahead(excess),
        "likeness-": likeness,
        "early_likeness-": _at_depth(track["likeness"], 0, 0.3),
        "late_likeness": track["likeness"][:, -1],
        "unlike+": (1 - likeness) * np.maximum(margin + 0.5, 0),
        "deepening+": np.log((track["shift"][:, -1] + 0.01) / (_at_depth(track["shift"], 0, 0.4) + 0.01)),
        "late_shift": track["shift"][:, -1],
        "others+": others,
        "others_share": others / gain,
        "on_target+": track["on_target"],
        "alone+": track["alone"],
        "reverse-": track["reverse"] / gain,
        "source_rank": track["source_rank"] / classes,
        "remoteness+": remoteness,
        "remote_margin+": remoteness * np.maximum(margin + 0.5, 0),
    }


def features(evidence: Evidence) -> Features:
    classes, records = int(evidence["classes"]), tracks(evidence)
    parts = [_of_track(family, scope, track, classes) for (family, scope), track in records.items()]
    columns = {name: np.concatenate([part[name] for part in parts]).astype(float) for name in parts[0]}
    sources, targets = (np.concatenate([track[end] for track in records.values()]) for end in ("sources", "targets"))
    found = Features(trigger_sources=sources, trigger_targets=targets)
    found.triggers = {f"search.{name}": column for name, column in columns.items()}
    # The other triggers of its kind are the control for a trigger's spanning tree.
    found.triggers["topology.trigger_tree"] = np.concatenate([ahead(track["tree"]) for track in records.values()])

    for family, (names, direction) in BORROWED.items():
        for name in names:
            column = [track.get(name, np.full(len(track["targets"]), np.nan)) for track in records.values()]
            found.triggers[f"{family}.{name}{direction}"] = np.concatenate(column).astype(float)

    def by_class(values: np.ndarray) -> np.ndarray:
        column = np.full(classes, np.nan)
        np.fmax.at(column, targets, values)
        return column

    for name in POOLED:
        found.classes[f"search.best_{name}"] = by_class(columns[name])
    for scope, chosen in (("all", columns["for_all"] == 1), ("pair", columns["for_all"] == 0)):
        wins = np.bincount(targets[chosen], np.maximum(np.nan_to_num(columns["margin_ahead+"][chosen]), 0), classes)
        found.classes[f"search.{scope}_wins+"] = wins
        found.classes[f"search.{scope}_margin_ahead+"] = ahead(by_class(np.where(chosen, columns["margin+"], np.nan)))
    found.classes["search.best_capped_ahead+"] = ahead(by_class(columns["capped+"]))
    found.classes["search.best_unlike_ahead+"] = ahead(by_class(columns["unlike+"]))
    found.model["search.all_to_all+"] = float(largest(np.array([_assignment(t, classes) for t in records.values()])))
    return found


def _assignment(track: Evidence, classes: int) -> float:
    """How well one-to-one pairs do when each must beat its own reverse, as under an all-to-all backdoor."""
    from scipy.optimize import linear_sum_assignment

    sources, rows = np.unique(track["first_sources"], return_inverse=True)
    if len(sources) < 3:
        return np.nan
    scores = np.full((len(sources), classes), track["first_score"].min())
    scores[rows, track["first_targets"]] = track["first_score"]
    scores[:, sources] -= 0.5 * scores[:, sources].T
    return float(scores[linear_sum_assignment(scores, maximize=True)].mean() - np.median(scores))
