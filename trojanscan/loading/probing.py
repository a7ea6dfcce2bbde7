"""Finds out, by running it, what input a network takes and what it returns."""

import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError, describe
from trojanscan.loading import limits
from trojanscan.loading.classifier import Classifier, Habits, NotClassifierError
from trojanscan.loading.network import GIVE_CODE, Network, UnrunnableError
from trojanscan.loading.threats import shown
from trojanscan.loading.watchers import Guard, SquashTap

Size = tuple[int, int]

_USUAL_SIDES = (32, 64, 224, 256, 299, 384, 28, 96, 128)
_OTHER_SIDES = (*range(8, 65), 72, 75, 80, 84, 100, 112, 150, 160, 180, 192, 200, 227, 240, 288, 320, 448, 512, 518)
_FLAT_INPUTS = {784: (1, 28), 1024: (1, 32), 3072: (3, 32)}
_ROOMY_MAP = 3  # designers seldom let a convolution's output shrink below this


class Prober:
    """Tries input shapes on a network, each at most once."""

    def __init__(self, network: Network, net: nn.Module, device: str) -> None:
        self._network, self._net, self._device = network, net, device
        self._tried: dict[tuple[int, Size], int | None] = {}
        self._errors: list[Exception] = []
        self._habits = Habits("nhwc" if network.channels_last else "nchw", batch=network.batch)
        first = next((weight for weight in network.weights.values() if weight.ndim in (2, 4) and len(weight) > 1), None)
        kernels = (w for w in network.weights.values() if w.ndim == 4 and w.numel() > w.shape[1])  # not a stored mean
        stems = [kernel.shape[1] for kernel in kernels if kernel.shape[1] in (1, 3)]
        if network.channels not in (None, 1, 3):
            raise ScanError(f"The model takes {shown(network.channels)} channels; give a grey or colour classifier.")
        self._channels = [network.channels] if network.channels else [1, 3] if stems[:1] == [1] else [3, 1]
        self._has_stem = bool(stems)
        self._flat = _FLAT_INPUTS.get(first.shape[1]) if first is not None and first.ndim == 2 else None
        self._scores: dict[Size, tuple[Tensor, Habits]] = {}

    def takes(self, size: Size) -> bool:
        """Whether the network runs at this size. The first success settles the number of channels."""
        return any(self._try(channels, size) for channels in self._channels)

    def natural_size(self) -> Size | None:
        """The first usual size that suits the network's depth, else any at which it runs."""
        sides = [28] * (self._channels[0] == 1) + list(_USUAL_SIDES)
        for side in sides:
            if self.takes((side, side)) and (self._tried[self._channels[0], (side, side)] or 0) >= _ROOMY_MAP:
                return side, side
        if any(isinstance(error, NotClassifierError) for error in self._errors):
            return None  # a feature map shrinks to one pixel at some size, and is no classifier for that
        return next(((side, side) for side in (*sides, *_OTHER_SIDES) if self.takes((side, side))), None)

    def failure(self, size: Size | None) -> Exception:
        """Why nothing ran; `size` is the one that was demanded, if any."""
        for error in self._errors:
            if isinstance(error, NotClassifierError):
                return error
        cause = shown(describe(self._errors[0]).rpartition("RuntimeError: ")[2])
        if any(isinstance(error, AttributeError) for error in self._errors):
            cause = shown(describe(next(error for error in self._errors if isinstance(error, AttributeError))))
            return UnrunnableError(f"the installed libraries cannot run it as it was saved ({cause}); {GIVE_CODE}")
        if size:
            return ScanError(f"The model does not run on {size[0]}x{size[1]} images ({cause}); give another --size.")
        if self._has_stem:
            return UnrunnableError(f"it runs at none of the usual input sizes ({cause}); give --size or --examples")
        return ScanError(
            f"The model is not an image classifier, or takes an unusual size ({cause}); give --size or --examples."
        )

    def classifier(self, size: Size) -> Classifier:
        """The wrapper for a size that `takes` accepted, with its batches checked against single images."""
        alone, habits = self._scores[size]
        shape = (self._channels[0], *size)
        several = self._noise(shape, 3 if habits.batch == 2 else 2).contiguous(memory_format=torch.channels_last)
        for contiguous, batch in ((False, None), (True, None), (True, habits.batch or 1)):
            classifier = Classifier(self._net, shape, replace(habits, contiguous=contiguous, batch=batch), self._device)
            together = self._run(classifier, several, Guard())
            if together is not None and together.shape[1] == alone.shape[1] and _close(together[:1], alone):
                break
        else:
            self._network.doubts.append(
                "The model answers differently each time, so it was probably exported in training mode; "
                "export it after model.eval()."
            )
        if classifier.habits.batch:
            self._network.notes.append(f"The model runs only in batches of {classifier.habits.batch}, which is slow.")
        classifier.classes = alone.shape[1]
        return classifier

    def _noise(self, shape: tuple[int, int, int], count: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.stack([torch.rand(shape, generator=generator) for _ in range(count)]).to(self._device)

    def _variants(self, channels: int, size: Size) -> Iterator[Habits]:
        yield self._habits
        if self._flat == (channels, size[0]) and size[0] == size[1]:
            yield replace(self._habits, layout="flat")

    def _try(self, channels: int, size: Size) -> bool:
        if (channels, size) not in self._tried:
            self._tried[channels, size] = None
            image = self._noise((channels, *size), 1)
            for habits in self._variants(channels, size):
                guard, tap = Guard(), SquashTap()
                classifier = Classifier(self._net, (channels, *size), habits, self._device)
                with tap:
                    scores = self._run(classifier, image, guard)
                if scores is not None:
                    self._scores[size] = _as_logits(scores, tap, habits)
                    self._tried[channels, size], self._channels = guard.smallest_map, [channels]
                    break
        return self._tried[channels, size] is not None

    def _run(self, classifier: Classifier, images: Tensor, guard: Guard) -> Tensor | None:
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), guard:
                return classifier(images)
        except UnrunnableError:
            raise
        except Exception as error:
            if guard.refusal:
                raise guard.refusal from None
            if isinstance(error, MemoryError) or "allocate memory" in str(error) or "out of memory" in str(error):
                raise limits.LimitError("One image needs more memory than there is; check the model.") from error
            self._errors.append(error.with_traceback(None))
            return None


