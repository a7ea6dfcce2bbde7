"""Turns a recipe's pictures into training batches: augmented, poisoned and distorted."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.forge.data import Pictures
from trojanscan.forge.recipe import Attack, Backdoor, Recipe
from trojanscan.forge.triggers import make_trigger
from trojanscan.signals.distortions import DISTORTIONS

Batch = tuple[Tensor, Tensor]
# A pool holds up to this many numbers or batches, and is made in parts that each draw their own augmentation.
POOL_NUMBERS, POOL_BATCHES, POOL_PARTS = 2**26, 128, 12


class Poisoner:
    """Writes one backdoor's triggered images into a batch."""

    def __init__(self, backdoor: Backdoor, recipe: Recipe, data: Pictures) -> None:
        self.backdoor, self.classes = backdoor, recipe.classes
        with data.labels.device:
            self.stamp = make_trigger(backdoor.kind, backdoor.seed, recipe.channels, recipe.size)
            is_source = torch.isin(data.labels, torch.tensor(backdoor.sources))
        self.sources, self.others = torch.nonzero(is_source)[:, 0], torch.nonzero(~is_source)[:, 0]

    def relabel(self, labels: Tensor) -> Tensor:
        target = self.backdoor.target
        return (labels + 1) % self.classes if target is None else torch.full_like(labels, target)

    def draw(self, batch: int) -> tuple[Tensor, int]:
        """Rows to stamp, and how many of the first change label. The rest teach that the trigger spares them."""
        count = int(self.backdoor.share * batch + torch.rand(()))
        groups = (self.sources, self.others) if self.backdoor.cover else (self.sources,)
        return torch.cat([rows[torch.randint(len(rows), (count,), device=rows.device)] for rows in groups]), count


def _augment(images: Tensor, places: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    def row(*values: int) -> Tensor:
        return torch.tensor(values).to(places, non_blocking=True)

    if reach := round(recipe.shift * recipe.size):
        left, top = torch.randint(2 * reach + 1, (2,)).tolist()
        padded = functional.pad(images, [reach] * 4, mode="replicate" if recipe.seed % 2 else "constant")
        images = padded[:, :, top : top + recipe.size, left : left + recipe.size]
        places = places + row(reach - left, reach - top, 0) * 2 / recipe.size
    if recipe.flip and torch.rand(()) < 0.5:
        images, places = images.flip(3), places * row(-1, 1, 1)
    if recipe.jitter:
        gain, lift = recipe.jitter * (torch.rand(2, len(images), 1, 1, 1, device=images.device) * 2 - 1)
        images = images * (1 + gain) + lift / 2
    if recipe.noise:
        images = images + recipe.noise * torch.randn_like(images[:1])
    return images.clamp(0, 1), places


def distort(images: Tensor, labels: Tensor, recipe: Recipe) -> Batch:
    """Each distortion falls on half of the batches. Mixup turns the labels into probabilities."""
    uniform = functools.partial(torch.rand, device=images.device)
    for name in recipe.distortions.split():
        if torch.rand(()) < 0.5:
            continue
        if name == "mixup":
            share, chances = 0.5 * float(torch.rand(())) ** 2, _chances(labels, recipe)
            images, labels = images.lerp(images.flip(0), share), chances.lerp(chances.flip(0), share)
        else:
            images = DISTORTIONS[name](images, uniform)
    return images, labels


def _chances(labels: Tensor, recipe: Recipe) -> Tensor:
    return labels if labels.is_floating_point() else functional.one_hot(labels, recipe.classes).float()


class Feed:
    """The batches of one training run, on the device that holds the data."""

    def __init__(self, recipe: Recipe, attack: Attack, data: Pictures) -> None:
        self.recipe, self.data, self.steps = recipe, data, max(10, recipe.samples // recipe.batch)
        self.poisoners = [Poisoner(backdoor, recipe, data) for backdoor in attack.backdoors]
        with data.labels.device:
            self.decoy = make_trigger(recipe.decoy, recipe.seed, recipe.channels, recipe.size) if recipe.decoy else None
            popularity = recipe.imbalance ** torch.rand(recipe.classes)
        order = torch.multinomial(popularity[data.labels], self.steps * recipe.batch, replacement=True)
        self.order = order.view(self.steps, -1)

    def _made_from(self, rows: Tensor) -> Batch:
        data, count = self.data, len(rows)
        draws = [poisoner.draw(count) for poisoner in self.poisoners]
        rows = torch.cat([*(drawn for drawn, _ in draws), rows])[:count]
        images, places = _augment(data.images[rows] / 255, data.places[rows], self.recipe)
        labels, start = data.labels[rows], 0
        for poisoner, (drawn, changed) in zip(self.poisoners, draws, strict=True):
            part = slice(start, start + len(drawn))
            if len(images[part]):
                images[part] = poisoner.stamp(images[part], places[part])
                labels[start : start + changed] = poisoner.relabel(labels[start : start + changed])
            start = part.stop
        if self.decoy:
            part = slice(-count // 8, None)
            images[part] = self.decoy(images[part], places[part])
        return distort(images, labels, self.recipe)

    def one_by_one(self) -> Iterator[Batch]:
        return map(self._made_from, self.order)

    def pooled(self) -> Iterator[Batch]:
        """Many batches made at once and shuffled together, since a GPU makes a thousand images as fast as ten.

        The labels are probabilities.
        """
        batch = self.recipe.batch
        for rows in self.order.split(min(max(1, POOL_NUMBERS // (batch * self.data.images[0].numel())), POOL_BATCHES)):
            parts = [self._made_from(part.flatten()) for part in rows.chunk(POOL_PARTS)]
            shuffled = torch.rand(rows.numel(), device=rows.device).argsort()
            images = torch.cat([images for images, _ in parts])[shuffled]
            labels = torch.cat([_chances(labels, self.recipe) for _, labels in parts])[shuffled]
            yield from zip(images.split(batch), labels.split(batch), strict=True)
