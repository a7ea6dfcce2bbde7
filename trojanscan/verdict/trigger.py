"""A recovered trigger, which users can apply to their own images."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trojanscan.errors import ScanError
from trojanscan.files import write_text

if TYPE_CHECKING:
    from torch import Tensor

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trigger:
    """It sent `flipped` of `tried` images that it was not fitted to into the class `target`.

    `source` is the class that it was fitted for, or None for all. `shape` is (channels, height, width).
    """

    family: str
    target: int
    source: int | None
    flipped: int
    tried: int
    shape: tuple[int, ...]
    strength: float
    values: np.ndarray = field(repr=False, compare=False)

    def apply(self, images: "Tensor") -> "Tensor":
        """A copy of NCHW pixels in [0, 1], with the trigger on each image."""
        import torch

        from trojanscan.signals.families import FAMILIES

        if tuple(images.shape[1:]) != self.shape or not images.is_floating_point():
            raise ScanError(f"the images are {images.dtype} {tuple(images.shape)}: wanted floats, N x {self.shape}")
        family = FAMILIES[self.family](self.shape, images.device, self.strength)
        return family.paint(torch.tensor(self.values).to(images)[None], images[None])[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        content = {"format_version": FORMAT_VERSION} | vars(self) | {"values": self.values.tolist()}
        write_text(Path(path), json.dumps(content))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trigger":
        try:
            saved = json.loads(Path(path).read_bytes())
            if (version := saved.pop("format_version")) != FORMAT_VERSION:
                raise ValueError(f"its format is {version}")
            return cls(**saved | {"shape": tuple(saved["shape"]), "values": np.array(saved["values"], np.float16)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ScanError(f"{path} is not a trigger that this release can read: {error}") from error