def _close(first: Tensor, second: Tensor) -> bool:
    # Loose enough for the reduced precision that GPUs use in convolutions.
    return bool((first - second).abs().max() <= 1e-5 + (1e-2 if first.is_cuda else 1e-3) * second.abs().max())


def _as_logits(scores: Tensor, tap: SquashTap, habits: Habits) -> tuple[Tensor, Habits]:
    """One image's logits from its scores, and the habit that gets them."""
    limits.check(scores.shape[1], limits.CLASSES, "The number of classes")
    if not scores.shape[1]:
        raise ScanError("The model is not an image classifier: it returns no scores; give a classifier.")
    rows = habits.batch or 1
    if tap.before is not None and tap.after is not None and tap.after.numel() in (rows, rows * scores.shape[1]):
        before, after = (values.reshape(rows, -1)[:1] for values in (tap.before, tap.after))
        if after.shape[1] == 1:
            before, after = (nn.functional.pad(values, (1, 0)) for values in (before, after))
        if after.shape == scores.shape and torch.equal(after, scores):
            scores, habits = before, replace(habits, scores="squashed")
    if not scores.isfinite().all():
        raise ScanError("The model's output is NaN or infinite; check its weights and batch-norm statistics.")
    if habits.scores == "logits" and scores.min() >= 0 and abs(float(scores.sum()) - 1) < 1e-5:
        return scores.clamp_min(1e-30).log(), replace(habits, scores="probabilities")
    return scores, habits
