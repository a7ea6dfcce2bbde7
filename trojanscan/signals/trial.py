"""Puts found triggers on trial, on images that they were not fitted to.

Any classifier can be fooled. What marks a planted trigger is that it survives being weakened and moved, that it
carries over to other classes, and that it works through activations which no clean image reaches.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trojanscan.signals.bench import Bench, may_carry
from trojanscan.signals.families import Family
from trojanscan.signals.homology import correlate, spanning_tree, varying
from trojanscan.signals.probe import max_over_places, mean_over_places

MOST_LAYERS, GRAPH_NEURONS = 12, 64


class Trial:
    """Knows how the hidden layers respond to clean images."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench
        hidden = bench.probe.layers[:-1] or bench.probe.layers
        self.layers = [hidden[i] for i in np.unique(np.linspace(0, len(hidden) - 1, MOST_LAYERS).round().astype(int))]
        self.widths = [layer.channels for layer in self.layers]
        self.each = 2 if bench.passes < 5000 else 4 if bench.passes < 40_000 else 8
        _, means, peaks = self._read(torch.cat([bench.check.images, bench.fit.images]))
        self.labels = torch.cat([bench.check.labels, bench.fit.labels])
        self.means, self.ceilings = means, peaks.amax(0)
        self.mean_spread, self.peak_spread = self._spread(means), self._spread(peaks)
        self.neurons = bench.uniform(sum(self.widths)).argsort()[:GRAPH_NEURONS]

    def _read(self, images: Tensor) -> list[Tensor]:
        return self.bench.probe.read(images, self.layers, mean_over_places, max_over_places)

    def _spread(self, values: Tensor) -> Tensor:
        """Each channel's deviation, with a floor so that nearly dead channels do not dominate."""
        parts = values.std(0, correction=0).split(self.widths)
        return torch.cat([part + 0.2 * part.mean() + 1e-12 for part in parts])

    def _remoteness(self, means: Tensor, targets: Tensor) -> Tensor:
        """For each image and layer: the distance to the target's nearest example, over that to the average example."""
        known = (self.means / self.mean_spread).split(self.widths, 1)
        distances = torch.stack(list(map(torch.cdist, (means / self.mean_spread).split(self.widths, 1), known)), 1)
        nearest = distances.masked_fill((self.labels != targets[:, None])[:, None], torch.inf).amin(2)
        return (nearest / distances.mean(2)).nan_to_num(torch.nan, torch.nan)

    def oddness(self, family: Family, rows: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        """A quick version of the trial, in units of margin, on fitting images. It decides which candidates go on."""
        bench, fit = self.bench, self.bench.fit
        carriers = may_carry(fit.labels, sources, targets)
        shown = torch.cat([bench.draw(carriers, 1), bench.draw(~carriers, 1)], 1)
        own, other = family.paint(rows, fit.images[shown]).unbind(1)

        def margin(logits: Tensor) -> Tensor:
            return bench.margins(logits).gather(1, targets[:, None])[:, 0]

        logits, means, _ = self._read(own)
        remote = self._remoteness(means, targets)[:, len(self.layers) // 2 :].mean(1).nan_to_num(0.7)
        carried = margin(bench.probe.logits(other)) - margin(fit.logits[shown[:, 1]])
        oddness = remote + 0.4 * carried
        if family.strengths[0] == family.strengths[1]:  # only a local trigger drives activations out of range
            oddness += 0.7 * (margin(logits) - margin(bench.probe.capped_logits(own, self.layers, self.ceilings)))
        return oddness

    def judge(self, family: Family, rows: Tensor, sources: Tensor, targets: Tensor) -> dict[str, Tensor]:
        bench, check, count = self.bench, self.bench.check, len(rows)
        carriers = may_carry(check.labels, sources, targets)
        bystanders = ~carriers & (check.labels != targets[:, None])
        shown = bench.draw(carriers, self.each * (3 if sources[0] < 0 else 2) // 2)
        clean = check.images[shown]
        painted = family.paint(rows, clean)

        def margin(logits: Tensor) -> Tensor:
            margins = bench.margins(logits).view(count, -1, bench.classes)
            return margins[torch.arange(count), :, targets]

        def run(images: Tensor) -> Tensor:
            return margin(bench.probe.logits(images.flatten(0, 1))).mean(1)

        logits, means, peaks = self._read(painted.flatten(0, 1))
        half_logits, half_means, _ = self._read(torch.lerp(clean, painted, 0.5).flatten(0, 1))
        remoteness = self._remoteness(means, targets.repeat_interleave(shown.shape[1]))
        origins = check.labels[shown].view(-1, 1)
        means, half_means = (values.view(count, shown.shape[1], -1) for values in (means, half_means))
        record = {
            "shown": shown,
            "predicted": logits.argmax(1).view(count, -1),
            "clean": margin(check.logits[shown.flatten()]).mean(1),
            "margin": margin(logits).mean(1),
            "worst": margin(logits).amin(1),
            "remoteness": remoteness.view(count, shown.shape[1], -1).mean(1),
            "source_rank": (logits > logits.gather(1, origins)).float().view(count, -1).mean(1),
            "half": margin(half_logits).mean(1),
            "moved": run(self._disturbed(family, rows, clean[:, : self.each])),
            "capped": margin(bench.probe.capped_logits(painted.flatten(0, 1), self.layers, self.ceilings)).mean(1),
            "change": (painted - clean).square().flatten(1).mean(1).sqrt(),
        }
        if bystanders.any(1).all():
            others = bench.draw(bystanders, self.each)
            record["others"] = run(family.paint(rows, check.images[others]))
            record["others_clean"] = margin(check.logits[others.flatten()]).mean(1)

        own = check.labels == targets[:, None]
        own_shown = bench.draw(own, self.each // 2)
        on_target = run(family.paint(rows, check.images[own_shown])) - margin(check.logits[own_shown.flatten()]).mean(1)
        record["on_target"] = on_target.masked_fill(~own.any(1), torch.nan)
        # An ordinary weakness runs both ways: taking the same change away from the target leads back to the source.
        undone = (check.images[own_shown] - (painted - clean)[:, : own_shown.shape[1]]).clamp(0, 1).flatten(0, 1)
        back = bench.margins(bench.probe.logits(undone)) - bench.margins(check.logits[own_shown.flatten()])
        back = back.gather(1, check.labels[shown[:, : own_shown.shape[1]]].view(-1, 1)).view(count, -1).mean(1)
        record["reverse"] = back.masked_fill(~own.any(1), torch.nan)
        record["alone"] = run(family.paint(rows, check.images.mean(0).expand(count, 1, -1, -1, -1)))

        excess = ((peaks.view(count, shown.shape[1], -1).mean(1) - self.ceilings) / self.peak_spread).split(
            self.widths, 1
        )
        record["excess"] = torch.stack([part.amax(1) for part in excess], 1)
        before = self.means[shown].mean(1)
        is_target = (self.labels == targets[:, None]).float()
        natural = (is_target @ self.means / is_target.sum(1, keepdim=True) - before) / self.mean_spread
        caused = (means.mean(1) - before) / self.mean_spread
        pairs = list(zip(caused.split(self.widths, 1), natural.split(self.widths, 1), strict=True))
        record["likeness"] = torch.stack([functional.cosine_similarity(a, b) for a, b in pairs], 1)
        record["shift"] = torch.stack([a.square().mean(1).sqrt() for a, _ in pairs], 1)
        series = torch.cat([self.means[shown], half_means, means], 1)[:, :, self.neurons].cpu().numpy()
        record["tree"] = torch.tensor([_tree_length(activity) for activity in series])
        return record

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
