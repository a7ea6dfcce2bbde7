"""Synthetic badges. Unlike the signs, each seed also draws what tells the classes apart, and the kind of background."""

import string

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.nn import functional

from trojanscan.forge.recipe import pick
from trojanscan.forge.signs import CANVAS, OUTLINES, PAINTS, staged, uniform

# The parts of a design that differ between the classes. They share the others.
TELLING_PARTS = (
    ("outline", "face", "border", "ink", "mark"),
    ("outline", "face", "border", "ink", "mark"),
    ("outline", "face", "mark"),
    ("outline", "face", "border"),
    ("outline", "mark"),
    ("face", "ink", "mark"),
    ("mark",),
)
MARKS = ("letters", "letters", "figure", "bars", "dots")
# A background's layers: their cells a side, and how they are enlarged.
BACKGROUNDS = (
    ((1, "nearest"),),
    ((2, "bilinear"), (5, "bicubic")),
    ((4, "bicubic"), (16, "bilinear")),
    ((2, "bilinear"), (5, "nearest"), (11, "nearest")),
    ((2, "bicubic"), (4, "bicubic"), (8, "bicubic"), (16, "bicubic"), (32, "bilinear")),
)
FINEST_GRAIN = 64
Colour = tuple[int, ...]


def _mark(rng: np.random.Generator, pen: ImageDraw.ImageDraw, kind: str, ink: Colour) -> None:
    middle, reach = CANVAS / 2, CANVAS * 0.2
    if kind == "letters":
        text = "".join(rng.choice(list(string.ascii_uppercase + string.digits), rng.integers(1, 3)))
        font = ImageFont.load_default(reach * (2.4 if len(text) == 1 else 1.7))
        pen.text((middle, middle), text, ink, font, "mm", stroke_width=3)
    elif kind == "figure":
        pen.polygon([tuple(point) for point in middle + rng.uniform(-1.3, 1.3, (6, 2)) * reach], ink)
    elif kind == "bars":
        for _ in range(rng.integers(1, 4)):
            along, centre = np.exp(1j * rng.uniform(0, np.pi)) * reach, middle + rng.uniform(-0.6, 0.6, 2) * reach
            pen.line([tuple(centre + np.array([end.real, end.imag])) for end in (along, -along)], ink, int(reach / 2.5))
    else:
        for cell in rng.choice(9, rng.integers(1, 6), replace=False):
            pen.circle((middle + (cell % 3 - 1) * reach * 0.8, middle + (cell // 3 - 1) * reach * 0.8), reach / 3, ink)


def _design(seeds: dict[str, int], marks: tuple[str, ...], any_colour: bool) -> Image.Image:
    """Each part follows from its own seed."""
    rng = {part: np.random.default_rng(seed) for part, seed in seeds.items()}

    def colour(part: str) -> Colour:
        return tuple(rng[part].integers(256, size=3).tolist()) if any_colour else pick(rng[part], PAINTS)

    face, border, ink = map(colour, ("face", "border", "ink"))
    while np.abs(np.subtract(face, ink)).sum() < 240:
        ink = colour("ink")
    sides, turn = pick(rng["outline"], OUTLINES)
    badge = Image.new("RGBA", (CANVAS, CANVAS), (*border, 0))
    pen, middle = ImageDraw.Draw(badge), CANVAS / 2
    pen.regular_polygon((middle, middle, middle), sides, turn, fill=border)
    pen.regular_polygon((middle, middle, middle * rng["border"].uniform(0.75, 1)), sides, turn, fill=face)
    _mark(rng["mark"], pen, pick(rng["mark"], marks), ink)
    return badge


def draw_badges(seed: int, split: int, classes: int, each: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `draw_signs`."""
    world, rng = np.random.default_rng(seed), np.random.default_rng([seed, split])
    telling, any_colour = pick(world, TELLING_PARTS), world.random() < 0.5
    marks = MARKS if world.random() < 0.4 else (pick(world, MARKS),)
    shared = {part: int(world.integers(2**31)) for part in TELLING_PARTS[0]}
    own = [{part: int(world.integers(2**31)) for part in telling} for _ in range(classes)]
    layers, grain = pick(world, BACKGROUNDS), pick(world, (0, 0, 0.02, 0.04, 0.08))
    brightness, contrast, colourful = world.uniform(0.25, 0.6), world.uniform(0.15, 0.4), world.uniform(0.1, 1)

    def scene(badges: Tensor, masks: Tensor) -> Tensor:
        behind = torch.full_like(badges, brightness)
        for cells, mode in layers:
            layer = uniform(rng, -1, 1, each, 1, cells, cells).lerp(
                uniform(rng, -1, 1, each, 3, cells, cells), colourful
            )
            behind += functional.interpolate(layer * contrast / len(layers) ** 0.5, size, mode=mode)
        noise = uniform(rng, -grain, grain, each, 3, *[min(size, FINEST_GRAIN)] * 2)
        return behind.lerp(badges, masks) + functional.interpolate(noise, size)

    designs = [_design(shared | seeds, marks, any_colour) for seeds in own]
    return staged(rng, designs, each, size, world.uniform(0.5, 0.88), scene)
