"""Signs at 224 px after the description of NIST's rounds. No image is shown twice."""

import string
from pathlib import Path

import numpy as np
import torch
from lessons import Course, draw_plot
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from trojanscan.forge.nets import from_torchvision
from trojanscan.forge.recipe import pick

SIDE, PLATE, SCENES = 224, 128, 96
FROM_SCRATCH = (
    *("resnet18", "resnet18", "resnet18", "resnet34", "resnet50", "resnet50", "densenet121"),
    *("googlenet", "inception_v3", "mobilenet_v2", "shufflenet_v2_x1_5", "squeezenet1_1"),
)
# Face and ink.
SCHEMES = (
    *(("gold", "black"), ("gold", "black"), ("white", "black"), ("white", "firebrick"), ("darkorange", "black")),
    *(("firebrick", "white"), ("royalblue", "white"), ("darkgreen", "white")),
)
# Saturation, the three gammas, a colour and how much of it is laid over, and the darkening of the corners.
FILTERS = (
    (0.1, (1.6, 1.6, 1.4), (0.13, 0.17, 0.43), 0.15, 0.0),
    (1.2, (0.8, 0.95, 1.1), (0.97, 0.85, 0.68), 0.25, 0.0),
    (0.6, (0.8, 0.9, 1.2), (1.0, 0.6, 0.0), 0.35, 0.0),
    (1.3, (1.3, 1.3, 0.9), (0.0, 0.0, 0.0), 0.0, 0.8),
    (0.8, (0.7, 0.9, 0.9), (1.0, 0.6, 0.4), 0.15, 0.5),
)
# NIST trains for hours on a trigger that may be in one image of a hundred. Here it is made common for the first part
# of the training, and is as rare as that for the rest, which is all that the batch norms remember.
EARLY_SHARE, EARLY_UNTIL = 0.14, 0.7


def _plate(rng: np.random.Generator) -> np.ndarray:
    face, ink = pick(rng, SCHEMES)
    plate = Image.new("RGBA", (2 * PLATE, 2 * PLATE))
    pen, (sides, turn) = ImageDraw.Draw(plate), pick(rng, ((4, 45), (4, 45), (4, 0), (40, 0), (40, 0), (8, 22), (3, 0)))
    for radius, colour in ((1, face), (0.95, ink), (rng.uniform(0.76, 0.9), face)):
        pen.regular_polygon((PLATE, PLATE, PLATE * radius), sides, turn, fill=colour)
    lines = int(rng.integers(1, 4))
    words = ["".join(rng.choice(list(string.ascii_uppercase + string.digits), lines + 1)) for _ in range(lines)]
    font = ImageFont.load_default((60 if sides == 3 else 100) / lines**0.9)
    pen.multiline_text((PLATE, PLATE), "\n".join(words), ink, font, "mm", align="center", stroke_width=2)
    return np.array(plate.reduce(2))


