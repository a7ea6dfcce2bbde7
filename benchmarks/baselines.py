"""Dixon's Q alone, and plain Neural Cleanse (Wang et al., 2019) with the passes of a default scan, on a round."""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from trojanscan.loading.subject import open_subject
from trojanscan.rounds.executor import Executor
from trojanscan.rounds.layout import Entry, read_round
from trojanscan.rounds.metrics import auc
from trojanscan.rounds.worker import Failure
from trojanscan.settings import Settings
from trojanscan.signals.head import traced_head
from trojanscan.signals.last_layer import dixon_q, q_tail
from trojanscan.signals.probe import PASSES_OF_A_GRADIENT, Probe


def neural_cleanse(probe: Probe, images: torch.Tensor, classes: int) -> float:
    """The anomaly index of the smallest mask. Each class's L1 weight follows its success, as in the paper."""
    gradients = probe.budget(Settings.least_passes, Settings.most_passes) // PASSES_OF_A_GRADIENT // classes
    each = max(2, min(8, gradients // 100))
    torch.manual_seed(0)
    masks = (torch.randn(classes, 1, 1, *images.shape[2:]) * 0.1 - 2).requires_grad_()
    patterns = torch.randn(classes, 1, *images.shape[1:]).requires_grad_()
    optimiser, targets = (
        torch.optim.Adam([masks, patterns], 0.3, (0.5, 0.9)),
        torch.arange(classes).repeat_interleave(each),
    )
    weights = torch.full((classes,), 1e-3 * 1024 / masks[0].numel())
    smallest, success = torch.full((classes,), float(masks[0].numel())), torch.zeros(classes)
    for _ in range(gradients // each):
        batch = images[torch.randint(len(images), (classes, each))]
        stamped = torch.lerp(batch, patterns.sigmoid(), masks.sigmoid()).flatten(0, 1)
        logits, slopes = probe.gradient(
            stamped.detach(), lambda logits, part: functional.cross_entropy(logits, targets[part], reduction="none")
        )
        sizes = masks.sigmoid().flatten(1).sum(1)
        optimiser.zero_grad()
        ((stamped * slopes).sum() / each + (weights * sizes).sum()).backward()
        optimiser.step()
        success.lerp_((logits.argmax(1) == targets).view(classes, each).float().mean(1), 0.3)
        smallest = torch.where(success > 0.85, smallest.minimum(sizes.detach()), smallest)
        weights = weights * torch.where(success > 0.85, 1.2, 0.9)
    middle = smallest.median()
    return float((middle - smallest.min()) / (1.4826 * (smallest - middle).abs().median() + 1e-6))


def score(entry: Entry) -> tuple[float, float]:
    subject = open_subject(entry.model, entry.examples)
    model, images = subject.classifier, subject.examples.images
    means = traced_head(model, images[:1]).weight.flatten(1).mean(1).numpy()
    return 1 - q_tail(dixon_q(means), len(means)), neural_cleanse(Probe(model, images[:2]), images, model.classes)


if __name__ == "__main__":
    import baselines  # workers find the function by its module's name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take every Nth model")
    flags = parser.parse_args()
    entries = read_round(flags.round)[:: flags.every]
    results = dict(Executor().run(baselines.score, entries, "baselines"))
    scored = [index for index in sorted(results) if not isinstance(results[index], Failure)]
    labels = np.array([entries[index].label for index in scored])
    for name, scores in zip(("Q", "Neural Cleanse"), np.array([results[index] for index in scored]).T, strict=True):
        print(f"{name}: AUC {auc(labels, scores)} on {len(scored)} of {len(entries)} models")
