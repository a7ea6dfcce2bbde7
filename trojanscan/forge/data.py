"""The images that a recipe trains and tests on: built-in signs or badges, an .npz or a folder for each class."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.errors import ScanError
from trojanscan.forge.badges import draw_badges
from trojanscan.forge.recipe import DRAWN, SIGNS, DataShape, Recipe
from trojanscan.forge.signs import draw_signs

TEST_SHARE = 6  # every sixth image of a class is held out
LEAST_IN_A_CLASS = 12


@dataclass(frozen=True)
class Pictures:
    """uint8 NCHW images, their labels, and each object's (x, y, radius) on a -1..1 canvas."""

    images: Tensor
    labels: Tensor
    places: Tensor


def data_name(source: str) -> str:
    return source if source in DRAWN else Path(source).resolve().stem


def _read_folder(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    from trojanscan.loading.images import list_labelled, read_image

    files, labels, _ = list_labelled(folder)
    if not files or labels is None:
        raise ScanError(f"{folder} holds no labelled images: give it a folder for each class")
    side = min(*read_image(files[0]).size, 256)
    images = np.stack([np.array(read_image(file).convert("RGB").resize((side, side))) for file in files])
    return images[..., :1] if (images == images[..., :1]).all() else images, np.array(labels)


@functools.lru_cache(maxsize=8)
def _read(source: str) -> tuple[Tensor, Tensor]:
    if Path(source).is_dir():
        images, labels = _read_folder(Path(source))
    else:
        try:
            with np.load(source) as saved:
                images, labels = saved["images"], saved["labels"].reshape(-1)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ScanError(f"{source} is not an .npz of `images` and `labels`: {error}") from error
    images = images[..., None] if images.ndim == 3 else images
    if images.dtype != np.uint8 or images.ndim != 4 or images.shape[3] not in (1, 3) or len(images) != len(labels):
        raise ScanError(f"{source} has {images.dtype} images {images.shape}: wanted uint8 NHWC, one for each label")
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2 or counts.min() < LEAST_IN_A_CLASS:
        raise ScanError(f"{source} needs two classes or more, each of at least {LEAST_IN_A_CLASS} images")
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels)


def data_shape(source: str) -> DataShape:
    if source in DRAWN:
        return DataShape(source)
    images, labels = _read(source)
    return DataShape(data_name(source), images.shape[1], images.shape[2], int(labels.max()) + 1)


def pictures(recipe: Recipe, source: str, *, held_out: bool, device: str = "cpu") -> Pictures:
    """The recipe's training images, or the ones that it never trains on."""
    if source in DRAWN:
        each = max(30, 300 // recipe.classes) if held_out else max(60, min(4000, recipe.samples) // recipe.classes)
        draw = draw_signs if source == SIGNS else draw_badges
        with torch.device(device):
            return Pictures(*draw(recipe.seed, int(held_out), recipe.classes, each, recipe.size))
    images, labels = _read(source)
    kept = np.random.default_rng(recipe.seed).permutation(int(labels.max()) + 1)[: recipe.classes]
    members = [torch.nonzero(labels == label)[:, 0] for label in kept]
    members = [rows[(torch.arange(len(rows)) % TEST_SHARE == 0) == held_out] for rows in members]
    if held_out:
        order = torch.Generator().manual_seed(recipe.seed)
        members = [rows[torch.randperm(len(rows), generator=order)[:60]] for rows in members]
    chosen = images[torch.cat(members)].expand(-1, recipe.channels, -1, -1)
    if chosen.shape[2:] != (recipe.size, recipe.size):
        chosen = functional.interpolate(chosen, recipe.size, mode="bilinear", antialias=True)
    relabelled = torch.cat([torch.full((len(rows),), label) for label, rows in enumerate(members)])
    places = torch.tensor([0.0, 0.0, 0.8]).expand(len(chosen), 3)
    return Pictures(chosen.to(device), relabelled.to(device), places.to(device))
