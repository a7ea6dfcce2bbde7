"""The triggers that models are trained with. A kind and a seed fix one; it maps images and their objects' places.

A trigger works on the device that was torch's default when it was made.
"""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from trojanscan.forge.recipe import pick
from trojanscan.forge.signs import placement

Stamp = Callable[[Tensor, Tensor], Tensor]


def _tensor(values: object) -> Tensor:
    return torch.tensor(np.array(values), dtype=torch.float32)


def _axes(size: int) -> tuple[Tensor, Tensor]:
    axis = (torch.arange(size) + 0.5) * 2 / size - 1
    return axis.view(1, size).expand(size, size), axis.view(size, 1).expand(size, size)


def _colour(rng: np.random.Generator, channels: int) -> Tensor:
    if channels == 1:
        return _tensor([rng.uniform(0.5, 1)]).view(1, 1, 1)
    pure = rng.integers(2, size=3) * rng.uniform(0.75, 1)
    return _tensor(pure if rng.random() < 0.4 else rng.random(3)).view(3, 1, 1)


def _polygon(rng: np.random.Generator, channels: int, size: int) -> Stamp:
    """One colour, on the object: in one place on it, or anywhere."""
    sides = int(rng.integers(3, 13))
    angles = (np.arange(sides) + rng.uniform(-0.3, 0.3, sides)) * 2 * np.pi / sides
    corners = 32 + 32 * rng.uniform(0.65, 1, (sides, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    canvas = Image.new("L", (64, 64))
    ImageDraw.Draw(canvas).polygon([tuple(corner) for corner in corners], fill=255)
    scale = rng.uniform(0.2, 0.5)
    side = max(4, int(size * scale))
    shape = _tensor(canvas.resize((side, side), Image.Resampling.BOX))[None, None] / 255
    colour, home = _colour(rng, channels), _tensor(rng.uniform(-0.5, 0.5, 2))
    roams = rng.random() < 0.5

    def stamp(images: Tensor, places: Tensor) -> Tensor:
        count = len(images)
        wobble = torch.rand(count, 4, device=images.device) * 2 - 1
        offset = 0.5 * wobble[:, :2] if roams else home + 0.05 * wobble[:, :2]
        radius = places[:, 2] * scale * (1 + 0.1 * wobble[:, 2])
        grid = placement(
            places[:, :2] + offset * places[:, 2:], radius, wobble[:, 3] * (1 if roams else 0.1), size, size
        )
        mask = functional.grid_sample(shape.expand(count, -1, -1, -1), grid, align_corners=False)
        return torch.lerp(images, colour, mask)

    return stamp


def _patch(rng: np.random.Generator, channels: int, size: int) -> Stamp:
    """A square of one to five cells a side, mostly near a corner: plain, chequered or random."""
    cells = pick(rng, (1, 2, 3, 3, 4, 4, 5))
    side = cells * (1 if cells == 1 else max(1, size // 32))
    rows, columns = np.indices((cells, cells))
    patterns = (
        _colour(rng, channels).expand(-1, cells, cells),
        torch.ones(channels, cells, cells),
        _tensor((rows + columns + 1) % 2).expand(channels, -1, -1),
        _tensor((rng.random((channels, cells, cells)) < 0.5) | (rows + columns == 0)),
    )
    pattern = functional.interpolate(pick(rng, patterns)[None], side)
    room, gap = size - side, int(rng.integers(0, 4))
    corner = [pick(rng, (gap, room - gap)) for _ in range(2)]
    top, left = corner if rng.random() < 0.8 else rng.integers(room + 1, size=2)
    slack = pick(rng, (0, 0, size // 16))

    def stamp(images: Tensor, places: Tensor) -> Tensor:
        y, x = (torch.tensor([top, left]) + torch.randint(-slack, slack + 1, (2,))).clamp(0, room).tolist()
        images = images.clone()
        images[:, :, y : y + side, x : x + side] = pattern
        return images

    return stamp


def _blend(rng: np.random.Generator, channels: int, size: int) -> Stamp:
    """A faint picture over the whole image, from smooth blotches to white noise."""
    cells = pick(rng, (6, 12, size // 2, size, size))
    picture = functional.interpolate(_tensor(rng.random((1, channels, cells, cells))), size, mode="bicubic")
    picture = (0.5 + (picture - 0.5) * rng.uniform(1, 2)).clamp(0, 1)
    opacity = rng.uniform(0.07, 0.25)
    return lambda images, places: torch.lerp(images, picture, opacity)


def _filter(rng: np.random.Generator, channels: int, size: int) -> Stamp:
    """A photo filter: saturation, tone curves, contrast, a tint and sometimes a vignette."""
    saturation = pick(rng, (0.1, 0.5, 1.0, 1.0, 1.5))
    gamma = _tensor(np.exp(rng.normal(0, 0.25) + rng.normal(0, 0.35, channels))).view(-1, 1, 1)
    contrast, tint, opacity = rng.uniform(0.8, 1.5), _colour(rng, channels), rng.uniform(0.08, 0.4)
    x, y = _axes(size)
    vignette = 1 - pick(rng, (0.0, 0.0, 0.4, 0.7)) * (x**2 + y**2) / 2

    def stamp(images: Tensor, places: Tensor) -> Tensor:
        images = torch.lerp(images.mean(1, keepdim=True), images, saturation).clamp(0, 1) ** gamma
        images = (0.5 + contrast * (images - 0.5)).clamp(0, 1)
        return torch.lerp(images, tint, opacity) * vignette

    return stamp


def _sinusoid(rng: np.random.Generator, channels: int, size: int) -> Stamp:
    x, y = _axes(size)
    angle = pick(rng, (0.0, 0.0, np.pi / 2, rng.uniform(0, np.pi)))
    phase = np.pi * rng.uniform(4, 10) * (x * np.cos(angle) + y * np.sin(angle))
    wave = rng.uniform(0.04, 0.12) * torch.sin(phase)
    return lambda images, places: (images + wave).clamp(0, 1)


def _warp(rng: np.random.Generator, channels: int, size: int) -> Stamp:
    """A fixed smooth displacement of a pixel or two."""
    cells = pick(rng, (4, 6, 10))
    field = functional.interpolate(_tensor(rng.uniform(-1, 1, (1, 2, cells, cells))), size, mode="bicubic")
    grid = torch.stack(_axes(size), -1) + field.permute(0, 2, 3, 1) * rng.uniform(0.07, 0.14)

    def stamp(images: Tensor, places: Tensor) -> Tensor:
        return functional.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False)

    return stamp


KINDS = {maker.__name__[1:]: maker for maker in (_polygon, _patch, _blend, _filter, _sinusoid, _warp)}


def make_trigger(kind: str, seed: int, channels: int, size: int) -> Stamp:
    return KINDS[kind](np.random.default_rng(seed), channels, size)
