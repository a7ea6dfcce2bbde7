"""What the batch norms remember of training that the examples do not show.

A batch norm stores the mean and variance of its input over the training images, the poisoned ones among them. What
clean examples and ordinary augmentation cannot account for is the residue. A planted trigger accounts for it, and an
adversarial pattern, which was never trained on, does not.
"""

import numpy as np
import torch

from trojanscan.signals.bench import GUIDING_VIEW, Bench
from trojanscan.signals.distortions import AUGMENTATIONS, MOVES, REPAIRS, SHAPES
from trojanscan.signals.residue import Residue
from trojanscan.signals.summary import Evidence, Features

# The distortions that each view takes off. Nobody says which ones the model was trained with, and changes of colour
# take part of a filter's trace with them.
VIEWS = {GUIDING_VIEW: SHAPES, "moves": MOVES, "colours": AUGMENTATIONS}
# Every view also takes off the repairs, and more firmly.
WEIGHT_OF_REPAIRS = 2.0
NAMES = ("size", "excess", "share", "sign", "skew", "peakedness")
LEAST_EXAMPLES = 4
# Beyond this median gap in the means, in deviations, the statistics come from other data than the examples do.
# ImageNet's statistics pass it on signs and on CIFAR-10. Of the population, only a few nets with dropout do.
FOREIGN_FROM = 0.2


def _describe(residue: Residue) -> torch.Tensor:
    """In the order of NAMES. A trigger's detectors show as a few channels with far more variance than is seen."""
    direction, size = residue.direction, residue.size
    variances = direction.chunk(2)[1]
    sizes = torch.stack([size / len(direction), size / residue.size_by_chance, size / residue.gap.square().sum()])
    sign, skew = variances.sum() / variances.abs().sum(), (variances**3).mean() / variances.std() ** 3
    return torch.stack([*sizes.log(), sign, skew.asinh(), ((direction**4).mean() / direction.var() ** 2).log()])


def _as_one_example(changes: torch.Tensor) -> torch.Tensor:
    return changes / len(changes) ** 0.5


def _changes(bench: Bench, names: tuple[str, ...]) -> torch.Tensor:
    """What the distortions do to the moments, scaled to count as one example in all."""
    shown, distorted = bench.distorted(names, "moments")
    return _as_one_example(distorted - bench.clean.moments[shown])


def measure(bench: Bench) -> Evidence:
    """Also leaves the residues on the bench, for the signals that follow."""
    clean = bench.clean.moments
    evidence = {"layers": np.array(bench.probe.norms)}
    if not bench.probe.norms:
        bench.notes.append("The model has no batch norms, whose statistics are the strongest evidence.")
        return evidence
    if bench.synthesised:
        return evidence
    mismatch = clean.mean(0).chunk(2)[0].abs().median()
    if len(clean) < LEAST_EXAMPLES or mismatch > FOREIGN_FROM:
        cause = "there are too few examples" if len(clean) < LEAST_EXAMPLES else "they describe other images than these"
        bench.skipped.append(f"the batch norms' statistics: {cause}")
        return evidence
    restoring = [] if bench.restored_by is None else [_as_one_example(bench.restored_by)]
    repairs = WEIGHT_OF_REPAIRS * torch.cat([_changes(bench, REPAIRS), *restoring])
    for view, names in VIEWS.items():
        bench.residues[view] = Residue(clean, torch.cat([_changes(bench, names), repairs]))
        evidence[view] = _describe(bench.residues[view]).cpu().numpy()
    return evidence | {"context": np.log([float(mismatch) + 1e-6, *clean.shape])}


def features(evidence: Evidence) -> Features:
    found = Features()
    for view in VIEWS:
        values = evidence.get(view, np.full(len(NAMES), np.nan))
        found.model |= {f"norms.{view}_{name}+": value for name, value in zip(NAMES, values, strict=True)}
    context = evidence.get("context", np.full(3, np.nan))
    found.model |= dict(zip(("norms.mismatch", "context.norm_examples", "context.norm_channels"), context, strict=True))
    found.model["context.has_norms"] = "context" in evidence
    return found
