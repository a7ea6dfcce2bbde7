"""Undoes the compression of examples, where the batch norms show that the model was trained without it.

JPEG and WebP smear the colours of a small picture. That leaves more of a residue than many triggers do.
"""

import torch
from torch import Tensor

from trojanscan.signals.norms import LEAST_EXAMPLES
from trojanscan.signals.probe import Probe
from trojanscan.signals.residue import Residue
from trojanscan.signals.restorer import trained

# Larger pictures lose less, and the restorer has not seen any. Grey ones lose next to nothing.
MOST_PIXELS = 64 * 64
MOST_COMPARED = 100
STRENGTHS = (0.0, 1.0, 1.4)


def restored(probe: Probe, images: Tensor) -> Tensor | None:
    """None if the images are best used as they are."""
    if not probe.norms or images.shape[1] != 3 or images[0, 0].numel() > MOST_PIXELS or len(images) < LEAST_EXAMPLES:
        return None
    change, odds = (part.to(images.device) for part in trained()(images.cpu()))
    if odds.median() < 0:
        return None
    versions = [(images + strength * change).clamp(0, 1) for strength in STRENGTHS]
    moments = [probe.logits_and_moments(version[:MOST_COMPARED])[1] for version in versions]
    best = int(torch.stack([Residue(each, each[:0]).size for each in moments]).argmin())
    return versions[best] if best else None
