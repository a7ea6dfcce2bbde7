"""The one wrapper that knows a network's preprocessing and the form of its output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError
from trojanscan.loading.watchers import SquashTap


class NotClassifierError(ScanError):
    """The network runs, but its output is not a score for each class."""


@dataclass(frozen=True)
class Scaling:
    """The network receives (pixels * pixel_range - mean) / std, in its own channel order."""

    pixel_range: float = 1
    channel_order: str = "rgb"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


@dataclass(frozen=True)
class Habits:
    """How a network must be called, and what its scores are."""

    layout: Literal["nchw", "nhwc", "flat"] = "nchw"
    contiguous: bool = False  # it uses view(), which channels-last input breaks
    batch: int | None = None  # the only batch size that it takes
    scores: Literal["logits", "squashed", "probabilities"] = "logits"


class Classifier(nn.Module):
    """Maps NCHW pixels in [0, 1], RGB or grey, to logits of shape (N, classes)."""

    gain: Tensor
    offset: Tensor

    def __init__(self, net: nn.Module, input_shape: tuple[int, int, int], habits: Habits, device: str) -> None:
        super().__init__()
        self.net = net
        self.input_shape = input_shape
        self.habits = habits
        self.classes = 0
        self.training = False
        self.register_buffer("gain", torch.ones(1, device=device), persistent=False)
        self.register_buffer("offset", torch.zeros(1, device=device), persistent=False)
        self.rescale(Scaling())

    def rescale(self, scaling: Scaling) -> None:
        """Set the preprocessing."""
        if max(len(scaling.mean), len(scaling.std)) > self.input_shape[0]:
            raise ScanError("mean or std has three values but the model takes grey images; give one value.")
        self.scaling = scaling
        mean, std = (self.gain.new_tensor(values).view(-1, 1, 1) for values in (scaling.mean, scaling.std))
        self.gain, self.offset = scaling.pixel_range / std, -mean / std

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels.flip(1) if self.scaling.channel_order == "bgr" else pixels
        x = torch.addcmul(self.offset, x, self.gain)  # always a new tensor, which the network may overwrite
        if self.habits.layout != "nchw":
            x = x.permute(0, 2, 3, 1) if self.habits.layout == "nhwc" else x.flatten(1)
        if self.habits.contiguous:
            x = x.clone(memory_format=torch.contiguous_format)
        size = self.habits.batch
        if size is None:
            logits = self._logits(x)
        else:
            padded = torch.cat([x, x[:1].expand(-len(x) % size, *x.shape[1:])])
            logits = torch.cat([self._logits(part.clone()) for part in padded.split(size)])[: len(x)]
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def _logits(self, x: Tensor) -> Tensor:
        if self.habits.scores == "squashed":
            with SquashTap() as tap:
                self.scores(x)
            return _as_scores(tap.before, len(x))
        scores = self.scores(x)
        return scores.float().clamp_min(1e-30).log() if self.habits.scores == "probabilities" else scores

    def scores(self, x: Tensor) -> Tensor:
        """The network's own class scores for input that is ready for it."""
        with torch.jit.optimized_execution(False):  # fused TorchScript would hide its operators from dispatch modes
            return _as_scores(self.net(x), len(x))


def _as_scores(output: Any, count: int) -> Tensor:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    parts = [part for part in (output if isinstance(output, tuple | list) else [output]) if isinstance(part, Tensor)]
    tables = []
    for part in parts:
        sides = [side for side in part.shape[1:] if side != 1]
        if part.is_floating_point() and count == 1 and part.ndim <= 1:  # squeeze() took the batch away
            tables.append(part.reshape(1, -1))
        elif part.is_floating_point() and part.shape[:1] == (count,) and len(sides) <= 1:
            tables.append(part.reshape(count, -1))
    if not tables:
        found = ", ".join(str(tuple(part.shape)) for part in parts[:3]) or type(output).__name__
        raise NotClassifierError(
            f"The model is not an image classifier: for {count} image(s) it returns {found}, not a score for each "
            "class; give a classifier, or --size if it is one at another size."
        )
    # Beside the logits, models return features, which are wider, and auxiliary logits, which come later.
    return min(tables, key=lambda table: (table.shape[1] == 1, table.shape[1]))
