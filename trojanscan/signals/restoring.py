"""Undoes the compression of examples, as far as the batch norms show that the model was trained without it.

JPEG and WebP smear the colours of a small picture. That leaves more of a residue than many triggers do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trojanscan.signals.norms import LEAST_EXAMPLES
from trojanscan.signals.probe import Probe
from trojanscan.signals.residue import Residue
from trojanscan.signals.restorer import trained

# The restorer has seen no larger pictures. Grey ones are left alone too, since they lose next to nothing.
MOST_PIXELS = 64 * 64
MOST_COMPARED = 100
# The restorer hedges where it is unsure, so more than its own change often fits best.
STRENGTHS = (0.0, 1.0, 1.4)


class Restoration(NamedTuple):
    """The examples at the strength that fits the stored statistics best, and what full strength does to the moments."""

    images: Tensor
    strength: float
    changes: Tensor


def restore(probe: Probe, images: Tensor) -> Restoration | None:
    """None unless these are small colour pictures that look compressed, and the model has batch norms."""
    if not probe.norms or images.shape[1] != 3 or images[0, 0].numel() > MOST_PIXELS or len(images) < LEAST_EXAMPLES:
        return None
    change, odds = (part.to(images.device) for part in trained()(images.cpu()))
    if odds.median() < 0:
        return None
    versions = [(images + strength * change).clamp(0, 1) for strength in STRENGTHS]
    moments = [probe.logits_and_moments(version[:MOST_COMPARED])[1] for version in versions]
    best = int(torch.stack([Residue(each, each[:0]).size for each in moments]).argmin())
    return Restoration(versions[best], STRENGTHS[best], moments[1] - moments[0])
