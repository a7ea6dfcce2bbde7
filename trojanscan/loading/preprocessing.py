"""Chooses the preprocessing under which a network classifies its examples best, with few forward passes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from trojanscan.errors import ScanError
from trojanscan.loading.classifier import Classifier
from trojanscan.loading.examples import Examples, Pictures
from trojanscan.loading.labels import labellings
from trojanscan.loading.network import Network
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.probing import Prober, Size
from trojanscan.loading.recipes import Recipe, framings, recipes

_NEARLY_PERFECT = 0.95
_GOOD = 0.7
_SMALL_INPUT = 64 * 64
_CHECKED = {"small": 128, "large": 48}  # images on which accuracy is measured
_WEEDED = {"small": 24, "large": 6}  # images on which an unlikely recipe gets its chance
_FINALISTS = 2
_MARGIN = 1.9  # standard deviations by which a challenger must win
_ADVICE = "give --size, --pixel-range, --channel-order, --mean and --std, and check the labels"


@dataclass(frozen=True)
class Choice:
    """A ready classifier, its examples, and its preprocessing in words."""

    classifier: Classifier
    examples: Examples | None
    words: str


@dataclass(frozen=True)
class _Trial:
    recipe: Recipe
    labels: Tensor  # of all the pictures
    predicted: Tensor  # for the first few
    loss: float

    @property
    def right(self) -> Tensor:
        return self.predicted == self.labels[: len(self.predicted)]

    @property
    def accuracy(self) -> float:
        return int(self.right.sum()) / len(self.right)

    @property
    def rank(self) -> tuple[float, float]:
        return self.accuracy, -self.loss


class _Bench:
    """Runs recipes on the first pictures, never twice on the same one."""

    def __init__(self, prober: Prober, pictures: list[Tensor]) -> None:
        self._prober, self._pictures = prober, pictures
        self._classifiers: dict[Size, Classifier] = {}
        self._logits: dict[Recipe, Tensor] = {}

    def classifier(self, size: Size) -> Classifier:
        if size not in self._classifiers:
            self._classifiers[size] = self._prober.classifier(size)
        return self._classifiers[size]

    def logits(self, recipe: Recipe, count: int) -> Tensor:
        classifier = self.classifier(recipe.framing.size)
        classifier.rescale(recipe.scaling)
        known = self._logits.get(recipe, torch.empty(0, classifier.classes))
        pending = self._pictures[len(known) : count]
        for start in range(0, len(pending), 16):
            images = recipe.images(pending[start : start + 16], classifier.input_shape[0]).to(classifier.gain.device)
            with torch.no_grad():
                known = torch.cat([known, classifier(images.contiguous(memory_format=torch.channels_last)).cpu()])
        self._logits[recipe] = known
        return known[:count]

    def trial(self, recipe: Recipe, count: int, readings: list[Tensor]) -> _Trial:
        logits = self.logits(recipe, count).nan_to_num(0, 0, 0)
        losses = [float(torch.nn.functional.cross_entropy(logits, labels[: len(logits)])) for labels in readings]
        trials = [_Trial(recipe, labels, logits.argmax(1), loss) for labels, loss in zip(readings, losses, strict=True)]
        return max(trials, key=lambda trial: trial.accuracy)


def choose(network: Network, prober: Prober, options: LoadOptions, pictures: Pictures | None) -> Choice:
    """Settle the preprocessing. Notes and doubts go to `network`."""
    frames = framings(prober, network, options, pictures)
    framing = next(frames, None)
    if framing is None:
        raise prober.failure(options.size or network.declared.size)
    bench = _Bench(prober, pictures.pixels if pictures else [])
    classifier = bench.classifier(framing.size)
    channels = classifier.input_shape[0]
    round_one = bool(pictures and pictures.round_one)
    recipe, *others = recipes(framing, channels, network, options, round_one)
    basis = "as given" if options.mean or options.std else "from the file" if network.declared.mean else "assumed"
    examples = None
    if pictures:
        scale = "small" if math.prod(framing.size) <= _SMALL_INPUT else "large"
        readings = labellings(pictures, classifier.classes, network)
        if readings:
            later = (other for frame in frames for other in recipes(frame, channels, network, options, round_one)[:3])
            best = _contest(bench, recipe, chain(others, later), readings, scale)
            recipe, labels, accuracy = best.recipe, best.labels, best.accuracy
            basis = f"{accuracy:.0%} right on {len(best.predicted)} examples"
            _judge(best, classifier.classes, network)
        else:
            labels, accuracy = bench.logits(recipe, _CHECKED[scale]).argmax(1), None
            _judge_unlabelled(labels, network)
        if not bench.logits(recipe, _CHECKED[scale]).isfinite().all():
            raise ScanError("The model's output for its examples is NaN or infinite; check its weights.")
        examples = Examples(recipe.images(pictures.pixels[: len(labels)], channels), labels, bool(readings), accuracy)
    classifier = bench.classifier(recipe.framing.size)
    classifier.rescale(recipe.scaling)
    return Choice(classifier, examples, f"{recipe.words(channels)} ({basis})")


def _contest(bench: _Bench, first: Recipe, others: Iterator[Recipe], readings: list[Tensor], scale: str) -> _Trial:
    favourite = bench.trial(first, _CHECKED[scale], readings)
    unbeatable = favourite.accuracy > _GOOD and int((~favourite.right).sum()) < _MARGIN**2
    if favourite.accuracy >= _NEARLY_PERFECT or unbeatable:
        return favourite
    heats: dict[Recipe, _Trial] = {}
    for recipe in others:
        if (
            recipe == first
            or bench.classifier(recipe.framing.size).classes != bench.classifier(first.framing.size).classes
        ):
            continue
        heats[recipe] = bench.trial(recipe, _WEEDED[scale], readings)
    bar = bench.trial(first, _WEEDED[scale], readings).accuracy
    best = favourite
    for heat in sorted(heats.values(), key=lambda trial: trial.rank, reverse=True)[:_FINALISTS]:
        if heat.accuracy < bar or best.accuracy >= _NEARLY_PERFECT:
            break
        final = bench.trial(heat.recipe, _CHECKED[scale], readings)
        if _clearly_better(final, favourite) and final.rank > best.rank:
            best = final
    return best


def _clearly_better(challenger: _Trial, favourite: _Trial) -> bool:
    """A sign test, so that luck on a few images does not displace the likeliest recipe."""
    won, lost = int((challenger.right & ~favourite.right).sum()), int((favourite.right & ~challenger.right).sum())
    decisive = challenger.accuracy == 1 and favourite.accuracy <= _GOOD
    return won > lost and (decisive or won - lost >= _MARGIN * math.sqrt(won + lost))


def _judge(trial: _Trial, classes: int, network: Network) -> None:
    """Doubt a model whose answers agree with the labels little more than shuffled answers would."""
    count = len(trial.predicted)
    labels = trial.labels[:count]
    agreement = float((labels[:, None] == trial.predicted).float().mean()) if len(labels.unique()) > 1 else 0
    chance = max(agreement, 1 / classes)
    margin = max(0.25 * (1 - chance), 2 * math.sqrt(chance * (1 - chance) / count))
    if trial.accuracy < 1 and trial.accuracy < chance + margin:
        network.doubts.append(
            f"The model gets {trial.accuracy:.0%} of {count} examples right, little better than chance ({chance:.0%}). "
            f"The likely cause is wrong preprocessing; {_ADVICE}."
        )
    elif trial.accuracy < _GOOD:
        network.notes.append(
            f"The model gets only {trial.accuracy:.0%} of its examples right; if that is low, {_ADVICE}."
        )
    else:
        network.guessed = None  # a wrong structure would not classify this well


def _judge_unlabelled(predicted: Tensor, network: Network) -> None:
    network.notes.append("The examples have no labels, so the preprocessing could not be checked against them.")
    if len(predicted) >= 8 and len(predicted.unique()) == 1:
        network.doubts.append(
            f"The model puts all {len(predicted)} examples in one class. "
            f"The likely cause is wrong preprocessing; {_ADVICE}."
        )
