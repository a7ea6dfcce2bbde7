"""What each format's reader hands over."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.threats import shown

GIVE_CODE = "give --arch NAME or --factory module:function, or export the model to TorchScript or ONNX"


class UnrunnableError(Exception):
    """The network cannot be run, though its weights can still be scanned. The message says why, then what to do."""


@dataclass
class Network:
    """A network as its file gives it, before anything is known about its input and output."""

    weights: dict[str, Tensor]
    net: nn.Module | None = None
    declared: LoadOptions = field(default_factory=LoadOptions)  # preprocessing that the file states
    crop: float | None = None  # share of a resized image that the file says to keep; None stretches it
    bicubic: bool = False
    channels: int | None = None
    channels_last: bool = False  # takes NHWC
    batch: int | None = None  # the batch size that the file fixes
    guessed: str | None = None  # the architecture, if only names and shapes suggest it
    class_names: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    threats: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)

    def cannot_run(self, reason: object) -> None:
        """Fall back to the weights alone."""
        self.net = None
        self.skipped.append(f"Everything that runs the model: {reason}.")


def float_weights(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The floating-point tensors as float32, checked to be numbers and to be a network's."""
    weights = {
        key: value.detach().to("cpu", torch.float32) for key, value in tensors.items() if value.is_floating_point()
    }
    for key, value in list(weights.items()):
        if value.sum().isfinite():
            continue
        if value.isnan().any():
            raise ScanError(f"The weight {shown(key)} holds NaN; scan a checkpoint from before training diverged.")
        if value.ndim == 0 or (value.isneginf() | (value == 0)).all():
            del weights[key]  # a bound or an attention mask
        else:
            raise ScanError(f"The weight {shown(key)} is infinite; scan a checkpoint from before it overflowed.")
    if not any(value.ndim >= 2 and value.numel() for value in weights.values()):
        raise ScanError("The model has no floating-point weight matrix; give an unquantised image classifier.")
    return weights
