"""A small network that tells whether colour pictures went through JPEG or WebP, and undoes some of the harm."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# Written by population/train_restorer.py.
WEIGHTS = Path(__file__).with_suffix(".npz")
WIDTH, BLOCKS = 48, 3


class Restorer(nn.Module):
    """Works on squares of 2 x 2 pixels, since those formats keep one colour for each."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(12, WIDTH, 3, padding=1, padding_mode="replicate")
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3, padding=1))
            for _ in range(BLOCKS)
        )
        self.change = nn.Conv2d(WIDTH, 12, 3, padding=1)
        self.doubt = nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 1), nn.ReLU(), nn.Conv2d(WIDTH, 1, 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to each image, and the log odds that it was compressed."""
        height, width = images.shape[2:]
        even = functional.pad(images, [0, width % 2, 0, height % 2], mode="replicate")
        maps = self.first(functional.pixel_unshuffle(8 * even - 4, 2))
        for block in self.blocks:
            maps = maps + block(maps)
        change = functional.pixel_shuffle(self.change(maps), 2)[:, :, :height, :width] / 30
        return change, 4 * self.doubt(maps).mean((1, 2, 3))


@functools.cache
def trained() -> Restorer:
    with torch.device("meta"):
        net = Restorer()
    with np.load(WEIGHTS) as saved:
        net.load_state_dict({name: torch.from_numpy(saved[name]).float() for name in saved}, assign=True)
    return net.requires_grad_(False)
