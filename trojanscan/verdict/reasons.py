"""Says in plain words what each family of signals saw."""

import numpy as np

from trojanscan.signals.summary import Evidence
from trojanscan.verdict.result import Verdict

TRIGGER_WORDS = {
    "sticker": "a one-colour sticker",
    "patch": "a small patch",
    "specks": "a few specks",
    "filter": "a colour filter",
    "blend": "a faint overlay",
}
# For each family: what it means when it raises the probability, and when it lowers it.
GENERAL = {
    "weights": ("{0}'s last-layer weights are shaped unlike the others'", "no last-layer row has a suspicious shape"),
    "idle": (
        "{0}'s last-layer weights reward features that its own images do not show",
        "each class's last-layer weights match its own images",
    ),
    "pairs": (
        "{0} leans one-sidedly on another class's images",
        "no class leans one-sidedly on another's images",
    ),
    "logits": ("grey patches move the scores unusually far", "grey patches move the scores no more than usual"),
    "topology": (
        "the neurons' correlations have a shape more common in backdoored models",
        "the neurons' correlations have an ordinary shape",
    ),
    "graph": (
        "the neurons' strongest links are arranged as in backdoored models",
        "the neurons' strongest links are arranged in an ordinary way",
    ),
    "norms": (
        "the batch norms remember training images unlike the examples, of a kind that leads to {0}",
        "the batch norms' statistics show no trace of a trigger",
    ),
    "scouting": (
        "triggers fitted to the batch norms' statistics alone lead to {0}",
        "triggers fitted to the batch norms' statistics lead to no class",
    ),
    "stimuli": (
        "random stickers, filters or noise push images towards {0} more than towards others",
        "random stickers, filters and noise do not single out a class",
    ),
    "looks": (
        "the best trigger for {0} does not give images that class's own colours or shapes",
        "the best trigger works in part by giving images its target's own colours or shapes",
    ),
    "permutation": (
        "one trigger sends classes each to a different class",
        "no trigger was found that sends each class to a different class",
    ),
    "synthesis": ("{0} is unusually easy to reach from noise", "no class is unusually easy to reach from noise"),
}


def class_label(index: int, names: list[str] | None) -> str:
    return f"class {index} ({names[index]})" if names and index < len(names) else f"class {index}"


def _sentence(family: str, raises: bool, verdict: Verdict, suspect: str, names: list[str] | None) -> str | None:
    if family == "q":
        if verdict.q is None or verdict.q_class is None:
            return None
        figures = f"Dixon's Q {verdict.q:.2f}, chance {verdict.q_tail:.2g}"
        if verdict.q_tail is not None and verdict.q_tail < 0.1:
            return f"{class_label(verdict.q_class, names)}'s last-layer weights have an outlying mean ({figures})"
        return f"the mean last-layer weight {f'of {suspect} is high' if raises else 'singles out no class'} ({figures})"
    if family == "permutation" and raises and verdict.trigger and (found := verdict.all_to_all):
        counts = f"{found.flipped} of {found.tried} unseen images"
        return f"{TRIGGER_WORDS[verdict.trigger.family]} turned {counts}, each class into a different one"
    if family == "search" and raises and not verdict.all_to_all and (trigger := verdict.trigger):
        sources = "other classes" if trigger.source is None else class_label(trigger.source, names)
        kind = "synthesised" if verdict.case == "no-examples" else "unseen"
        counts = f"{trigger.flipped} of {trigger.tried} {kind} images"
        return f"{TRIGGER_WORDS[trigger.family]} turned {counts} of {sources} into {suspect}"
    if family == "search":
        return f"images are {'unusually easy' if raises else 'no easier than usual'} to push towards {suspect}"
    return GENERAL[family][not raises].format(suspect) if family in GENERAL else None


def reasons(verdict: Verdict, suspect: int, names: list[str] | None) -> list[str]:
    """The three strongest contributions, each marked with the way in which it moved the probability."""
    strongest = sorted(verdict.contributions.items(), key=lambda item: -abs(item[1]))
    label = class_label(suspect, names)
    sentences = [(value > 0, _sentence(name, value > 0, verdict, label, names)) for name, value in strongest if value]
    return [f"{'Raises' if up else 'Lowers'} the score: {text}" for up, text in sentences if text][:3]


def topology_summary(evidence: Evidence) -> dict[str, float]:
    """What the diagrams were computed on, and the cost of their approximation."""
    return {
        "diagrams": int(evidence["constant"].size),
        "neurons": int(evidence["neurons"]),
        "mean_constant_neurons": round(float(evidence["constant"].mean()), 1),
        "landmark_error_bound": round(float(np.max(evidence["bound"])), 4),
    }
