"""The usual ways of turning a picture into a network's input, most likely first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from trojanscan.loading.classifier import Scaling
from trojanscan.loading.examples import Pictures, as_float
from trojanscan.loading.network import Network
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.probing import Prober, Size

IMAGENET = Scaling(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
_CENTRED = Scaling(mean=(0.5,), std=(0.5,))
_BGR = Scaling(channel_order="bgr")
_COLOUR = (
    Scaling(),
    IMAGENET,
    _CENTRED,
    _BGR,
    Scaling(mean=(0.4914, 0.4822, 0.4465), std=(0.2023, 0.1994, 0.201)),  # CIFAR-10, as most code has it
    Scaling(255),
    Scaling(255, "bgr"),
    Scaling(255, "bgr", mean=(103.939, 116.779, 123.68)),  # Caffe and Keras
)
_GREY = (Scaling(), Scaling(mean=(0.1307,), std=(0.3081,)), _CENTRED, Scaling(255))
_LARGEST_LIKELY_SIDE = 384
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Framing:
    """How a picture comes to the input size: stretched, or scaled and cropped to the central share `crop`."""

    size: Size
    crop: float | None = None
    bicubic: bool = False

    def apply(self, picture: Tensor, channels: int) -> Tensor:
        """One picture as floats in [0, 1], with the size and channels that the network takes."""
        x = as_float(picture)
        if len(x) == 3 and channels == 1:
            x = x[:1] if torch.equal(x[:2], x[1:]) else (x * torch.tensor(_LUMA).view(3, 1, 1)).sum(0, keepdim=True)
        height, width = self.size
        if x.shape[1:] != self.size:
            scaled = self.size
            if self.crop is not None:
                factor = max(height / x.shape[1], width / x.shape[2]) / self.crop
                x = _centre(x, *(min(side, 4 * min(x.shape[1:])) for side in x.shape[1:]))  # bounds thin strips
                scaled = (max(height, round(x.shape[1] * factor)), max(width, round(x.shape[2] * factor)))
            if x.shape[1:] != scaled:
                x = F.interpolate(x[None], scaled, mode="bicubic" if self.bicubic else "bilinear", antialias=True)[0]
            x = _centre(x, height, width)
        return x.clamp(0, 1).expand(channels, -1, -1)


def _centre(x: Tensor, height: int, width: int) -> Tensor:
    return x.narrow(1, (x.shape[1] - height) // 2, height).narrow(2, (x.shape[2] - width) // 2, width)


@dataclass(frozen=True)
class Recipe:
    """One whole preprocessing. `min_max` stretches each image over [0, 1], as NIST's round 1 does."""

    framing: Framing
    scaling: Scaling
    min_max: bool = False

    def images(self, pictures: list[Tensor], channels: int) -> Tensor:
        """The pictures as the classifier takes them."""
        x = torch.stack([self.framing.apply(picture, channels) for picture in pictures])
        if self.min_max:
            low, high = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
            x = (x - low) / (high - low).clamp_min(1e-6)
        return x

    def words(self, channels: int) -> str:
        """The recipe for a report."""
        scaling, (height, width) = self.scaling, self.framing.size
        parts = [f"{height}x{width} {'grey' if channels == 1 else scaling.channel_order.upper()}"]
        if self.framing.crop is not None:
            parts.append(f"centre crop of {self.framing.crop:.1%}")
        parts.append(f"pixels in [0, {scaling.pixel_range:g}]" + " by each image's minimum and maximum" * self.min_max)
        if any(scaling.mean) or set(scaling.std) != {1}:
            parts += [f"{name} {' '.join(f'{v:g}' for v in getattr(scaling, name))}" for name in ("mean", "std")]
        else:
            parts.append("no normalisation")
        return ", ".join(parts)


def framings(prober: Prober, network: Network, options: LoadOptions, pictures: Pictures | None) -> Iterator[Framing]:
    """Framings at sizes that the network runs on. Later ones cost a forward pass, so they are found on demand."""
    fixed = options.size or network.declared.size
    sizes = Counter((p.shape[1], p.shape[2]) for p in pictures.pixels) if pictures else Counter()
    own = sizes.most_common(1)[0][0] if sizes else None
    uniform = own is not None and 2 * sizes[own] > sizes.total()
    nist_crop = Framing((224, 224), 224 / 256) if pictures and pictures.nist_names and own == (256, 256) else None
    if fixed:
        if prober.takes(fixed):
            yield nist_crop if nist_crop and nist_crop.size == fixed else Framing(fixed, network.crop, network.bicubic)
            if set(sizes) - {fixed}:
                yield Framing(fixed, 0.875 if network.crop is None else None)
        return
    if nist_crop and prober.takes(nist_crop.size):
        yield nist_crop
    if own and uniform and max(own) <= _LARGEST_LIKELY_SIDE and prober.takes(own):
        yield Framing(own)
    natural = prober.natural_size()
    if natural:
        yield Framing(natural)
        if natural[0] >= 224 and set(sizes) - {natural}:
            yield Framing(natural, 0.875)
    elif own and prober.takes(own):
        yield Framing(own)


def recipes(framing: Framing, channels: int, network: Network, options: LoadOptions, round_one: bool) -> list[Recipe]:
    """The recipes for one framing that agree with what the user and the file say."""
    usual = list(_COLOUR if channels == 3 else _GREY)
    if round_one:
        usual.insert(0, _BGR)
    said = options if options.mean or options.std else network.declared
    if said.mean or said.std:
        mean, std = said.mean or (0.0,), said.std or (1.0,)
        pixel_range = said.pixel_range or (255 if max(mean) > 1 or max(std) > 10 else 1)
        stated = Scaling(pixel_range, said.channel_order or "rgb", mean, std)
        usual = [stated, replace(stated, channel_order="bgr")] if said is options and channels == 3 else [stated]
    elif options.pixel_range:
        usual = [scaling for scaling in usual if scaling.pixel_range == options.pixel_range]
    given = {name: value for name in ("pixel_range", "channel_order") if (value := getattr(options, name))}
    scalings = dict.fromkeys(replace(scaling, **given) for scaling in usual)
    return [
        Recipe(framing, scaling, scaling == _BGR and framing.size == (224, 224) and not given) for scaling in scalings
    ]
