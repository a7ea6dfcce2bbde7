"""ANTIDOTE's experiment: a grey patch at each position of a grid and at several levels, on one image a class."""

import numpy as np
import torch
from torch import Tensor

from trojanscan.signals import graph, homology, logit_statistics
from trojanscan.signals.bench import Bench
from trojanscan.signals.layers import Layer
from trojanscan.signals.probe import mean_over_places
from trojanscan.signals.summary import Evidence, Features, mean_and_outliers

SHARE = 0.06
CYCLE_STATISTICS = ("longest_span", "mean_span")
LEAST_NEURONS = 4


def image_count(bench: Bench) -> int:
    settings = bench.settings
    affordable = int(SHARE * bench.passes) // (settings.stimulation_grid**2 * settings.stimulation_levels)
    count = min(settings.stimulation_images, len(bench.sources))
    return max(1, min(count, affordable)) if settings.stimulation_in_budget else count


def sample_neurons(bench: Bench, layers: list[Layer]) -> tuple[Tensor, np.ndarray]:
    """Channels spread evenly over the layers as far as their widths allow, and the layer of each."""
    turn = torch.cat([bench.uniform(layer.channels).argsort() + bench.uniform(1) for layer in layers])
    chosen = turn.argsort()[: bench.settings.neurons].sort().values
    return chosen, np.repeat(np.arange(len(layers)), [layer.channels for layer in layers])[chosen.cpu().numpy()]


def stimulated(image: Tensor, row: int, bench: Bench) -> Tensor:
    """One row of the grid, at every level."""
    grid, levels = bench.settings.stimulation_grid, bench.settings.stimulation_levels
    height, width = (max(1, round(bench.settings.stimulation_patch * side)) for side in image.shape[1:])

    def start(index: int, length: int, side: int) -> int:
        return min(max(0, round((index + 0.5) * side / grid - length / 2)), side - length)

    batch, top = image.repeat(grid, levels, 1, 1, 1), start(row, height, image.shape[1])
    for column in range(grid):
        left = start(column, width, image.shape[2])
        batch[column, :, :, top : top + height, left : left + width] = torch.linspace(0, 1, levels).view(-1, 1, 1, 1)
    return batch.flatten(0, 1)


def measure(bench: Bench) -> Evidence:
    """Statistics for each (image, position). No correlation matrix outlives its position."""
    settings, layers, grid = bench.settings, bench.probe.layers, bench.settings.stimulation_grid
    # The surest classes, so that the choice does not depend on their order.
    sureness = bench.margins(bench.fit.logits).amax(1)
    surest = sureness.expand(len(bench.sources), -1).masked_fill(bench.sources[:, None] != bench.fit.labels, -1).max(1)
    chosen = bench.fit[surest.indices[surest.values.argsort(descending=True)[: image_count(bench)]]]
    neurons, layer_of = sample_neurons(bench, layers)
    depths = layer_of / max(1, len(layers) - 1)
    shape = (len(chosen.images), grid * grid)
    topology = np.full((*shape, 2 * len(homology.STATISTICS) + len(CYCLE_STATISTICS)), np.nan, np.float32)
    graphs = np.full((*shape, len(graph.STATISTICS)), np.nan, np.float32)
    constant, bounds, logits = np.zeros(shape, int), np.zeros(shape), []
    exhibit: Evidence = {}
    longest = -1.0
    for number, image in enumerate(chosen.images):
        for row in range(grid):
            scores, values = bench.probe.read(stimulated(image, row, bench), layers, mean_over_places)
            logits.append(scores.cpu())
            for column, activity in enumerate(values[:, neurons].unflatten(0, (grid, -1)).cpu().numpy()):
                at, live = (number, row * grid + column), homology.varying(activity)
                constant[at] = (~live).sum()
                if live.sum() < LEAST_NEURONS:
                    continue
                correlations = homology.correlate(activity[:, live], settings.correlation)
                found = homology.diagram(1 - correlations, settings.landmarks)
                spans = [np.ptp(depths[live][cycle]) for cycle in found.cycles] or [0]
                topology[at] = *homology.statistics(found.h0), *homology.statistics(found.h1), spans[0], np.mean(spans)
                graphs[at] = graph.statistics(correlations, depths[live], settings.edge_share)
                bounds[at] = found.bound
                if (life := np.diff(found.h1).max(initial=0)) > longest:
                    on_cycle = [np.bincount(layer_of[live][cycle], minlength=len(layers)) for cycle in found.cycles]
                    longest, exhibit = life, {"h0": found.h0, "h1": found.h1, "cycle_layers": np.array(on_cycle)}
    return exhibit | {
        "topology": topology,
        "graph": graphs,
        "constant": constant,
        "neurons": np.array(len(neurons)),
        "bound": bounds,
        "logits": torch.cat(logits).view(*shape, settings.stimulation_levels, -1).numpy(),
        "clean_logits": chosen.logits.cpu().numpy(),
        "image": chosen.images[0].mul(255).round().byte().cpu().numpy(),
    }


def _pooled(family: str, names: tuple[str, ...], table: np.ndarray) -> dict[str, float]:
    """The mean and four outliers over positions, averaged over images so that their number and order do not count."""
    summaries = [summary for summary in map(mean_and_outliers, table) if np.isfinite(summary).all()]
    pooled = np.mean(summaries or [mean_and_outliers(table[0])], 0)
    kinds = ("mean", "outlier1", "outlier2", "outlier3", "outlier4")
    return {f"{family}.{name}.{kind}": pooled[i, j] for i, kind in enumerate(kinds) for j, name in enumerate(names)}


def features(evidence: Evidence) -> Features:
    names = tuple(f"h{dimension}_{name}" for dimension in (0, 1) for name in homology.STATISTICS) + CYCLE_STATISTICS
    found = logit_statistics.features(evidence["logits"], evidence["clean_logits"])
    found.model |= _pooled("topology", names, evidence["topology"])
    found.model |= _pooled("graph", graph.STATISTICS, evidence["graph"])
    found.model["topology.constant_share"] = evidence["constant"].mean() / evidence["neurons"]
    return found
