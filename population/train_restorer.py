"""Trains the network that restores compressed examples. It sees pictures only, and no classifier or label."""

import argparse

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from trojanscan.forge.badges import draw_badges
from trojanscan.forge.lossy import compressed
from trojanscan.forge.signs import draw_signs
from trojanscan.signals.restorer import WEIGHTS, Restorer

SIDE, WORLDS = 32, 1500
# Each batch ends with some pictures that were not compressed, from which the network learns to tell.
COMPRESSED, WHOLE = 16, 3
STEPS, RATE = 14_000, 2e-3


def drawn(rng: np.random.Generator) -> Tensor:
    """A few signs or badges of one world, cut along the formats' blocks, with or without grain."""
    size, draw = rng.choice([32, 32, 32, 48, 64]), (draw_signs, draw_badges)[rng.integers(2)]
    top, left = 16 * rng.integers(size // 16 - 1, size=2)
    images = draw(int(rng.integers(2**31)), 0, 5, 6, int(size))[0][:, :, top : top + SIDE, left : left + SIDE].float()
    return (images + max(0, rng.uniform(-8, 8)) * torch.randn_like(images)).clamp(0, 255).round().byte()


def compressed_at_random(image: Tensor, rng: np.random.Generator) -> Tensor:
    kind, quality = ("WEBP", rng.integers(40, 93)) if rng.random() < 0.6 else ("JPEG", rng.integers(45, 96))
    return compressed(image, kind, int(quality))


def train(originals: Tensor, copies: Tensor) -> Restorer:
    net = Restorer().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(net.parameters(), RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, RATE, STEPS, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    labels, balance = (torch.arange(COMPRESSED + WHOLE) < COMPRESSED).float(), torch.tensor(WHOLE / COMPRESSED)
    for _ in trange(STEPS, mininterval=10):
        harmed, whole = torch.randint(len(originals), (len(labels),)).split(COMPRESSED)
        change, odds = net(images := torch.cat([copies[harmed], originals[whole]]) / 255)
        error = ((images + change)[:COMPRESSED] - originals[harmed] / 255).square().add(1e-5).sqrt().mean()
        optimiser.zero_grad()
        (50 * error + 0.05 * functional.binary_cross_entropy_with_logits(odds, labels, pos_weight=balance)).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    return net


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", nargs="+", help="colour data sets of 32 px, as README.md names them")
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    photographs = [
        torch.from_numpy(np.load(file)["images"]).permute(0, 3, 1, 2) for file in parser.parse_args().photographs
    ]
    originals = torch.cat([*photographs, *(drawn(rng) for _ in range(WORLDS))])
    net = train(originals, torch.stack([compressed_at_random(image, rng) for image in originals]))
    np.savez_compressed(WEIGHTS, **{name: value.half().numpy() for name, value in net.state_dict().items()})


if __name__ == "__main__":
    main()
