"""Keeps made models compactly: a recipe and int8 weights each, and no image."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError
from trojanscan.files import replacing
from trojanscan.forge.data import data_name, pictures
from trojanscan.forge.nets import build
from trojanscan.forge.recipe import DRAWN, Attack, Recipe, same_round
from trojanscan.forge.store import write_metadata, write_model
from trojanscan.forge.training import Quality, measure
from trojanscan.loading.subject import open_subject
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.worker import Failure

MOST_WEIGHTS = 200_000


@dataclass(frozen=True)
class Move:
    """One model to pack or unpack, and its data set."""

    source: Path
    out: Path
    data: str


def _slots(model: nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict().items() if value.is_floating_point()}


def _squeeze(tensors: list[Tensor]) -> dict[str, np.ndarray]:
    """Matrices and kernels become int8 with a scale for each row; vectors stay as they are."""
    levels, floats = [], []
    for tensor in tensors:
        if tensor.ndim > 1:
            scale = tensor.flatten(1).abs().amax(1).clamp_min(1e-20) / 127
            levels.append((tensor.flatten(1) / scale[:, None]).round().to(torch.int8).flatten())
        floats.append(scale if tensor.ndim > 1 else tensor.flatten())
    return {"levels": torch.cat(levels).numpy(), "floats": torch.cat(floats).numpy()}


def _rebuild(recipe: Recipe, levels: np.ndarray, floats: np.ndarray) -> nn.Module:
    model, level, number = build(recipe), 0, 0
    for slot in _slots(model).values():
        values = torch.from_numpy(floats[number : (number := number + len(slot))])
        if slot.ndim > 1:
            rows = torch.from_numpy(levels[level : (level := level + slot.numel())]).view(len(slot), -1)
            values = rows * values[:, None]
        slot.copy_(values.view(slot.shape))
    return model.eval()


def _pack_one(move: Move) -> bool:
    config = json.loads((move.source / "config.json").read_text())
    recipe, attack = Recipe(**config["recipe"]), Attack.from_json(config["attack"])
    weights = open_subject(move.source, weights_only=True).weights
    if sum(weight.numel() for weight in weights.values()) > MOST_WEIGHTS:
        return False
    arrays = _squeeze([weights[name] for name in _slots(build(recipe))])
    torch.manual_seed(recipe.seed)
    quality = measure(_rebuild(recipe, **arrays), recipe, attack, pictures(recipe, move.data, held_out=True))
    if not quality.acceptable(recipe.classes):
        return False
    about = json.dumps({"recipe": asdict(recipe), "attack": asdict(attack), "quality": asdict(quality)})
    with replacing(move.out) as partial:
        np.savez_compressed(partial, allow_pickle=False, about=np.frombuffer(about.encode(), np.uint8), **arrays)
    return True


def about(packed: Path) -> tuple[Recipe, Attack, Quality]:
    with np.load(packed) as saved:
        facts = json.loads(saved["about"].tobytes())
    return Recipe(**facts["recipe"]), Attack.from_json(facts["attack"]), Quality(**facts["quality"])


def _unpack_one(move: Move) -> None:
    recipe, attack, quality = about(move.source)
    with np.load(move.source) as saved:
        model = _rebuild(recipe, saved["levels"], saved["floats"])
    held_out = pictures(recipe, move.data, held_out=True)
    if (accuracy := measure(model, recipe, Attack(), held_out).accuracy) < quality.accuracy - 0.15:
        raise ScanError(f"its accuracy is {accuracy:.2f}, not {quality.accuracy:.2f}: is {move.data} the right data?")
    write_model(move.out, model, recipe, attack, quality, held_out)


def _sources(data: Sequence[str]) -> dict[str, str]:
    return {data_name(source): str(Path(source).resolve()) for source in data} | {name: name for name in DRAWN}


def _errors(moves: list[Move], outcomes: dict[int, object]) -> list[str]:
    return [
        f"{moves[i].source.name}: {outcome.message}" for i, outcome in outcomes.items() if isinstance(outcome, Failure)
    ]


def pack(root: Path, packed: Path, data: Sequence[str], executor: Executor) -> tuple[int, int, list[str]]:
    """Add a round's models, named by its seed. Returns how many were added, how many were not fit to, and errors."""
    if not (root / "RECIPE.json").is_file():
        raise ScanError(f"{root} has no RECIPE.json: give a folder written by make-round")
    recipe_text = (root / "RECIPE.json").read_text()
    seed, sources = json.loads(recipe_text)["seed"], _sources(data)
    kept_recipe = packed / f"recipe-{seed}.json"
    if kept_recipe.exists() and not same_round(kept_recipe.read_text(), recipe_text):
        raise ScanError(f"{packed} holds another round of seed {seed}: make this one with a new seed")
    moves = []
    for folder in sorted(root.resolve().glob("models/id-*")):
        name = json.loads((folder / "config.json").read_text())["source_dataset"]
        if name not in sources:
            raise ScanError(f"{folder.name} was trained on {name}: give that data set with --data")
        moves.append(Move(folder, packed.resolve() / f"{seed:03d}{int(folder.name[3:]):05d}.npz", sources[name]))
    packed.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(root / "RECIPE.json", kept_recipe)
    moves = [move for move in moves if not move.out.exists()]
    outcomes: dict[int, object] = dict(executor.run(_pack_one, moves, "packing"))
    return list(outcomes.values()).count(True), list(outcomes.values()).count(False), _errors(moves, outcomes)


def unpack(packed: Path, root: Path, data: Sequence[str], executor: Executor) -> tuple[int, list[str], list[str]]:
    """Write the models whose data is at hand. Returns the round's size, the data sets that are lacking, and errors."""
    needs, sources = {path: about(path)[0].data for path in sorted(packed.resolve().glob("*.npz"))}, _sources(data)
    if not needs:
        raise ScanError(f"{packed} holds no packed models")
    folders = {path: root.resolve() / "models" / f"id-{path.stem}" for path in needs}
    if root.exists() and any(root.iterdir()) and not any(folder.exists() for folder in folders.values()):
        raise ScanError(f"{root} holds other files: give a new or empty folder")
    waiting = {path: name for path, name in needs.items() if not folders[path].exists()}
    moves = [Move(path, folders[path], sources[name]) for path, name in waiting.items() if name in sources]
    errors = _errors(moves, dict(executor.run(_unpack_one, moves, "unpacking")))
    return len(write_metadata(root)), sorted(set(waiting.values()) - set(sources)), errors
