"""The signals, and the order in which they run. A new signal is one file and one line here."""

import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from tqdm import tqdm

from trojanscan.errors import ScanError
from trojanscan.loading.subject import Subject
from trojanscan.settings import Settings
from trojanscan.signals import idle, last_layer, search, search_features, stimulation, stimuli, synthesis
from trojanscan.signals.bench import Bench, set_up
from trojanscan.signals.head import USUAL_HEAD, guessed_head, traced_head
from trojanscan.signals.layers import Layer
from trojanscan.signals.probe import NoGradient, OutOfTime, Probe
from trojanscan.signals.summary import Evidence, Features, standing

SIGNALS: dict[str, Callable[[Bench], Evidence]] = {
    "stimulation": stimulation.measure,
    "idle": idle.measure,
    "stimuli": stimuli.measure,
    "search": search.measure,
}
FEATURES: dict[str, Callable[[Evidence], Features]] = {
    "last_layer": last_layer.features,
    "synthesis": synthesis.features,
    "stimulation": stimulation.features,
    "idle": idle.features,
    "stimuli": stimuli.features,
    "search": search_features.features,
}
BEYOND_THE_PAPERS = ("idle", "stimuli", "search")
# Thorough effort multiplies the budget of the largest and of the smallest models by these.
THOROUGH_LEAST, THOROUGH_MOST = 10, 4


@dataclass
class Collected:
    """Each signal's evidence, and what became of those that could not run."""

    evidence: dict[str, Evidence] = field(default_factory=dict)
    passes: int = 0
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    hurried: bool = False


def wanted(settings: Settings) -> list[str]:
    return [name for name in SIGNALS if settings.trigger_search or name not in BEYOND_THE_PAPERS]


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


def collect(subject: Subject, settings: Settings, device: str, deadline: float, progress: bool) -> Collected:
    """Run every signal that the subject, the effort and the time allow."""
    collected = Collected()
    head = _last_layer(subject, collected, device)
    waiting = wanted(settings)
    if subject.classifier is None or settings.effort == "weights":
        if subject.classifier is not None:
            collected.skipped.append(f"{', '.join(waiting)}: the effort is `weights`")
        return collected

    random = torch.Generator().manual_seed(settings.seed)
    examples, shape = subject.examples, subject.classifier.input_shape
    sample = examples.images[:2] if examples else torch.rand(2, *shape, generator=random)
    layout = "{desc} {bar} {percentage:3.0f}% {remaining} left"
    with tqdm(desc="scanning", total=1, disable=not progress or None, leave=False, bar_format=layout) as bar:
        try:
            probe = Probe(
                subject.classifier, sample.to(device), deadline, lambda n: bar.update(min(n, bar.total - bar.n))
            )
            least, most = settings.least_passes, settings.most_passes
            if not examples:
                most //= synthesis.THRIFT
                if settings.effort == "thorough":
                    collected.skipped.append("thorough effort: it needs examples")
            elif settings.effort == "thorough":
                least, most = THOROUGH_LEAST * least, THOROUGH_MOST * most
            passes = collected.passes = probe.budget(least, most)
            bar.reset(passes)
            means = collected.evidence["last_layer"]["mean"].astype(float)
            hunch = torch.from_numpy(standing(means)).nan_to_num().float().to(device)
            if examples:
                images, labels = examples.images.to(device), examples.labels.to(device)
            else:
                order = hunch.argsort(descending=True, stable=True)
                images, labels, made = synthesis.synthesise(probe, shape, passes, random, order)
                collected.evidence["synthesis"] = made
                collected.skipped.append("real examples: images were synthesised from the model instead")
                passes = int(passes * (1 - synthesis.SHARE))
            bench = set_up(probe, settings, passes, random, images, labels)
            bench.head, bench.hunch = head, hunch
            seconds_a_pass = 0.0
            while waiting:
                if waiting[0] == "search":
                    _fit_to_deadline(bench, seconds_a_pass, collected)
                # Each signal has random numbers of its own, so that a change to one leaves the others' alone.
                random.manual_seed(settings.seed ^ zlib.crc32(waiting[0].encode()))
                started, spent = time.monotonic(), probe.spent
                collected.evidence[waiting[0]] = SIGNALS[waiting[0]](bench)
                seconds_a_pass = max(time.monotonic() - started, 1e-6) / max(1, probe.spent - spent)
                waiting.pop(0)
        except OutOfTime:
            collected.skipped.append(f"{', '.join(waiting)}: out of time")
            collected.hurried = True
        except NoGradient as error:
            collected.skipped.append(f"{', '.join(waiting)}: the model has no gradient ({error})")
    return collected
