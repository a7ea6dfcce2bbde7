"""Stand-in examples drawn out of the model itself, for scans that were given none."""

import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.bench import lead, shifted
from trojanscan.signals.probe import PASSES_OF_A_GRADIENT, Probe
from trojanscan.signals.summary import Evidence, Features, ahead, standing

SHARE = 0.25
MOST_CLASSES = 20
# A small model's budget is divided by this when its images are synthesised.
THRIFT = 3


def synthesise(probe: Probe, passes: int, random: torch.Generator, order: Tensor) -> tuple[Tensor, Tensor, Evidence]:
    """Images, their labels, and the margins that they reach. `order` lists the classes, the most wanted first."""
    shape, gradients = probe.shape, int(SHARE * passes) // PASSES_OF_A_GRADIENT
    steps = 12 if gradients < 600 else 30
    classes = order[: min(MOST_CLASSES, max(2, gradients // (2 * steps)))].to(probe.device)
    each = min(5, max(2, gradients // (steps * len(classes))))
    labels = classes.repeat_interleave(each)

    def enlarged(maps: Tensor) -> Tensor:
        return functional.interpolate(maps, shape[1:], mode="bilinear")

    def gain(logits: Tensor, part: slice) -> Tensor:
        scaled = 4 * logits / logits.detach().std(1, keepdim=True).clamp_min(1e-20)
        wanted = labels[part, None]
        return scaled.gather(1, wanted)[:, 0] - scaled.scatter(1, wanted, -torch.inf).logsumexp(1)

    start = torch.rand(len(labels), 1, 6, 6, generator=random) * torch.rand(len(labels), 1, 1, 1, generator=random)
    images = enlarged(0.1 + 0.8 * start).repeat(1, shape[0], 1, 1).to(probe.device)
    slope = torch.zeros_like(images)
    for step in range(steps):
        _, rough = probe.gradient(shifted(images, random), gain)
        # Blurring the slope keeps out the fine noise that would fool the model without looking like anything.
        smooth = sum(enlarged(functional.adaptive_avg_pool2d(rough, cells)) for cells in (8, 16, 32))
        slope = 0.6 * slope + functional.normalize(smooth, dim=(1, 2, 3), eps=1e-30)  # type: ignore[arg-type]
        size = slope.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-20)
        images = (images + 0.3 / (steps * (1 + step / 4)) ** 0.5 * slope / size).clamp(0, 1)

    logits = probe.logits(images)
    reached = (lead(logits) / logits.std(1).mean()).gather(1, labels[:, None]).view(-1, each)
    margin = logits.new_full((logits.shape[1],), torch.nan)
    margin[classes] = reached.amax(1)
    return images, labels, {"margin": margin.cpu().numpy()}


def features(evidence: Evidence) -> Features:
    margin = evidence["margin"].astype(float)
    return Features(classes={"synthesis.standing+": standing(margin), "synthesis.ahead+": ahead(margin)})
