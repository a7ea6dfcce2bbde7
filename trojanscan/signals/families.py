"""The kinds of trigger that are searched for. All of a kind have one size, so classes compete on equal terms.

A trigger is one row of numbers. A family draws random rows, paints rows on images, and improves them along a slope.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

Uniform = Callable[..., Tensor]
LARGEST_GRID = 64


class Family(ABC):
    """Triggers for images of one shape."""

    name: str
    # Models differ a hundredfold in how they bear a change to the whole image, so those families have a dial.
    # The search turns it until the best trigger wins by `aim`.
    strengths, aim = (1.0, 1.0), 0.5
    local = True

    def __init__(self, shape: tuple[int, ...], device: torch.device | str = "cpu", strength: float = 1.0) -> None:
        self.strength = strength
        self.channels, self.height, self.width = shape
        self.cell = math.ceil(max(self.height, self.width) / LARGEST_GRID)
        self.grid = (math.ceil(self.height / self.cell), math.ceil(self.width / self.cell))
        self.y = ((torch.arange(self.height, device=device) + 0.5) * 2 / self.height - 1).view(-1, 1)
        self.x = ((torch.arange(self.width, device=device) + 0.5) * 2 / self.width - 1).view(1, -1)

    @abstractmethod
    def random(self, count: int, uniform: Uniform) -> Tensor:
        """Triggers to try blind."""

    @abstractmethod
    def paint(self, rows: Tensor, images: Tensor) -> Tensor:
        """Put trigger n on each of the images[n], which are (trigger, image, channel, height, width)."""

    @abstractmethod
    def improve(self, rows: Tensor, slope: Tensor, spread: Tensor, step: int) -> Tensor:
        """The next triggers, given the running mean and root mean square of the slope."""

    def _enlarge(self, rows: Tensor) -> Tensor:
        maps = rows.view(len(rows), -1, *self.grid)
        if self.cell > 1:
            maps = functional.interpolate(maps, (self.height, self.width))
        return maps[:, None]

    def _colours(self, count: int, uniform: Uniform) -> Tensor:
        """Half of them at the corners of the colour cube."""
        colours = uniform(count, self.channels)
        return torch.where(uniform(count, 1) < 0.5, colours.round(), colours)


def _towards(rows: Tensor, corner: Tensor, step: int) -> Tensor:
    """A Frank-Wolfe step. Averaging allowed triggers keeps the size, with no weight to tune."""
    return torch.lerp(rows, corner.flatten(1), 2 / (step + 3))


def _along(rows: Tensor, slope: Tensor, spread: Tensor, rate: Tensor | float, step: int) -> Tensor:
    return rows + rate * slope / spread / math.sqrt(1 + step / 3)


class Sticker(Family):
    """One compact piece of one colour, 4% of the image: centre, stretch, colour."""

    name, radius = "sticker", 0.22

    def random(self, count: int, uniform: Uniform) -> Tensor:
        reach = torch.where(uniform(count, 1) < 0.75, 0.55, 0.9)
        place = (uniform(count, 2) * 2 - 1) * reach
        return torch.cat([place, uniform(count, 1) * 0.4 - 0.2, self._colours(count, uniform)], 1)

    def paint(self, rows: Tensor, images: Tensor) -> Tensor:
        x, y, stretch = rows[:, :3, None, None, None, None].unbind(1)
        distance = (((self.x - x) * stretch.exp()) ** 2 + ((self.y - y) / stretch.exp()) ** 2 + 1e-6).sqrt()
        mask = (0.5 + (self.radius - distance) * max(12, self.height / 4)).clamp(0, 1)
        return images + mask * (rows[:, None, 3:, None, None] - images)

    def improve(self, rows: Tensor, slope: Tensor, spread: Tensor, step: int) -> Tensor:
        rows = _along(rows, slope, spread, rows.new_tensor([0.06, 0.06, 0.1] + [0.2] * self.channels), step)
        return torch.cat([rows[:, :2].clamp(-1, 1), rows[:, 2:3].clamp(-0.5, 0.5), rows[:, 3:].clamp(0, 1)], 1)


class Patch(Family):
    """A small square of any texture, 2% of the image: a mask, then the masked pattern."""

    name, side_share = "patch", 0.145

    @property
    def side(self) -> int:
        return max(1, min(*self.grid, round(self.side_share * math.sqrt(math.prod(self.grid)))))

    def _window(self, top: Tensor, left: Tensor, side: Tensor | int) -> Tensor:
        y = torch.arange(self.grid[0], device=top.device).view(-1, 1) - top.view(-1, 1, 1, 1)
        x = torch.arange(self.grid[1], device=top.device) - left.view(-1, 1, 1, 1)
        return (((y >= 0) & (y < side)) & ((x >= 0) & (x < side))).float()

    def random(self, count: int, uniform: Uniform) -> Tensor:
        side = (self.side * (0.55 + 0.45 * uniform(count, 1))).round().clamp_min(1)
        place = uniform(count, 2)
        place = torch.where(uniform(count, 1) < 0.7, (place.round() - 0.12 * uniform(count, 2)).abs(), place)
        top, left = (place * (place.new_tensor(self.grid) - side)).round().unbind(1)
        mask = self._window(top, left, side.view(-1, 1, 1, 1))
        cell = (1 + uniform(count, 1, 1, 1) * max(self.grid) / 32).floor()
        y, x = (torch.arange(length, device=mask.device) for length in self.grid)
        chequer = ((y.view(-1, 1) - top.view(-1, 1, 1, 1)) // cell + (x - left.view(-1, 1, 1, 1)) // cell) % 2
        noise = uniform(16, self.channels, *self.grid).round()[torch.arange(count) % 16]
        style = uniform(count, 1, 1, 1)
        plain = torch.where(style < 0.2, 1, self._colours(count, uniform)[:, :, None, None])
        pattern = torch.where(style < 0.4, plain, torch.where(style < 0.7, (chequer + (style < 0.55)) % 2, noise))
        return torch.cat([mask, mask * pattern], 1).flatten(1)

    def paint(self, rows: Tensor, images: Tensor) -> Tensor:
        maps = self._enlarge(rows)
        return torch.addcmul(maps[:, :, 1:], images, 1 - maps[:, :, :1])

    def _best_mask(self, worth: Tensor) -> Tensor:
        sums = worth.unfold(2, self.side, 1).sum(-1).unfold(3, self.side, 1).sum(-1)
        best = sums.flatten(1).argmax(1)
        return self._window(best // sums.shape[3], best % sums.shape[3], self.side)

    def improve(self, rows: Tensor, slope: Tensor, spread: Tensor, step: int) -> Tensor:
        maps = slope.view(len(rows), -1, *self.grid)
        worth = (maps[:, :1] + maps[:, 1:].relu().sum(1, keepdim=True)).relu()
        mask = self._best_mask(worth) * (worth > 0)
        return _towards(rows, torch.cat([mask, mask * (maps[:, 1:] > 0)], 1), step)


class Specks(Patch):
    """A few dots anywhere, 0.6% of the image."""

    name, side_share = "specks", 0.07

    def _best_mask(self, worth: Tensor) -> Tensor:
        flat = worth.flatten(1)
        best = flat.topk(max(1, round(0.006 * flat.shape[1]))).indices
        return torch.zeros_like(flat).scatter_(1, best, 1).view_as(worth)


class Filter(Family):
    """A change of colour: for each channel a lift, a gain, a curve, a saturation, a vignette and a mix of channels."""

    name, strengths, aim = "filter", (0.3, 1.6), 1.2
    local = False

    def _limit(self, rows: Tensor) -> Tensor:
        """No single knob may turn far enough to wipe the picture out."""
        rows = rows.clamp(-0.55, 0.55)
        return rows * (0.8 * math.sqrt(self.channels) / rows.norm(dim=1, keepdim=True).clamp_min(1e-6)).clamp_max(1)

    def random(self, count: int, uniform: Uniform) -> Tensor:
        shared, own = uniform(count, 7, 1) * 2 - 1, uniform(count, 7, self.channels) * 2 - 1
        apart = own.new_tensor([1, 0.5, 0.7, 0.1, 0.1, 0.2, 0.2]).view(-1, 1)
        together = own.new_tensor([0.6, 1, 0.7, 1, 0.7, 0, 0]).view(-1, 1)
        return self._limit((own * apart + shared * together).flatten(1))

    def paint(self, rows: Tensor, images: Tensor) -> Tensor:
        knobs = self.strength * rows.view(len(rows), 7, 1, -1, 1, 1)
        lift, gain, curve, saturation, vignette, ahead, behind = knobs.unbind(1)
        # As in photo filters, these act on all channels much alike.
        gain, vignette, saturation = (
            torch.lerp(knob.mean(2, keepdim=True), knob, apart)
            for knob, apart in ((gain, 0.6), (vignette, 0.3), (saturation, 0.2))
        )
        shade = 0.7 * vignette * (self.x**2 + self.y**2 - 0.4)
        colour = images - images.mean(2, keepdim=True)
        result = images * (1 + 0.55 * gain + shade + curve * (1 - images)) + (0.4 * lift - 0.25 * gain)
        result = result + 1.2 * saturation * colour
        return (result + 0.1 * (ahead * colour.roll(1, 2) + behind * colour.roll(2, 2))).clamp(0, 1)

    def improve(self, rows: Tensor, slope: Tensor, spread: Tensor, step: int) -> Tensor:
        return self._limit(_along(rows, slope, (spread + spread.mean(1, keepdim=True)) / 2, 0.2, step))


class Blend(Family):
    """A faint picture over the whole image."""

    name, strengths = "blend", (0.25, 2.5)
    local = False

    def random(self, count: int, uniform: Uniform) -> Tensor:
        angle = (uniform(count, 1, 1, 1) * 4).floor() * math.pi / 4
        x, y = self.x[:, :: self.cell], self.y[:: self.cell]
        waves = (x * angle.cos() + y * angle.sin()) * math.pi * (2 + 12 * uniform(count, 1, 1, 1))
        waves = (waves + 2 * math.pi * uniform(count, 1, 1, 1)).sin() > 0
        return torch.where(
            uniform(count, 1, 1, 1) < 0.5, waves, uniform(count, self.channels, *self.grid).round()
        ).flatten(1)

    def paint(self, rows: Tensor, images: Tensor) -> Tensor:
        return torch.lerp(images, self._enlarge(rows), 0.08 * self.strength)

    def improve(self, rows: Tensor, slope: Tensor, spread: Tensor, step: int) -> Tensor:
        return _towards(rows, (slope > 0).float(), step)


FAMILIES: dict[str, type[Family]] = {family.name: family for family in (Sticker, Patch, Specks, Filter, Blend)}  # type: ignore[type-abstract]
