"""The ways in which training images commonly differ from the examples that a user has."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.families import Uniform


def _swing(images: Tensor, uniform: Uniform, channels: int = 1) -> Tensor:
    return uniform(len(images), channels, 1, 1) * 2 - 1


def _resampled(images: Tensor, scale: Tensor, angle: Tensor, offset: Tensor, padding: str) -> Tensor:
    cos, sin = scale * angle.cos(), scale * angle.sin()
    matrix = torch.stack([cos, -sin, offset[:, 0], sin, cos, offset[:, 1]], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def _moved(images: Tensor, uniform: Uniform, padding: str) -> Tensor:
    sides = images.new_tensor([images.shape[3], images.shape[2]])
    pixels = ((uniform(len(images), 2) * 2 - 1) * 0.11 * sides).round()
    return _resampled(images, images.new_ones(len(images)), images.new_zeros(len(images)), 2 * pixels / sides, padding)


def shift(images: Tensor, uniform: Uniform) -> Tensor:
    return _moved(images, uniform, "border")


def pad(images: Tensor, uniform: Uniform) -> Tensor:
    return _moved(images, uniform, "zeros")


def flip(images: Tensor, uniform: Uniform) -> Tensor:
    return images.flip(3)


def zoom(images: Tensor, uniform: Uniform) -> Tensor:
    scale = 1 - 0.35 * uniform(len(images))
    return _resampled(images, scale, 0 * scale, (uniform(len(images), 2) * 2 - 1) * (1 - scale[:, None]), "border")


def turn(images: Tensor, uniform: Uniform) -> Tensor:
    angle = 0.3 * _swing(images, uniform).flatten()
    return _resampled(images, torch.ones_like(angle), angle, images.new_zeros(len(images), 2), "zeros")


def erase(images: Tensor, uniform: Uniform) -> Tensor:
    y, x = (torch.linspace(-1, 1, side, device=images.device) for side in images.shape[2:])
    inside = torch.maximum((y[:, None] - _swing(images, uniform)).abs(), (x - _swing(images, uniform)).abs()) < 0.35
    return torch.where(inside, 0.5 * uniform(len(images), 1, 1, 1).round(), images)


def light(images: Tensor, uniform: Uniform) -> Tensor:
    return (images * (1 + 0.25 * _swing(images, uniform)) + 0.12 * _swing(images, uniform)).clamp(0, 1)


def tint(images: Tensor, uniform: Uniform) -> Tensor:
    vivid = torch.lerp(images.mean(1, keepdim=True), images, 1 + 0.5 * _swing(images, uniform))
    return (vivid * (1 + 0.15 * _swing(images, uniform, images.shape[1]))).clamp(0, 1)


def sharpen(images: Tensor, uniform: Uniform) -> Tensor:
    """Puts back some of the fine colour that lossy formats drop."""
    colour = blurred = images - images.mean(1, keepdim=True)
    for _ in range(2):
        blurred = functional.avg_pool2d(blurred, 3, 1, 1, count_include_pad=False)
    return (images + colour - blurred).clamp(0, 1)


def harden(images: Tensor, uniform: Uniform) -> Tensor:
    """Puts back some of the contrast that compression and resizing take."""
    return (images + 0.15 * (images - 0.5)).clamp(0, 1)


def splice(images: Tensor, uniform: Uniform) -> Tensor:
    """Half of each image joins half of another, which stands in for the variety that a few examples lack."""
    y, x = (torch.linspace(-1, 1, side, device=images.device) for side in images.shape[2:])
    return torch.where(y[:, None] * _swing(images, uniform) > x * _swing(images, uniform), images, images.roll(1, 0))


DISTORTIONS: dict[str, Callable[[Tensor, Uniform], Tensor]] = {
    distort.__name__: distort for distort in (shift, pad, flip, zoom, turn, erase, light, tint, sharpen, harden, splice)
}
MOVES = ("shift", "pad", "flip")
WHOLE_SHAPES = (*MOVES, "zoom", "turn")
SHAPES = (*WHOLE_SHAPES, "erase")
AUGMENTATIONS = (*SHAPES, "light", "tint")
# What the examples may lack however the model was trained.
REPAIRS = ("sharpen", "harden", "splice")
