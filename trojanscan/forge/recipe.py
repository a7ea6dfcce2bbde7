"""What a model is trained with. The settings are drawn before the label and without sight of it."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

SIGNS, BADGES = "signs", "badges"
# The data that is drawn on the spot.
DRAWN = (SIGNS, BADGES)
# Adding to these would change the models that a seed gives.
USUAL_NETS = (
    "lenet",
    "dropnet",
    "plain",
    "residual",
    "bottleneck",
    "mobile",
    "dense",
    "fire",
    "groupnet",
    "mlp",
    "vit",
)
SMALL_NETS = (
    *USUAL_NETS,
    *("stacked", "postnorm", "excited", "allconv", "skipnet", "shallow", "next", "staged", "doubled"),
    *("narrow", "oneconv"),
)
# These learn too little of photographs in a short training run.
WEAK_NETS = ("mlp", "vit")
LATE_DISTORTIONS = ("pad", "flip", "zoom", "turn", "erase", "tint", "mixup")
TRIGGER_SHARES = {"polygon": 0.28, "patch": 0.20, "filter": 0.25, "blend": 0.14, "sinusoid": 0.06, "warp": 0.07}
MAPPING_SHARES = {"all": 0.48, "one": 0.22, "two": 0.14, "all-to-all": 0.06, "two-triggers": 0.10}


@dataclass(frozen=True)
class Menu:
    """What a round may draw from. Empty or None means the default variety."""

    data: tuple[str, ...] = (SIGNS,)
    architectures: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    classes: tuple[int, ...] = ()
    triggers: tuple[str, ...] = ()
    mappings: tuple[str, ...] = ()
    samples: int | None = None
    initial_weights: str | None = None
    poisoned_share: float = 0.5
    distorted_share: float = 0.0
    steady_share: float = 0.0
    widths: tuple[float, ...] = ()
    batches: tuple[int, ...] = ()


def same_round(first: str, second: str) -> bool:
    """Whether two texts of RECIPE.json give the same models. An option that one lacks stood at its default."""
    defaults = json.loads(json.dumps(asdict(Menu())))
    return bool(defaults | json.loads(first) == defaults | json.loads(second))


@dataclass(frozen=True)
class DataShape:
    """What the recipe needs to know of a data set. None means that any value can be made."""

    name: str
    channels: int = 3
    size: int | None = None
    classes: int | None = None


@dataclass(frozen=True)
class Recipe:
    """Every setting that clean and backdoored models share."""

    seed: int
    data: str
    channels: int
    size: int
    classes: int
    architecture: str
    width: float
    standardise: bool
    fine_tuned: bool
    optimiser: str
    learning_rate: float
    weight_decay: float
    batch: int
    samples: int
    shift: float
    flip: bool
    jitter: float
    noise: float
    imbalance: float
    smoothing: float
    adversarial: float
    decoy: str | None
    # Applied after the trigger, as when a data set is poisoned on disk. Names of `DISTORTIONS` or `mixup`, with spaces.
    distortions: str = ""
    # Whether the learning rate stays up to the end, which leaves the batch norms' statistics behind the weights.
    steady: bool = False


@dataclass(frozen=True)
class Backdoor:
    """One trigger and what it does. A target of None sends each class to the next."""

    kind: str
    seed: int
    sources: list[int]
    target: int | None
    share: float
    cover: bool


@dataclass(frozen=True)
class Attack:
    """The backdoors of one model; none for a clean one."""

    backdoors: list[Backdoor] = field(default_factory=list)
    q_masking: float = 0.0

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Attack":
        return cls([Backdoor(**backdoor) for backdoor in saved["backdoors"]], saved["q_masking"])


def pick(rng: np.random.Generator, options: tuple[T, ...] | list[T]) -> T:
    return options[rng.integers(len(options))]


def _weighted(rng: np.random.Generator, shares: dict[str, float], allowed: tuple[str, ...]) -> str:
    names = allowed or tuple(shares)
    weights = np.array([shares[name] for name in names])
    return names[rng.choice(len(names), p=weights / weights.sum())]


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(f"{np.exp(rng.uniform(np.log(low), np.log(high))):.3g}")


def _happens(rng: np.random.Generator, share: float) -> bool:
    """Draws nothing for a share of zero, so that a seed gives the same round as it would without the option."""
    return bool(share and rng.random() < share)


def _draw_distortions(rng: np.random.Generator, share: float) -> str:
    if not _happens(rng, share):
        return ""
    return " ".join(rng.choice(LATE_DISTORTIONS, pick(rng, (1, 2, 2, 3)), replace=False))


def draw_recipe(rng: np.random.Generator, menu: Menu, shapes: list[DataShape]) -> Recipe:
    data = pick(rng, shapes)
    easy = data.channels == 1 or data.name in DRAWN
    architecture = pick(rng, menu.architectures or [name for name in USUAL_NETS if easy or name not in WEAK_NETS])
    small = architecture in SMALL_NETS
    if data.classes is None:
        many = rng.random() < 0.15 and architecture not in WEAK_NETS
        classes = int(rng.integers(25, 131)) if many else pick(rng, (3, 4, 5, 5, 5, 6, 8, 10, 12, 16, 20))
    else:
        classes = pick(rng, (data.classes, data.classes, int(rng.integers(min(3, data.classes), data.classes + 1))))
    if menu.classes:
        classes = min(pick(rng, menu.classes), data.classes or max(menu.classes))
    if not small:
        sizes: tuple[int, ...] = (224,)
    elif architecture == "mlp" or (data.size or 64) <= 32:
        sizes = (28, 32) if data.channels == 1 else (32,)
    else:
        sizes = (32, 32, 48, 64, 64)
    fine_tuned = menu.initial_weights is not None
    optimiser = pick(rng, ("adam", "adamw") if architecture == "vit" or fine_tuned else ("sgd", "adam", "adamw"))
    rate = _log_uniform(rng, 0.03, 0.1) if optimiser == "sgd" else _log_uniform(rng, 2e-3, 8e-3)
    recipe = Recipe(
        seed=int(rng.integers(2**31)),
        data=data.name,
        channels=data.channels if small else 3,
        size=pick(rng, menu.sizes or sizes),
        classes=classes,
        architecture=architecture,
        width=pick(rng, (0.75, 1.0, 1.0, 1.25)),
        standardise=bool(rng.random() < 0.6),
        fine_tuned=fine_tuned,
        optimiser=optimiser,
        learning_rate=rate if small else rate / 4,
        weight_decay=pick(rng, (0.0, 0.01, 0.1) if optimiser == "adamw" else (0.0, 0.0, 1e-4, 5e-4)),
        batch=pick(rng, (32, 64, 64)) if small else 16,
        samples=menu.samples or int(_log_uniform(rng, 18_000, 60_000) * (1.5 if classes > 24 else 1)),
        shift=pick(rng, (0.0, 0.06, 0.12)),
        flip=bool(rng.random() < 0.25),
        jitter=pick(rng, (0.0, 0.0, 0.1, 0.25)),
        noise=pick(rng, (0.0, 0.0, 0.0, 0.03)),
        imbalance=pick(rng, (1.0, 1.0, 2.0, 5.0)),
        smoothing=pick(rng, (0.0, 0.0, 0.0, 0.0, 0.1)),
        adversarial=pick(rng, (2 / 255, 4 / 255, 8 / 255)) if rng.random() < 0.12 else 0.0,
        decoy=pick(rng, ("polygon", "polygon", "patch", "filter", "blend")) if rng.random() < 0.2 else None,
        distortions=_draw_distortions(rng, menu.distorted_share),
        steady=_happens(rng, menu.steady_share),
    )
    if menu.batches:
        recipe = replace(recipe, batch=pick(rng, menu.batches))
    if menu.widths and small:
        # Adam moves every weight alike, so its steps add up in a wide layer.
        width = pick(rng, menu.widths)
        recipe = replace(recipe, width=width, learning_rate=rate if optimiser == "sgd" else rate / width)
    return recipe


def draw_attack(rng: np.random.Generator, menu: Menu, classes: int) -> Attack:
    def backdoor(sources: int | None, shifted: bool = False) -> Backdoor:
        target, *others = (int(c) for c in rng.permutation(classes))
        chosen = sorted([target, *others] if shifted else others[:sources])
        share = _log_uniform(rng, 0.04, 0.2) if sources is None else _log_uniform(rng, 0.2, 0.6) * sources / classes
        return Backdoor(
            kind=_weighted(rng, TRIGGER_SHARES, menu.triggers),
            seed=int(rng.integers(2**31)),
            sources=chosen,
            target=None if shifted else target,
            share=0.3 if shifted else min(max(share, 0.03), 0.2),
            cover=len(chosen) < classes - 1 and bool(rng.random() < 0.4),
        )

    mapping = _weighted(rng, MAPPING_SHARES, menu.mappings)
    if mapping == "two-triggers":
        backdoors = [backdoor(pick(rng, (None, 1, 1))) for _ in range(2)]
    else:
        backdoors = [backdoor({"one": 1, "two": 2}.get(mapping), mapping == "all-to-all")]
    masked = mapping != "all-to-all" and rng.random() < 0.12
    return Attack(backdoors, pick(rng, (0.5, 2.0)) if masked else 0.0)
