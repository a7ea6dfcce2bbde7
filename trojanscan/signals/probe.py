"""Runs the suspect for the signals: batches, precision, the budget of passes and the deadline."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trojanscan.errors import ScanError, describe
from trojanscan.hardware import has_bfloat16
from trojanscan.signals.folding import speed_up
from trojanscan.signals.layers import Call, Layer, Norm, Visitor, by_channel, fixed_batch, run_tapped, trace_layers
from trojanscan.signals.moments import moments_of

RESNET50_WORK = 5.2e9
# Activations in one batch. On a CPU a batch should stay near the cache, unless fetching the weights costs more than
# leaving it. A GPU wants all that fits.
CPU_BATCH_ACTIVATIONS, ACTIVATIONS_A_WEIGHT, MOST_CPU_ACTIVATIONS = 3_000_000, 4, 100_000_000
GPU_BYTES_AN_ACTIVATION, LARGEST_BATCH = 24, 2048
LEAST_WORK_FOR_BFLOAT16 = 1e8
PASSES_OF_A_GRADIENT = 2
MOST_WATCHED_LAYERS = 12
# The batch norms that are watched: the last ones, where a trigger counts for most and augmentation for least.
WATCHED_NORM_SHARE, MOST_WATCHED_NORMS = 0.42, 20


class OutOfTime(Exception):
    """The deadline passed."""


class NoGradient(Exception):
    """The logits cannot be differentiated along the pixels."""


class Response(NamedTuple):
    """What some images do to the network, a row each. A part that the network lacks has no columns."""

    logits: Tensor
    # Each channel of the watched layers, pooled over places.
    means: Tensor
    peaks: Tensor
    # What the last layer's rows are multiplied with.
    top: Tensor
    # How far the watched batch norms' inputs are from the stored means, and then from the stored variances.
    moments: Tensor


class Probe:
    """Owns the model, which it changes for speed."""

    def __init__(
        self,
        model: nn.Module,
        sample: Tensor,
        head: Layer | None = None,
        deadline: float = math.inf,
        tick: Callable[[int], object] = int,
    ) -> None:
        self.model, self.head, self.device, self.deadline, self._tick = model, head, sample.device, deadline, tick
        self.shape = sample.shape[1:]
        norms: list[Norm] = []
        run_tapped(model, sample[:1], None, norms)
        self.norms = min(math.ceil(WATCHED_NORM_SHARE * len(norms)), MOST_WATCHED_NORMS)
        self._layout = speed_up(model, sample, [norm.mean for norm in norms[len(norms) - self.norms :]])
        self.layers = trace_layers(model, sample[:1].contiguous(memory_format=self._layout))
        hidden = self.layers[:-1] or self.layers
        evenly = np.linspace(0, len(hidden) - 1, MOST_WATCHED_LAYERS).round().astype(int)
        self.watched = [hidden[i] for i in np.unique(evenly)]
        self.widths = [layer.channels for layer in self.watched]
        self.work = sum(layer.work for layer in self.layers) + 100 * sample[0].numel()
        self.spent = 0
        activations = sum(layer.activations for layer in self.layers) + sample[0].numel()
        if self.device.type == "cuda":
            batch = torch.cuda.mem_get_info(self.device)[0] // (2 * GPU_BYTES_AN_ACTIVATION * activations)
        else:
            room = CPU_BATCH_ACTIVATIONS + ACTIVATIONS_A_WEIGHT * sum(layer.weight.numel() for layer in self.layers)
            batch = max(4, min(room, MOST_CPU_ACTIVATIONS) // activations)
        self._fixed = fixed_batch(model)
        self.batch = self._fixed or max(1, min(batch, LARGEST_BATCH))
        self._reduced = False
        if self.work >= LEAST_WORK_FOR_BFLOAT16 and has_bfloat16(str(self.device)):
            self._try_bfloat16(sample)

    def _try_bfloat16(self, sample: Tensor) -> None:
        exact = self.logits(sample)
        self._reduced = True
        # Autocast would convert these again for every batch.
        weights = {
            part.weight: part.weight.data for part in self.model.modules() if type(part) in (nn.Conv2d, nn.Linear)
        }
        for weight in weights:
            weight.data = weight.data.bfloat16()
        try:
            self._reduced = bool((self.logits(sample) - exact).abs().max() < 0.03 * (exact.max() - exact.min()))
        except (RuntimeError, ScanError):
            self._reduced = False
        if not self._reduced:
            for weight, values in weights.items():
                weight.data = values

    def budget(self, least: int, most: int) -> int:
        """Passes to spend: `least` on a large model, and more on a small one, though still in less time.

        Under four times `least` the gain is too small to be worth the time, so budgets skip that range.
        """
        smaller = RESNET50_WORK / self.work
        return least if smaller < 6 else max(least, min(int(least * max(4, math.sqrt(smaller))), most))

    def _in_batches(self, run: Callable[[Tensor, slice], list[Tensor]], images: Tensor, passes: int) -> list[Tensor]:
        results, start = [], 0
        with torch.jit.optimized_execution(False):
            while start < len(images):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                batch = images[part := slice(start, start + self.batch)].contiguous(memory_format=self._layout)
                try:
                    results.append(run(batch, part))
                except torch.OutOfMemoryError:
                    if self.batch == 1 or self._fixed:
                        raise
                    self.batch //= 2
                    continue
                start = part.stop
                self.spent += passes * len(batch)
                self._tick(passes * len(batch))
        tables = [torch.cat(parts).float() for parts in zip(*results, strict=True)]
        if not tables[0].isfinite().all():
            raise ScanError("the model gives NaN or infinity for valid images: check its weights")
        return tables

    def _run(self, batch: Tensor, visit: Visitor | None = None, moments: bool = False) -> list[Tensor]:
        """The logits and, if they are wanted, the moments."""
        norms: list[Norm] | None = [] if moments and self.norms else None
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._reduced):
            logits = run_tapped(self.model, batch, visit, norms) if visit or norms is not None else self.model(batch)
        table = moments_of(norms[-self.norms :], self._fixed or len(batch)) if norms else _joined([], batch)
        return [logits.float(), table[: len(batch)]]

    def logits(self, images: Tensor) -> Tensor:
        return self._in_batches(lambda batch, _: self._run(batch), images, 1)[0]

    def logits_and_moments(self, images: Tensor) -> list[Tensor]:
        return self._in_batches(lambda batch, _: self._run(batch, moments=True), images, 1)

    def gradient(
        self, images: Tensor, gain: Callable[[Tensor, slice], Tensor], bonus: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the slope of each image's gain along its pixels.

        `gain` sees a slice of the logits. `bonus` sees the moments, and adds to it.
        """

        def run(batch: Tensor, part: slice) -> list[Tensor]:
            with torch.enable_grad():
                logits, moments = self._run(batch := batch.detach().requires_grad_(), moments=bonus is not None)
                total = gain(logits, part).sum() + (bonus(moments).sum() if bonus else 0)
                return [logits.detach(), *torch.autograd.grad(total, batch)]

        try:
            logits, slopes = self._in_batches(run, images, PASSES_OF_A_GRADIENT)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NoGradient(describe(error)) from error
        return logits, slopes.nan_to_num_(0, 0, 0)

    def _by_channel(self, values: Tensor, batch: Tensor) -> Tensor:
        return by_channel(values, self._fixed or len(batch))[: len(batch)]

    def activity(self, images: Tensor, channels: list[Tensor]) -> list[Tensor]:
        """The logits, and the means over places of some channels of each layer, side by side."""
        wanted = {layer.turn: some for layer, some in zip(self.layers, channels, strict=True) if len(some)}

        def run(batch: Tensor, _: slice) -> list[Tensor]:
            means = []

            def visit(call: Call) -> None:
                if call.turn in wanted:
                    means.append(_mean_over_places(self._by_channel(call.output, batch)[:, wanted[call.turn]]))

            return [self._run(batch, visit)[0], _joined(means, batch)]

        return self._in_batches(run, images, 1)

    def response(self, images: Tensor) -> Response:
        turns = {layer.turn for layer in self.watched}

        def run(batch: Tensor, _: slice) -> list[Tensor]:
            means, peaks, top = [], [], []

            def visit(call: Call) -> None:
                if call.turn in turns:
                    means.append(_mean_over_places(output := self._by_channel(call.output, batch)))
                    peaks.append(output.amax(2))
                if self.head and call.turn == self.head.turn:
                    inputs = self._by_channel(call.inputs, batch).float()
                    top.append(functional.adaptive_avg_pool1d(inputs, self.head.weight[0, 0].numel()).flatten(1))

            logits, moments = self._run(batch, visit, moments=True)
            return [logits, *(_joined(parts, batch) for parts in (means, peaks, top)), moments]

        return Response(*self._in_batches(run, images, 1))

    def capped_logits(self, images: Tensor, ceilings: Tensor) -> Tensor:
        """The logits when no channel of the watched layers may pass its ceiling."""
        caps = {layer.turn: cap for layer, cap in zip(self.watched, ceilings.split(self.widths), strict=True)}

        def visit(call: Call) -> None:
            if call.turn in caps:
                call.output.clamp_max_(caps[call.turn].to(call.output.dtype).view(-1, *[1] * (call.output.ndim - 2)))

        return self._in_batches(lambda batch, _: self._run(batch, visit), images, 1)[0]


def _joined(columns: list[Tensor], batch: Tensor) -> Tensor:
    return torch.cat(columns, 1) if columns else batch.new_empty(len(batch), 0)


def _mean_over_places(values: Tensor) -> Tensor:
    return values.mean(2, dtype=torch.float32)
