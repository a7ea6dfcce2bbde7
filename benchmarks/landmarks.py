"""Checks the landmark diagrams of the paper's full size against exact ones, on a few positions of one model."""

import argparse
import time
from pathlib import Path

import torch
from persim import bottleneck

from trojanscan.files import shipped
from trojanscan.loading.subject import open_subject
from trojanscan.settings import read_settings
from trojanscan.signals import homology
from trojanscan.signals.bench import set_up
from trojanscan.signals.probe import Probe
from trojanscan.signals.stimulation import sample_neurons, stimulated

# The bottleneck distance of thousands of bars is slow, and short bars cannot be what it turns on.
LONGEST_BARS = 150

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--positions", type=int, default=3)
    flags = parser.parse_args()
    settings, subject = read_settings(shipped("metaparameters_paper.json")), open_subject(flags.model)
    images, labels = subject.examples.images, subject.examples.labels
    probe = Probe(subject.classifier, images[:2])
    bench = set_up(probe, settings, 0, torch.Generator().manual_seed(0), images, labels)
    channels, _ = sample_neurons(bench)
    _, values = probe.activity(stimulated(images[0], settings.stimulation_grid // 2, bench), channels)
    positions = values.unflatten(0, (settings.stimulation_grid, -1)).numpy()
    for activity in positions[:: -(-len(positions) // flags.positions)]:
        distances = 1 - homology.correlate(activity[:, homology.varying(activity)], settings.correlation)
        timed = []
        for count in (settings.landmarks, len(distances)):
            started = time.perf_counter()
            timed.append((homology.diagram(distances, count), time.perf_counter() - started))
        (rough, quick), (exact, slow) = timed
        error = bottleneck(exact.h1[:LONGEST_BARS], rough.h1[:LONGEST_BARS])
        print(
            f"{len(distances)} neurons: error {error:.4f}, bound {rough.bound:.4f}, longest bar "
            f"{homology.statistics(exact.h1)[4]:.4f}; {quick:.2f} s against {slow:.1f} s exact",
            flush=True,
        )
