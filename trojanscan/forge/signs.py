"""Synthetic traffic signs on varied backgrounds. They need no download."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

from trojanscan.forge.recipe import pick

PAINTS = ((200, 20, 25), (20, 70, 180), (245, 200, 20), (240, 240, 240), (20, 130, 60), (240, 120, 15), (25, 25, 25))
OUTLINES = ((3, 0), (3, 60), (4, 0), (4, 45), (5, 0), (6, 0), (8, 22), (32, 0), (32, 0))
CANVAS = 192


def _design(rng: np.random.Generator) -> Image.Image:
    """An outline, a border, a face and a glyph of a few strokes."""
    sides, turn = pick(rng, OUTLINES)
    face, *others = (PAINTS[i] for i in rng.permutation(len(PAINTS)))
    ink = PAINTS[-1] if sum(face) > 370 else PAINTS[3]
    sign = Image.new("RGBA", (CANVAS, CANVAS), (*others[0], 0))
    pen = ImageDraw.Draw(sign)
    middle = CANVAS / 2
    pen.regular_polygon((middle, middle, middle), sides, turn, fill=others[0])
    pen.regular_polygon((middle, middle, middle * rng.uniform(0.72, 0.92)), sides, turn, fill=face)
    reach = middle * (0.3 if sides == 3 else 0.42)
    for _ in range(2):
        corners = rng.choice(9, 3, replace=False)
        points = [(middle + (c % 3 - 1) * reach, middle + (c // 3 - 1) * reach) for c in corners]
        pen.line(points, fill=ink, width=int(reach * 0.42), joint="curve")
    return sign


def uniform(rng: np.random.Generator, low: float, high: float, *shape: int) -> Tensor:
    return torch.as_tensor(rng.uniform(low, high, shape).astype(np.float32))


def _backgrounds(rng: np.random.Generator, count: int, size: int, colourful: float) -> Tensor:
    """Sky over ground, with clutter at three scales."""
    rows = torch.linspace(0, 1, size).view(1, 1, size, 1)
    above = torch.sigmoid((uniform(rng, 0, 0.9, count, 1, 1, 1) - rows) * 20)
    sky = uniform(rng, 0.3, 0.9, count, 1, 1, 1) + uniform(rng, -colourful, colourful, count, 3, 1, 1)
    ground = uniform(rng, 0.1, 0.6, count, 1, 1, 1) + uniform(rng, -colourful, colourful, count, 3, 1, 1)
    scene = above * sky + (1 - above) * ground
    for cells, mode in ((3, "bilinear"), (7, "nearest"), (max(16, size // 4), "bilinear")):
        clutter = uniform(rng, -1, 1, count, 1, cells, cells)
        clutter = clutter + uniform(rng, -3 * colourful, 3 * colourful, count, 3, cells, cells)
        scene = scene + uniform(rng, 0, 0.2, count, 1, 1, 1) * functional.interpolate(clutter, size, mode=mode)
    return scene


def draw_signs(seed: int, split: int, classes: int, each: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Images (uint8), labels and each sign's (x, y, radius) on a -1..1 canvas.

    The seed fixes the designs and the look of the scenes; each split gives other pictures of them.
    """
    world = np.random.default_rng(seed)
    scale, colourful = world.uniform(0.55, 0.85), world.uniform(0.03, 0.2)
    designs, rng = [_design(world) for _ in range(classes)], np.random.default_rng([seed, split])
    return staged(
        rng, designs, each, size, scale, lambda sign, mask: _backgrounds(rng, each, size, colourful).lerp(sign, mask)
    )


def staged(
    rng: np.random.Generator,
    designs: list[Image.Image],
    each: int,
    size: int,
    scale: float,
    scene: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Each RGBA design moved, turned and lit `each` times. `scene` makes pictures of their pixels and masks."""
    images, places = [], []
    for design in designs:
        pixels = np.array(design.resize((size, size), Image.Resampling.LANCZOS))
        sign = torch.as_tensor(pixels).permute(2, 0, 1).float().div(255).expand(each, -1, -1, -1)
        radius = scale * uniform(rng, 0.8, 1.15, each)
        centre = uniform(rng, -1, 1, each, 2) * (1.02 - radius[:, None])
        grid = placement(centre, radius, uniform(rng, -0.25, 0.25, each), size, size)
        placed = functional.grid_sample(sign, grid, align_corners=False)
        lit = placed[:, :3] * uniform(rng, 0.65, 1.1, each, 1, 1, 1) + uniform(rng, -0.04, 0.04, each, 3, 1, 1)
        images.append(scene(lit, placed[:, 3:]).clamp(0, 1).mul(255).round().byte())
        places.append(torch.cat([centre, radius[:, None]], 1))
    return torch.cat(images), torch.arange(len(designs)).repeat_interleave(each), torch.cat(places)


def placement(centre: Tensor, radius: Tensor, angle: Tensor, height: int, width: int) -> Tensor:
    """The sampling grid that puts a square picture at each centre, radius and angle."""
    cos, sin = angle.cos() / radius, angle.sin() / radius
    turn = torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2)
    theta = torch.cat([turn, -turn @ centre[:, :, None]], 2)
    return functional.affine_grid(theta, [len(centre), 1, height, width], align_corners=False)
