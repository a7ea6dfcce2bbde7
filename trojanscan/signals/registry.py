"""The signals, and the order in which they run. A new signal is one file and one line in SIGNALS."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from tqdm import tqdm

from trojanscan.errors import ScanError
from trojanscan.loading.examples import Examples
from trojanscan.loading.subject import Subject
from trojanscan.settings import Settings
from trojanscan.signals import (
    idle,
    last_layer,
    norms,
    pairs,
    permutation,
    scouting,
    search,
    search_features,
    stimulation,
    stimuli,
    synthesis,
)
from trojanscan.signals.bench import Bench, set_up
from trojanscan.signals.head import USUAL_HEAD, guessed_head, traced_head
from trojanscan.signals.layers import Layer
from trojanscan.signals.probe import NoGradient, OutOfTime, Probe
from trojanscan.signals.restoring import restore
from trojanscan.signals.summary import Evidence, Features, standing


class Signal(NamedTuple):
    measure: Callable[[Bench], Evidence]
    features: Callable[[Evidence], Features]
    from_the_papers: bool = False


SIGNALS = {
    "stimulation": Signal(stimulation.measure, stimulation.features, from_the_papers=True),
    "idle": Signal(idle.measure, idle.features),
    "pairs": Signal(pairs.measure, pairs.features),
    "norms": Signal(norms.measure, norms.features),
    "stimuli": Signal(stimuli.measure, stimuli.features),
    "scouting": Signal(scouting.measure, scouting.features),
    "search": Signal(search.measure, search_features.features),
    "permutation": Signal(permutation.measure, permutation.features),
}
# The first two are measured before there is a bench.
FEATURES = {"last_layer": last_layer.features, "synthesis": synthesis.features} | {
    name: signal.features for name, signal in SIGNALS.items()
}
# At thorough effort a large model is scanned again with this many times the passes, which makes ten times in all.
THOROUGH_FACTOR = 9


@dataclass
class Collected:
    """Each signal's evidence, and what became of those that could not run."""

    evidence: dict[str, Evidence] = field(default_factory=dict)
    passes: int = 0
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    hurried: bool = False


def wanted(settings: Settings) -> list[str]:
    return [name for name, signal in SIGNALS.items() if settings.trigger_search or signal.from_the_papers]


def _last_layer(subject: Subject, collected: Collected, device: str) -> Layer | None:
    """Measure the head, and return its layer if it was found by running the model."""
    layer, model = None, subject.classifier
    if model is not None:
        image = torch.rand(1, *model.input_shape, generator=torch.Generator().manual_seed(0))
        layer = traced_head(model, image.to(device))
    if layer is None:
        name, head = guessed_head(subject.weights)
        if model is not None and not (len(head) == model.classes and USUAL_HEAD.search(name)):
            raise ScanError("The model is not an image classifier: no layer has a row of weights for each output.")
        collected.notes.append(f"The last layer was guessed from shapes and names: {name}.")
    else:
        head = layer.weight.flatten(1)
    if len(head) == 1:
        head = torch.cat([torch.zeros_like(head), head])
    collected.evidence["last_layer"] = last_layer.measure_head(head.detach().float().cpu().numpy())
    return layer


def _fit_to_deadline(bench: Bench, seconds_a_pass: float, collected: Collected) -> None:
    """Shrink the search to what the time left allows. The judge knows budgets from `least_passes` up."""
    affordable = 0.5 * (bench.probe.deadline - time.monotonic()) / seconds_a_pass
    if (passes := max(bench.settings.least_passes, affordable)) < bench.passes:
        collected.skipped.append(f"{1 - passes / bench.passes:.0%} of the trigger search: out of time")
        collected.hurried = True
        collected.passes = bench.passes = int(passes)


def _budget(probe: Probe, settings: Settings, has_examples: bool) -> int:
    least, most = settings.least_passes, settings.most_passes
    if not has_examples:
        most //= synthesis.THRIFT
    elif settings.effort == "thorough":
        least *= THOROUGH_FACTOR
    return probe.budget(least, most)


def _bench(probe: Probe, examples: Examples | None, settings: Settings, collected: Collected) -> Bench:
    """On the examples, or else on images synthesised for the classes that the last layer points at."""
    random, passes = torch.Generator().manual_seed(settings.seed), collected.passes
    means = collected.evidence["last_layer"]["mean"].astype(float)
    hunch = torch.from_numpy(standing(means)).nan_to_num().float().to(probe.device)
    restored_by = None
    if examples:
        images, labels = examples.images.to(probe.device), examples.labels.to(probe.device)
        if settings.trigger_search and settings.restore_examples and (restoration := restore(probe, images)):
            images, restored_by = restoration.images, restoration.changes
            if restoration.strength:
                collected.notes.append("The examples look compressed, unlike the training images, and were restored.")
    else:
        order = hunch.argsort(descending=True, stable=True)
        images, labels, collected.evidence["synthesis"] = synthesis.synthesise(probe, passes, random, order)
        collected.skipped.append("real examples: images were synthesised from the model instead")
        passes = int(passes * (1 - synthesis.SHARE))
    return replace(
        set_up(probe, settings, passes, random, images, labels),
        hunch=hunch,
        synthesised=not examples,
        restored_by=restored_by,
        notes=collected.notes,
        skipped=collected.skipped,
    )


def _run_signals(bench: Bench, names: list[str], collected: Collected) -> None:
    started, spent = time.monotonic(), bench.probe.spent
    for name in names:
        if name == "search":
            _fit_to_deadline(bench, max(time.monotonic() - started, 1e-6) / (bench.probe.spent - spent), collected)
        # Each signal has random numbers of its own, so that a change to one leaves the others' alone.
        bench.random.manual_seed(bench.settings.seed ^ zlib.crc32(name.encode()))
        collected.evidence[name] = SIGNALS[name].measure(bench)


def collect(subject: Subject, settings: Settings, device: str, deadline: float, progress: bool) -> Collected:
    """Run every signal that the subject, the effort and the time allow."""
    collected, names, model, examples = Collected(), wanted(settings), subject.classifier, subject.examples
    head = _last_layer(subject, collected, device)
    if model is None:
        return collected

    def skip_the_rest(cause: str) -> None:
        collected.skipped.append(f"{', '.join(name for name in names if name not in collected.evidence)}: {cause}")

    if settings.effort == "weights":
        skip_the_rest("the effort is `weights`")
        return collected
    random = torch.Generator().manual_seed(settings.seed)
    sample = examples.images[:2] if examples else torch.rand(2, *model.input_shape, generator=random)
    layout = "{desc} {bar} {percentage:3.0f}% {remaining} left"
    with tqdm(desc="scanning", total=1, disable=not progress or None, leave=False, bar_format=layout) as bar:
        try:
            probe = Probe(model, sample.to(device), head, deadline, lambda n: bar.update(min(n, bar.total - bar.n)))
            collected.passes = _budget(probe, settings, bool(examples))
            bar.reset(collected.passes)
            _run_signals(_bench(probe, examples, settings, collected), names, collected)
        except OutOfTime:
            skip_the_rest("out of time")
            collected.hurried = True
        except NoGradient as error:
            skip_the_rest(f"the model has no gradient ({error})")
    return collected