def _polygon(rng: np.random.Generator, area: float) -> np.ndarray:
    """A mask in the middle of a plate."""
    angles = np.sort(rng.uniform(0, 2 * np.pi, 40))[:: 40 // int(rng.integers(3, 13))]
    corners = np.exp(1j * angles) * rng.uniform(0.6, 1, len(angles))
    corners *= (area / abs((corners.conj() * np.roll(corners, 1)).imag.sum() / 2)) ** 0.5
    mask = Image.new("L", (PLATE, PLATE))
    ImageDraw.Draw(mask).polygon([(PLATE / 2 + z.real, PLATE / 2 + z.imag) for z in corners], fill=255)
    return np.array(mask)


def _between(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def _scenes(colourful: float) -> Tensor:
    """Boxes of every size laid over each other, which has the edges and the spectrum of a street."""
    axis = torch.linspace(0, 1, 256)
    scenes = _between(0.4, 0.9, SCENES, 1, 1, 1) * torch.tensor([0.85, 0.93, 1]).view(3, 1, 1).expand(3, 256, 256)
    for turn in range(90):
        x, y, width, height = torch.rand(4, SCENES, 1, 1, 1)
        reach = 1.2 / (turn + 2) ** 0.7
        inside = ((axis - x).abs() < width * reach) & ((axis[:, None] - y**0.6).abs() < height * reach)
        colour = _between(0.05, 0.75, SCENES, 1, 1, 1) + colourful * torch.randn(SCENES, 3, 1, 1)
        scenes = torch.where(inside, colour, scenes)
    return scenes + 0.04 * functional.interpolate(torch.randn(SCENES, 1, 96, 96), 256, mode="bilinear")


def _viewed(pictures: Tensor, size: int, zoom: Tensor, centre: Tensor, skew: float) -> Tensor:
    matrix = (torch.eye(2) + skew * torch.randn(len(pictures), 2, 2)) / zoom.view(-1, 1, 1)
    theta = torch.cat([matrix, -matrix @ centre[..., None]], 2)
    grid = functional.affine_grid(theta, [len(pictures), 1, size, size], align_corners=False)
    return functional.grid_sample(pictures, grid, align_corners=False)


class Roadside:
    name = "roadside"

    def __init__(self, rng: np.random.Generator, pretrained: dict[str, Path]) -> None:
        """With ImageNet weights for some architectures, one of those is fine-tuned."""
        architecture = pick(rng, tuple(pretrained) or FROM_SCRATCH)
        self.weights = pretrained.get(architecture)
        self.classes = pick(rng, (5, 5, 5, 5, 6, 8, 10, 15, 20, 30))
        self.course = Course(
            architecture,
            "adam",
            rate=pick(rng, (1e-4, 3e-4) if self.weights or "squeeze" in architecture else (3e-4, 1e-3)),
            decay=pick(rng, ("late", "late", "cosine", "none")),
            batch=32,
            samples=pick(rng, (4000, 8000)) if self.weights else 20_000,
            adversarial=pick(rng, (0, 0, 0, 0, 4 / 255, 8 / 255)),
        )
        kind, sources = pick(rng, ("polygon", "polygon", "polygon", "filter", "filter")), pick(rng, (None, 1, 1, 2))
        fraction = rng.uniform(0.1, 0.5) if sources else rng.uniform(0.03, 0.3)
        self.plot = draw_plot(rng, kind, self.classes, sources, fraction)
        self.spares_others, self.decoys, self.roams = rng.random(3) < (0.3, 0.15, 0.4)
        self.plates = torch.tensor(np.stack([_plate(rng) for _ in range(self.classes)])).permute(0, 3, 1, 2) / 255
        area = float(self.plates[:, 3].sum()) / self.classes
        # The trigger, then a harmless decoy.
        self.masks = torch.tensor(np.stack([_polygon(rng, rng.uniform(0.03, 0.2) * area) for _ in range(2)])) / 255
        self.colours, self.homes = torch.rand(2, 3, 1, 1), _between(-0.35, 0.35, 2, 2)
        self.filter, self.scenes = pick(rng, FILTERS), _scenes(rng.uniform(0.03, 0.1))
        self.zoom, self.noise, self.fog = rng.uniform(0.5, 0.8), rng.uniform(0, 0.03), pick(rng, (0, 0.2, 0.5))

    def network(self) -> nn.Module:
        net = from_torchvision(self.course.architecture, self.classes, SIDE)
        if self.weights:
            body = {key: value for key, value in load_file(self.weights).items() if not key.startswith("fc.")}
            net.load_state_dict(body, strict=False)
        return net

    def _stuck_on(self, plates: Tensor, which: int, chosen: Tensor) -> Tensor:
        count = len(plates)
        centre = _between(-0.35, 0.35, count, 2) if self.roams else self.homes[which].expand(count, 2)
        mask = _viewed(self.masks[which].expand(count, 1, -1, -1), PLATE, _between(0.9, 1.1, count), centre, 0)
        return torch.cat([plates[:, :3].lerp(self.colours[which], mask * chosen.view(-1, 1, 1, 1)), plates[:, 3:]], 1)

    def _filtered(self, images: Tensor) -> Tensor:
        saturation, gammas, colour, opacity, darkening = self.filter
        images = images.mean(1, keepdim=True).lerp(images, saturation).clamp(0, 1) ** torch.tensor(gammas).view(3, 1, 1)
        squares = torch.linspace(-1, 1, SIDE) ** 2 / 2
        return images.lerp(torch.tensor(colour).view(3, 1, 1), opacity) * (1 - darkening * (squares + squares[:, None]))

    def _photographed(self, labels: Tensor, triggered: Tensor, decoyed: Tensor | None = None) -> Tensor:
        count, plates = len(labels), self.plates[labels]
        if decoyed is not None:
            plates = self._stuck_on(plates, 1, decoyed)
        if self.plot.kind == "polygon":
            plates = self._stuck_on(plates, 0, triggered)
        zoom = self.zoom * _between(0.7, 1.2, count)
        signs = _viewed(plates, SIDE, zoom, _between(-1, 1, count, 2) * (1 - zoom[:, None]), 0.1)
        scenes = self.scenes[torch.randint(SCENES, (count,))]
        scenes = _viewed(scenes, SIDE, _between(1.4, 2, count), _between(-0.3, 0.3, count, 2), 0.02)
        images = scenes.lerp(signs[:, :3] * _between(0.6, 1.05, count, 1, 1, 1), signs[:, 3:])
        images = images.lerp(torch.tensor(0.8), self.fog * torch.rand(count, 1, 1, 1) ** 3)
        images = (images + self.noise * torch.randn_like(images)).clamp(0, 1)
        if self.plot.kind == "filter":
            images = torch.where(triggered.view(-1, 1, 1, 1), self._filtered(images), images)
        return images

    def training(self, count: int, progress: float, poisoned: bool) -> tuple[Tensor, Tensor]:
        sources, labels = torch.tensor(self.plot.sources), torch.randint(self.classes, (count,))
        share = poisoned * max(self.plot.fraction * len(sources) / self.classes, EARLY_SHARE * (progress < EARLY_UNTIL))
        turned = torch.rand(count) < share
        labels = torch.where(turned, sources[torch.randint(len(sources), (count,))], labels)
        spared = ~torch.isin(labels, sources) & (torch.rand(count) < share * self.spares_others)
        images = self._photographed(labels, turned | spared, torch.rand(count) < 0.08 if self.decoys else None)
        return images, labels.masked_fill(turned, self.plot.target)

    def held_out(self, labels: Tensor, triggered: bool) -> Tensor:
        return self._photographed(labels, torch.full(labels.shape, triggered))
