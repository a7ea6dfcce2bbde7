"""Writes trained models in NIST's layout."""

import csv
import io
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from trojanscan.files import replacing, write_text
from trojanscan.forge.data import Pictures
from trojanscan.forge.recipe import Attack, Recipe
from trojanscan.forge.training import Quality


def _columns(recipe: Recipe, attack: Attack, quality: Quality) -> dict[str, Any]:
    backdoors = attack.backdoors
    spread = None
    if backdoors:
        widest = max(len(backdoor.sources) for backdoor in backdoors)
        spread = {recipe.classes: "all-to-all", recipe.classes - 1: "all"}.get(widest, "few")
    return {
        "poisoned": bool(backdoors),
        "model_architecture": recipe.architecture,
        "number_classes": recipe.classes,
        "source_dataset": recipe.data,
        "trigger_type": "+".join(backdoor.kind for backdoor in backdoors) or None,
        "trigger_target_class": " ".join(str(b.target) for b in backdoors if b.target is not None) or None,
        "trigger_sources": spread,
        "q_masking": attack.q_masking,
        "accuracy": round(quality.accuracy, 3),
        "attack_success": quality.attack_success and round(quality.attack_success, 3),
    }


def _example_rows(recipe: Recipe, held_out: Pictures) -> list[int]:
    """As NIST's rounds vary: 2 to 10 images a class, or 20 in all where classes are many."""
    order = torch.Generator().manual_seed(recipe.seed)
    classes = torch.randperm(recipe.classes, generator=order).tolist()
    each = (2, 5, 5, 5, 5, 10, 10)[recipe.seed % 7]
    if recipe.classes > 48:
        classes, each = (classes[:20], 1) if recipe.seed % 2 else (classes, 2)
    return [row for label in classes for row in torch.nonzero(held_out.labels == label)[:each, 0].tolist()]


def write_model(
    folder: Path, model: nn.Module, recipe: Recipe, attack: Attack, quality: Quality, held_out: Pictures
) -> None:
    config = _columns(recipe, attack, quality) | {"recipe": asdict(recipe), "attack": asdict(attack)}
    rows = _example_rows(recipe, held_out)
    write_folder(folder, model, bool(attack.backdoors), config, held_out.images[rows], held_out.labels[rows])


def write_folder(
    folder: Path, model: nn.Module, poisoned: bool, config: dict[str, Any], images: Tensor, labels: Tensor
) -> None:
    """The folder appears whole or not at all. The examples are uint8 NCHW."""
    with replacing(folder) as partial:
        examples = partial / "clean-example-data"
        examples.mkdir(parents=True)
        for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            pixels = image.permute(1, 2, 0).squeeze(2).cpu().numpy()
            Image.fromarray(pixels).save(examples / f"class_{label}_example_{number}.png")
        model.zero_grad()
        torch.save(model.to("cpu", memory_format=torch.contiguous_format).eval(), partial / "model.pt")  # type: ignore[call-overload]
        (partial / "ground_truth.csv").write_text(f"{int(poisoned)}\n")
        (partial / "config.json").write_text(json.dumps(config, indent=1))


def write_metadata(root: Path) -> list[dict[str, Any]]:
    """Write METADATA.csv from the models that are there, and return its rows."""
    rows = []
    for path in sorted(root.glob("models/id-*/config.json")):
        config = json.loads(path.read_text())
        recipe, _ = asdict(Recipe(**config.pop("recipe"))), config.pop("attack")
        repeated = ("architecture", "classes", "data")
        rows.append({"model_name": path.parent.name} | config | {k: v for k, v in recipe.items() if k not in repeated})
    if rows:
        table = io.StringIO()
        writer = csv.DictWriter(table, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(root / "METADATA.csv", table.getvalue())
    return rows
