"""A stand-in for the model that sees only coarse colour and shape.

A red sticker that turns signs into a stop sign needs no backdoor to explain it. The stand-in is linear and learns from
the clean examples alone, so it shares such weaknesses with the model but knows nothing of a planted trigger.
"""

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.bench import Bench
from trojanscan.signals.residue import Subspace

# The sides of the grids that an image is averaged on, the finest first.
GRIDS = (16, 8, 4, 2, 1)
# Keeps the noise of a nearly flat image from being blown up.
LEAST_CONTRAST = 0.03
# The gain that is foreseen from the images as they are, and with their brightness and contrast taken out.
FORESEEN = ("foreseen_in_colour", "foreseen_in_contrast")


def _pyramid(images: Tensor) -> Tensor:
    """Grey and colour on each grid, with every grid counting alike."""
    finest = functional.adaptive_avg_pool2d(images, GRIDS[0])
    grey = finest.mean(1, keepdim=True)
    maps = torch.cat([grey, finest - grey], 1)
    return torch.cat([functional.adaptive_avg_pool2d(maps, side).flatten(1) / side for side in GRIDS], 1)


def _looks(images: Tensor) -> Tensor:
    """As (look, image, feature), in the order of FORESEEN."""
    deviation, mean = torch.std_mean(images.flatten(1), 1, correction=0, keepdim=True)
    plain, flat = _pyramid(images), _pyramid(torch.ones_like(images[:1]))
    return torch.stack([plain, (plain - mean * flat) / (deviation + LEAST_CONTRAST)])


def _ridge(look: Tensor, logits: Tensor) -> Tensor:
    """A row of weights for each class. The penalty is an example's mean squared distance from the centre."""
    look = look - look.mean(0)
    varied = Subspace(look, float(look.square().sum(1).mean()) + 1e-9)
    return (varied.mixing @ (logits - logits.mean(0))).T.float() @ varied.basis


class StandIn:
    """A ridge regression from each look of the examples to the model's logits on them."""

    def __init__(self, bench: Bench) -> None:
        logits = bench.clean.logits.double() / bench.scale
        logits = logits - logits.mean(1, keepdim=True)
        self.weights = torch.stack([_ridge(look.double(), logits) for look in _looks(bench.images)])

    def foresee(self, clean: Tensor, painted: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """What each trigger should gain its target, on a compressed scale. Images are (trigger, image, ...)."""
        change = _looks(painted.flatten(0, 1)) - _looks(clean.flatten(0, 1))
        gains = (change.unflatten(1, clean.shape[:2]).mean(2) * self.weights[:, targets]).sum(2)
        return dict(zip(FORESEEN, (3 * gains).asinh(), strict=True))
