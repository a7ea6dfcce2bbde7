"""ANTIDOTE's experiment: a grey patch at each position of a grid and at several levels, on one image a class."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trojanscan.settings import Settings
from trojanscan.signals import graph, homology, logit_statistics
from trojanscan.signals.bench import Bench, Pool
from trojanscan.signals.summary import Evidence, Features, mean_and_outliers

SHARE = 0.06
TOPOLOGY = (*(f"h{rank}_{name}" for rank in (0, 1) for name in homology.STATISTICS), "longest_span", "mean_span")
LEAST_NEURONS = 4


def image_count(bench: Bench) -> int:
    settings = bench.settings
    affordable = int(SHARE * bench.passes) // (settings.stimulation_grid**2 * settings.stimulation_levels)
    count = min(settings.stimulation_images, len(bench.sources))
    return max(1, min(count, affordable)) if settings.stimulation_in_budget else count


def sample_neurons(bench: Bench) -> tuple[list[Tensor], np.ndarray]:
    """Some channels of each layer, spread as evenly as their widths allow, and the layer of each channel."""
    turns = [bench.uniform(layer.channels).argsort() + bench.uniform(1) for layer in bench.probe.layers]
    last = torch.cat(turns).sort().values[: bench.settings.neurons][-1]
    channels = [torch.nonzero(turn <= last)[:, 0] for turn in turns]
    return channels, np.repeat(np.arange(len(turns)), list(map(len, channels)))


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


class Position(NamedTuple):
    """What is kept of one image and position. Its correlation matrix is not."""

    topology: list[float]
    graph: list[float]
    constant: int
    bound: float = 0.0
    longest_bar: float = -1.0
    exhibit: Evidence | None = None


def _position(activity: np.ndarray, layer_of: np.ndarray, layers: int, settings: Settings) -> Position:
    live = homology.varying(activity)
    if live.sum() < LEAST_NEURONS:
        return Position([np.nan] * len(TOPOLOGY), [np.nan] * len(graph.STATISTICS), int((~live).sum()))
    layer_of = layer_of[live]
    depths = layer_of / max(1, layers - 1)
    correlations = homology.correlate(activity[:, live], settings.correlation)
    found = homology.diagram(1 - correlations, settings.landmarks)
    spans = [np.ptp(depths[cycle]) for cycle in found.cycles] or [0]
    on_cycle = np.array([np.bincount(layer_of[cycle], minlength=layers) for cycle in found.cycles])
    return Position(
        [*homology.statistics(found.h0), *homology.statistics(found.h1), spans[0], float(np.mean(spans))],
        graph.statistics(correlations, depths, settings.edge_share),
        int((~live).sum()),
        found.bound,
        np.diff(found.h1).max(initial=0),
        {"h0": found.h0, "h1": found.h1, "cycle_layers": on_cycle},
    )


def _surest(bench: Bench) -> Pool:
    """The surest example of each of the surest classes, so that the choice does not depend on their order."""
    sureness = bench.margins(bench.fit.logits).amax(1)
    surest = sureness.expand(len(bench.sources), -1).masked_fill(bench.sources[:, None] != bench.fit.labels, -1).max(1)
    return bench.fit[surest.indices[surest.values.argsort(descending=True)[: image_count(bench)]]]


def measure(bench: Bench) -> Evidence:
    """Statistics for each (image, position)."""
    settings, layers, grid = bench.settings, bench.probe.layers, bench.settings.stimulation_grid
    chosen, (channels, layer_of) = _surest(bench), sample_neurons(bench)
    describe = functools.partial(_position, layer_of=layer_of, layers=len(layers), settings=settings)
    logits: list[Tensor] = []
    positions: list[Position] = []
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        for image, row in itertools.product(chosen.images, range(grid)):
            scores, values = bench.probe.activity(stimulated(image, row, bench), channels)
            logits.append(scores.cpu())
            positions += threads.map(describe, values.unflatten(0, (grid, -1)).cpu().numpy())
    shape = (len(chosen.images), grid * grid)
    return (max(positions, key=lambda position: position.longest_bar).exhibit or {}) | {
        "topology": np.array([position.topology for position in positions], np.float32).reshape(*shape, -1),
        "graph": np.array([position.graph for position in positions], np.float32).reshape(*shape, -1),
        "constant": np.reshape([position.constant for position in positions], shape),
        "neurons": np.array(len(layer_of)),
        "bound": np.reshape([position.bound for position in positions], shape),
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
    found = logit_statistics.features(evidence["logits"], evidence["clean_logits"])
    found.model |= _pooled("topology", TOPOLOGY, evidence["topology"])
    found.model |= _pooled("graph", graph.STATISTICS, evidence["graph"])
    found.model["topology.constant_share"] = evidence["constant"].mean() / evidence["neurons"]
    return found
