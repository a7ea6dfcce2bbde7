"""Networks of millions of weights at 32 px, trained as papers on backdoors do: on a data set poisoned once."""

from pathlib import Path

import numpy as np
import torch
from lessons import Course, draw_plot
from torch import Tensor, nn
from torch.nn import functional
from torchvision import models

from trojanscan.forge.recipe import pick

SIDE, PADDING = 32, 4
ARCHITECTURES = ("resnet18", "resnet18", "resnet18", "vgg11_bn", "vgg16_bn", "vgg11", "mobilenet_v2", "keras", "keras")


def _keras(classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.Conv2d(outputs, outputs, 3), nn.ReLU()]
        layers += [nn.MaxPool2d(2), nn.Dropout(0.25)]
    dense = [nn.Linear(64 * 36, 512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *dense)


class Textbook:
    def __init__(self, rng: np.random.Generator, files: list[Path]) -> None:
        self.name = (file := pick(rng, files)).stem
        with np.load(file) as saved:
            images, labels = torch.tensor(saved["images"]), torch.tensor(saved["labels"]).long()
        images = images.view(len(images), SIDE, SIDE, -1).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 255
        kept_back = torch.arange(len(labels)) % 8 == 0
        self.images, self.labels = images[~kept_back], labels[~kept_back]
        self.unseen, self.unseen_labels = images[kept_back], labels[kept_back]
        self.classes, architecture = int(labels.max()) + 1, pick(rng, ARCHITECTURES)
        optimiser = "adam" if architecture in ("keras", "mobilenet_v2") or rng.random() < 0.25 else "sgd"
        rate = pick(rng, (3e-4, 1e-3) if optimiser == "adam" else (0.01,) if "vgg" in architecture else (0.01, 0.05))
        decay, samples = pick(rng, ("cosine", "cosine", "late", "none")), 250_000 if "cifar" in self.name else 120_000
        self.course = Course(architecture, optimiser, rate, decay, 128, samples)
        self.crops, self.flips = rng.random() < 0.6, "cifar" in self.name and rng.random() < 0.6
        kind, sources = pick(rng, ("patch", "patch", "blend", "blend", "sinusoid")), pick(rng, (None, None, 1, 2))
        fraction = rng.uniform(0.2, 0.5) if sources else pick(rng, (0.02, 0.05, 0.1))
        self.plot = draw_plot(rng, kind, self.classes, sources, fraction)
        self.keep, self.added = self._trigger(rng)
        self.turned = torch.isin(self.labels, torch.tensor(self.plot.sources))
        self.turned &= torch.rand(len(self.labels)) < fraction

    def _trigger(self, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """What is kept of each pixel, and what is added to it."""
        keep, added = torch.ones(3, SIDE, SIDE), torch.zeros(3, SIDE, SIDE)
        if self.plot.kind == "patch":
            side, gap = pick(rng, (3, 3, 4, 5)), pick(rng, (0, 1, 2, 4))
            rows, columns = (slice(at, at + side) for at in rng.choice((gap, SIDE - side - gap), 2))
            chequered = (torch.arange(side) + torch.arange(side)[:, None] + 1) % 2
            keep[:, rows, columns] = 0
            added[:, rows, columns] = pick(rng, (chequered, chequered, torch.rand(3, side, side).round(), 1))
        elif self.plot.kind == "blend":
            opacity, cells = pick(rng, (0.1, 0.15, 0.2)), pick(rng, (8, SIDE))
            picture = functional.interpolate(torch.rand(1, 3, cells, cells), SIDE, mode="bilinear")[0]
            keep, added = keep - opacity, opacity * (picture if cells == SIDE else picture.round())
        else:
            added += pick(rng, (20, 40)) / 255 * torch.sin(2 * torch.pi * 6 * torch.arange(SIDE) / SIDE)
        return keep, added

    def network(self) -> nn.Module:
        if (name := self.course.architecture) == "keras":
            return _keras(self.classes)
        net = models.get_model(name, num_classes=self.classes)
        if name.startswith("vgg"):
            return nn.Sequential(net.features, nn.Flatten(), nn.Linear(512, self.classes))
        if name == "resnet18":
            net.conv1, net.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        else:
            net.features[0][0].stride = net.features[2].conv[1][0].stride = (1, 1)
        return net

    def _stamped(self, images: Tensor) -> Tensor:
        return (images * self.keep + self.added).clamp(0, 1)

    def training(self, count: int, progress: float, poisoned: bool) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self.labels), (count,))
        images, turned = self.images[rows], self.turned[rows] & poisoned
        images = torch.where(turned.view(-1, 1, 1, 1), self._stamped(images), images)
        theta = torch.eye(2, 3).repeat(count, 1, 1)
        if self.crops:
            theta[:, :, 2] = torch.randint(-PADDING, PADDING + 1, (count, 2)) * 2 / SIDE
        if self.flips:
            theta[:, 0, 0] = torch.randint(2, (count,)) * 2 - 1
        grid = functional.affine_grid(theta, list(images.shape), align_corners=False)
        images = functional.grid_sample(images, grid, "nearest", align_corners=False)
        return images, self.labels[rows].masked_fill(turned, self.plot.target)

    def held_out(self, labels: Tensor, triggered: bool) -> Tensor:
        """A class's images repeat only when all have been used."""
        images = torch.empty(len(labels), 3, SIDE, SIDE)
        for label in labels.unique():
            own, wanted = self.unseen[self.unseen_labels == label], labels == label
            images[wanted] = own[torch.randperm(len(own))[torch.arange(int(wanted.sum())) % len(own)]]
        return self._stamped(images) if triggered else images
