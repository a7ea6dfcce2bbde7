"""Makes a round: many labelled models, seeded, resumable and in parallel."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trojanscan.errors import ScanError
from trojanscan.files import write_text
from trojanscan.forge.data import data_name, data_shape, pictures
from trojanscan.forge.nets import check_architecture
from trojanscan.forge.recipe import (
    DRAWN,
    MAPPING_SHARES,
    SMALL_NETS,
    TRIGGER_SHARES,
    Attack,
    Menu,
    draw_attack,
    draw_recipe,
    same_round,
)
from trojanscan.forge.store import write_metadata, write_model
from trojanscan.forge.training import train
from trojanscan.hardware import choose_device
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.worker import Failure

# Only the attack and the starting weights are redrawn: new settings would favour those that suit a backdoor.
ATTEMPTS = 3


@dataclass(frozen=True)
class Order:
    """One model to make."""

    root: Path
    seed: int
    index: int
    menu: Menu
    device: str | None

    @property
    def folder(self) -> Path:
        return self.root / "models" / f"id-{self.index:08d}"

    @property
    def dropped(self) -> Path:
        return self.root / "dropped" / f"id-{self.index:08d}.json"


@dataclass(frozen=True)
class Round:
    """The rows of METADATA.csv, how many models never trained well enough, and the errors of those that broke."""

    rows: list[dict[str, Any]]
    dropped: int
    errors: list[str]


def make_model(order: Order) -> None:
    if order.folder.exists():
        return
    menu, device = order.menu, choose_device(order.device)
    rng = np.random.default_rng([order.seed, order.index])
    recipe = draw_recipe(rng, menu, [data_shape(source) for source in menu.data])
    if recipe.architecture in SMALL_NETS:
        torch.set_num_threads(1)  # rounding depends on the thread count, and so would the model that a seed gives
    poisoned = rng.random() < menu.poisoned_share
    source = next(source for source in menu.data if data_name(source) == recipe.data)
    for _ in range(ATTEMPTS):
        data, held_out = (pictures(recipe, source, held_out=flag, device=device) for flag in (False, True))
        attack = draw_attack(rng, menu, recipe.classes) if poisoned else Attack()
        model, quality = train(recipe, attack, data, held_out, menu.initial_weights)
        if quality.acceptable(recipe.classes):
            write_model(order.folder, model, recipe, attack, quality, held_out)
            return
        if not quality.attack_failed:
            break
        recipe = replace(recipe, seed=int(rng.integers(2**31)))
    write_text(order.dropped, json.dumps({"recipe": asdict(recipe), "attack": asdict(attack)} | asdict(quality)))


def _claim(root: Path, seed: int, menu: Menu) -> None:
    """Refuse to mix two rounds in one folder."""
    named = replace(
        menu,
        data=tuple(map(data_name, menu.data)),
        initial_weights=menu.initial_weights and Path(menu.initial_weights).name,
    )
    wanted, path = json.dumps({"seed": seed} | asdict(named), indent=1), root / "RECIPE.json"
    if path.exists() and not same_round(path.read_text(), wanted):
        raise ScanError(f"{root} was begun with the other settings in {path.name}: repeat them, or use a new folder")
    if not path.exists() and root.exists() and any(root.iterdir()):
        raise ScanError(f"{root} holds other files: give a new or empty folder")
    write_text(path, wanted)


def make_round(root: Path, count: int, seed: int, menu: Menu, executor: Executor) -> Round:
    """Try `count` recipes. A larger count later adds to the round."""
    menu = replace(
        menu,
        data=tuple(source if source in DRAWN else str(Path(source).resolve()) for source in menu.data),
        initial_weights=menu.initial_weights and str(Path(menu.initial_weights).resolve(strict=True)),
    )
    if len(set(map(data_name, menu.data))) < len(set(menu.data)):
        raise ScanError("two data sets have the same name: rename one")
    for source in menu.data:
        data_shape(source)
    for name in menu.architectures:
        check_architecture(name)
    for asked, known in ((menu.triggers, TRIGGER_SHARES), (menu.mappings, MAPPING_SHARES)):
        if unknown := set(asked) - set(known):
            raise ScanError(f"there is no kind {min(unknown)!r}: choose from {', '.join(known)}")
    _claim(root, seed, menu)
    orders = [Order(root.resolve(), seed, index, menu, executor.device) for index in range(count)]
    waiting = [order for order in orders if not order.folder.exists() and not order.dropped.exists()]
    errors = [
        f"{waiting[index].folder.name}: {outcome.message}"
        for index, outcome in executor.run(make_model, waiting, "training")
        if isinstance(outcome, Failure)
    ]
    return Round(write_metadata(root), sum(order.dropped.exists() for order in orders), errors)
