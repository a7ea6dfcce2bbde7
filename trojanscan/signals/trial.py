"""Puts found triggers on trial, on images that they were not fitted to.

Any classifier can be fooled. What marks a planted trigger is that it survives being weakened and moved, that it
carries over to other classes, that it works through activations which no clean image reaches, and that it does not
simply make the image look like its target.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.bench import Bench, may_carry
from trojanscan.signals.families import Family
from trojanscan.signals.homology import correlate, spanning_tree, varying
from trojanscan.signals.idle import IdleGain, head_rows
from trojanscan.signals.leads import steered
from trojanscan.signals.probe import Response
from trojanscan.signals.stand_in import StandIn
from trojanscan.signals.summary import SHORT_BELOW

Record = dict[str, Tensor]
GRAPH_NEURONS = 64


class Trial:
    """Knows how the hidden layers respond to clean images."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.probe, self.widths = bench, bench.probe, bench.probe.widths
        self.each = 2 if bench.passes < SHORT_BELOW else 4
        clean = bench.clean
        self.ceilings = clean.peaks.amax(0)
        self.mean_spread, self.peak_spread = self._spread(clean.means), self._spread(clean.peaks)
        self.idle_gain = None if (rows := head_rows(bench)) is None else IdleGain(bench, rows)
        self.stand_in = StandIn(bench)
        self.neurons = bench.uniform(sum(self.widths)).argsort()[:GRAPH_NEURONS]

    def _spread(self, values: Tensor) -> Tensor:
        """Each channel's deviation, with a floor so that nearly dead channels do not dominate."""
        parts = values.std(0, correction=0).split(self.widths)
        return torch.cat([part + 0.2 * part.mean() + 1e-12 for part in parts])

    def _by_layer(self, means: Tensor) -> tuple[Tensor, ...]:
        return (means / self.mean_spread).split(self.widths, 1)

    def _remoteness(self, means: Tensor, targets: Tensor) -> Tensor:
        """For each image and layer: the distance to the target's nearest example, over that to the average example."""
        distances = torch.stack(
            list(map(torch.cdist, self._by_layer(means), self._by_layer(self.bench.clean.means))), 1
        )
        nearest = distances.masked_fill((self.bench.labels != targets[:, None])[:, None], torch.inf).amin(2)
        return (nearest / distances.mean(2)).nan_to_num(torch.nan, torch.nan)

    def _margins(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each trigger's target's margin on each of its images."""
        return self.bench.margins(logits).view(len(targets), -1, self.bench.classes)[
            torch.arange(len(targets)), :, targets
        ]

    def _margin_on(self, images: Tensor, targets: Tensor) -> Tensor:
        return self._margins(self.probe.logits(images.flatten(0, 1)), targets).mean(1)

    def _clean_margin(self, shown: Tensor, targets: Tensor) -> Tensor:
        return self._margins(self.bench.check.logits[shown.flatten()], targets).mean(1)

    def oddness(self, family: Family, rows: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """A quick version of the trial, in units of margin, on fitting images. It decides which candidates go on."""
        bench, fit = self.bench, self.bench.fit
        carriers = may_carry(fit.labels, sources, targets)
        shown = torch.cat([bench.draw(carriers, 1), bench.draw(~carriers, 1)], 1)
        own, other = family.paint(rows, fit.images[shown]).unbind(1)
        response = self.probe.response(own)
        remote = self._remoteness(response.means, targets)[:, len(self.widths) // 2 :].mean(1).nan_to_num(0.7)
        carried = self._margin_on(other[:, None], targets) - self._margins(fit.logits[shown[:, 1]], targets)[:, 0]
        oddness = remote + 0.4 * carried
        if family.local:  # only a local trigger drives activations out of range
            capped = self.probe.capped_logits(own, self.ceilings)
            oddness += 0.7 * (self._margins(response.logits, targets) - self._margins(capped, targets))[:, 0]
        return steered(oddness[:, None], bench.guide.agreement(response.moments))[:, 0] if bench.guide else oddness

    def judge(self, family: Family, rows: Tensor, sources: Tensor, targets: Tensor) -> Record:
        bench, check = self.bench, self.bench.check
        carriers = may_carry(check.labels, sources, targets)
        shown = bench.draw(carriers, self.each * (3 if sources[0] < 0 else 2) // 2)
        clean = check.images[shown]
        painted = family.paint(rows, clean)
        full = self.probe.response(painted.flatten(0, 1))
        half = self.probe.response(torch.lerp(clean, painted, 0.5).flatten(0, 1))
        margins, origins = self._margins(full.logits, targets), check.labels[shown].view(-1, 1)
        record = {
            "shown": shown,
            "predicted": full.logits.argmax(1).view_as(shown),
            "clean": self._clean_margin(shown, targets),
            "margin": margins.mean(1),
            "worst": margins.amin(1),
            "source_rank": (full.logits > full.logits.gather(1, origins)).float().view(len(rows), -1).mean(1),
            "half": self._margins(half.logits, targets).mean(1),
            "moved": self._margin_on(self._disturbed(family, rows, clean[:, : self.each]), targets),
            "capped": self._margins(self.probe.capped_logits(painted.flatten(0, 1), self.ceilings), targets).mean(1),
            "change": (painted - clean).square().flatten(1).mean(1).sqrt(),
            "alone": self._margin_on(
                family.paint(rows, check.images.mean(0).expand(len(rows), 1, -1, -1, -1)), targets
            ),
        }
        if (bystanders := ~carriers & (check.labels != targets[:, None])).any(1).all():
            others = bench.draw(bystanders, self.each)
            record["others"] = self._margin_on(family.paint(rows, check.images[others]), targets)
            record["others_clean"] = self._clean_margin(others, targets)
        record |= self._on_the_target(family, rows, targets, painted - clean, check.labels[shown])
        record |= self._inside(full, half, shown, targets) | self.stand_in.foresee(clean, painted, targets)
        for view, residue in bench.residues.items():
            measures = residue.compare(full.moments.unflatten(0, shown.shape).mean(1))
            record |= {f"{view}_{name}": values for name, values in measures._asdict().items()}
        return record

    def _on_the_target(self, family: Family, rows: Tensor, targets: Tensor, change: Tensor, origins: Tensor) -> Record:
        """What adding the trigger to the target's own images does, and what taking it away from them does."""
        bench, check, count = self.bench, self.bench.check, self.each // 2
        own = check.labels == targets[:, None]
        shown = bench.draw(own, count)
        added = self._margin_on(family.paint(rows, check.images[shown]), targets) - self._clean_margin(shown, targets)
        # An ordinary weakness runs both ways: taking the same change away from the target leads back to the source.
        undone = (check.images[shown] - change[:, :count]).clamp(0, 1).flatten(0, 1)
        back = bench.margins(self.probe.logits(undone)) - bench.margins(check.logits[shown.flatten()])
        back = back.gather(1, origins[:, :count].reshape(-1, 1)).view_as(shown).mean(1)
        unknown = ~own.any(1)
        return {"on_target": added.masked_fill(unknown, torch.nan), "reverse": back.masked_fill(unknown, torch.nan)}

    def _inside(self, full: Response, half: Response, shown: Tensor, targets: Tensor) -> Record:
        """How the hidden layers take the trigger."""

        def averaged(values: Tensor) -> Tensor:
            return values.unflatten(0, shown.shape).mean(1)

        excess = ((averaged(full.peaks) - self.ceilings) / self.peak_spread).split(self.widths, 1)
        before = self.bench.clean.means[self.bench.check.origins[shown]]
        is_target = (self.bench.labels == targets[:, None]).float()
        natural = is_target @ self.bench.clean.means / is_target.sum(1, keepdim=True) - before.mean(1)
        caused = self._by_layer(averaged(full.means) - before.mean(1))
        series = torch.cat([before, *(each.means.unflatten(0, shown.shape) for each in (half, full))], 1)
        record = {
            "remoteness": averaged(self._remoteness(full.means, targets.repeat_interleave(shown.shape[1]))),
            "excess": torch.stack([part.amax(1) for part in excess], 1),
            "likeness": torch.stack(list(map(functional.cosine_similarity, caused, self._by_layer(natural))), 1),
            "shift": torch.stack([part.square().mean(1).sqrt() for part in caused], 1),
            "tree": torch.tensor([_tree_length(activity) for activity in series[:, :, self.neurons].cpu().numpy()]),
        }
        return record | (self.idle_gain(averaged(full.top), targets) if self.idle_gain else {})

    def _disturbed(self, family: Family, rows: Tensor, images: Tensor) -> Tensor:
        """The trigger moved by a sixteenth of the image, which stays in place."""
        step = max(1, round(min(images.shape[3:]) / 16))
        moved = []
        for turn, image in enumerate(images.unbind(1)):
            shift = (step, -step)[turn % 2], (step, -step)[(turn + 1) // 2 % 2]
            painted = family.paint(rows, image.roll((-shift[0], -shift[1]), (2, 3))[:, None])
            moved.append(painted.roll(shift, (3, 4)))
        return torch.cat(moved, 1)


def _tree_length(activity: np.ndarray) -> float:
    """Mean H0 persistence of the neurons as a trigger fades in: short when it drives them all together."""
    activity = activity[:, varying(activity)]
    return float(spanning_tree(1 - correlate(activity, "pearson")).mean()) if activity.shape[1] > 2 else np.nan
