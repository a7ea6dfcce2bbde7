"""What the user can say about a model that its file does not."""

import math
import re
from dataclasses import dataclass
from numbers import Integral, Real

from trojanscan.errors import ScanError
from trojanscan.loading import limits


@dataclass(frozen=True)
class LoadOptions:
    """The network receives (pixels * pixel_range - mean) / std, with channels, mean and std in `channel_order`.

    `size` is (height, width). Whatever is None is taken from the file or chosen by accuracy on the examples.
    """

    arch: str | None = None
    factory: str | None = None
    size: tuple[int, int] | None = None
    pixel_range: float | None = None
    channel_order: str | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.arch is not None and self.factory is not None:
            raise ScanError("Both arch and factory name the network; give only one.")
        if self.arch is not None and not re.fullmatch(r"((timm|torchvision)/)?[\w.-]+", str(self.arch)):
            raise ScanError(f"arch is {self.arch!r}; give a torchvision or timm name such as resnet18.")
        if self.factory is not None and not re.fullmatch(r".+:[\w.]+", str(self.factory)):
            raise ScanError(f"factory is {self.factory!r}; write it as module:function.")
        if self.pixel_range not in (None, 1, 255):
            raise ScanError(f"The pixel range is {self.pixel_range!r}; give 1 or 255.")
        if self.channel_order not in (None, "rgb", "bgr"):
            raise ScanError(f"The channel order is {self.channel_order!r}; give rgb or bgr.")
        if self.size is not None:
            object.__setattr__(self, "size", _size(self.size))
        for name in ("mean", "std"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _per_channel(name, getattr(self, name)))
        if self.std is not None and min(self.std) <= 0:
            raise ScanError(f"std is {self.std}; give numbers above 0.")


def _size(given: object) -> tuple[int, ...]:
    sides = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(sides) != 2 or not all(isinstance(side, Integral) and 1 <= int(side) <= limits.INPUT_SIDE for side in sides):
        raise ScanError(f"The input size is {given!r}; give a height and a width from 1 to {limits.INPUT_SIDE}.")
    return tuple(map(int, sides))


def _per_channel(name: str, given: object) -> tuple[float, ...]:
    values = tuple(given) if isinstance(given, tuple | list) else (given,)
    if len(values) not in (1, 3) or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise ScanError(f"{name} is {given!r}; give one finite number, or three for the three channels.")
    return tuple(map(float, values))
