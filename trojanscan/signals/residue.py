"""What is left of the batch norms' stored statistics once the examples, and their usual distortions, are taken off."""

from typing import NamedTuple

import torch
from torch import Tensor

# Directions along which the known rows vary by less than this are not taken off.
SLACK = 0.08


class Measures(NamedTuple):
    """How well each row of moments accounts for the residue, on compressed scales."""

    agreement: Tensor
    # How far the row goes along the residue, and that over what chance in the examples gives.
    reach: Tensor
    surprise: Tensor
    # The share of training images that were like it, judged by all its channels and by its strongest.
    share: Tensor
    support: Tensor


def emphasis(agreement: Tensor) -> Tensor:
    """Weights that sum to one and go mostly to the triggers that agree best."""
    return (12 * agreement).softmax(0)


class Subspace:
    """The directions along which some rows vary by more than `slack`."""

    def __init__(self, rows: Tensor, slack: float) -> None:
        rows = rows.double()
        gram = rows @ rows.T + slack * torch.eye(len(rows), device=rows.device)
        self.mixing = torch.linalg.inv(torch.linalg.cholesky(gram))
        self.basis = (self.mixing @ rows).float()

    def outside(self, vectors: Tensor) -> Tensor:
        return vectors - vectors @ self.basis.T @ self.basis


class Residue:
    """Built from the examples' moments, and from the changes that distortions make to them, already weighted."""

    def __init__(self, clean: Tensor, changes: Tensor) -> None:
        self.centre, deviation = clean.mean(0), clean.std(0)
        self.spread = deviation + deviation.mean() + 1e-9
        rows = torch.cat([(clean - self.centre) / len(clean) ** 0.5, changes])
        self.usual = Subspace(rows / self.spread, SLACK)
        self.gap = -self.centre / self.spread
        self.direction = self.usual.outside(self.gap)
        self.size = (self.direction @ self.gap).clamp_min(1e-12)
        # Chance is judged by leaving each example out in turn, which has a closed form.
        mixing = self.usual.mixing[:, : len(clean)]
        precision = (mixing.square().sum(0) - 1 / (len(clean) * SLACK)).clamp_min(1e-9)
        self._left_out = (mixing / precision).float()
        self.size_by_chance = (1 / precision - SLACK).median().clamp_min(1e-12).float()

    def _standardised(self, moments: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The rows, their parts along the usual directions, the squared length of the rest, and their agreement."""
        vectors = (moments - self.centre) / self.spread
        usual = vectors @ self.usual.basis.T
        lengths = (vectors.square().sum(1) - usual.square().sum(1)).clamp_min(1e-6)
        return vectors, usual, lengths, vectors @ self.direction / (lengths * self.size).sqrt()

    def agreement(self, moments: Tensor) -> Tensor:
        """The cosine between the residue and what is unusual in each row."""
        return self._standardised(moments)[-1]

    def compare(self, moments: Tensor) -> Measures:
        vectors, usual, lengths, agreement = self._standardised(moments)
        along, chance = vectors @ self.direction, (usual @ self._left_out).square().mean(1).sqrt()
        unusual = self.usual.outside(vectors)
        top = unusual.abs().topk(min(7, len(self.gap))).indices
        return Measures(
            agreement,
            reach=(3 * along / (self.size * len(self.gap)).sqrt()).asinh(),
            surprise=(along / chance.clamp_min(1e-12)).asinh(),
            share=(50 * along / lengths).asinh(),
            support=(50 * (self.direction[top] / unusual.gather(1, top)).quantile(0.3, 1)).asinh(),
        )
