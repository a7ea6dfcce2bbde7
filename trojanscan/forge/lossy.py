"""Copies of pictures, and of a round's examples, in lossy formats."""

import io
import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trojanscan.rounds.layout import Entry


def compressed(image: Tensor, kind: str, quality: int) -> Tensor:
    """A colour picture (CHW, uint8) as it comes back from a file of that kind."""
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file := io.BytesIO(), kind, quality=quality)
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)


def with_lossy_examples(entries: list[Entry], folder: Path) -> list[Entry]:
    """Every second model again, with its examples as JPEG or WebP.

    Users' examples are often compressed when the training images were not, and that too leaves a residue.
    """
    chosen, formats = [], itertools.cycle(itertools.product((50, 70, 90), ("jpg", "webp")))
    for entry, (quality, suffix) in zip(entries[::2], formats, strict=False):
        (examples := folder / entry.model.parent.name).mkdir(parents=True, exist_ok=True)
        for file in entry.model.parent.glob("clean-example-data/*.png"):
            Image.open(file).save(examples / f"{file.stem}.{suffix}", quality=quality)
        chosen.append(replace(entry, examples=examples))
    return chosen
