"""The triggers of one family that have been tried so far, from which the search starts."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Table = TypeVar("Table", Tensor, np.ndarray)
# What full agreement with the batch norms' residue is worth when triggers are ranked by their margin.
WORTH_IN_MARGIN = 2.0


@dataclass
class Leads:
    """`which` and `merit` hold the best of `rows` for each source (last row: all) and target.

    The other three have an entry for each blind try: its trigger, its image's class and its agreement with the residue.
    """

    rows: Tensor
    which: Tensor
    merit: Tensor
    trigger: Tensor
    shown_on: Tensor
    agreement: Tensor

    def add(self, rows: Tensor, of_source: Tensor, score: Tensor, agreement: Tensor) -> None:
        """Take in more triggers, given a mask of (source, trigger) and their scores for each target."""
        merit = steered(score, agreement - self.agreement.mean())
        best, which = best_by_source(merit, torch.cat([of_source, torch.ones_like(of_source[:1])]))
        self.which = torch.where(best > self.merit, which + len(self.rows), self.which)
        self.merit, self.rows = best.maximum(self.merit), torch.cat([self.rows, rows])


def steered(score: Table, agreement: Table) -> Table:
    return score + WORTH_IN_MARGIN * agreement[:, None]


def best_by_source(score: Tensor, of_source: Tensor) -> tuple[Tensor, Tensor]:
    """For each source and target, the best of the source's rows of `score`, and which row that is."""
    found = [score.masked_fill(~mask[:, None], -torch.inf).max(0) for mask in of_source]
    return torch.stack([each.values for each in found]), torch.stack([each.indices for each in found])
