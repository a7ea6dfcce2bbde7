"""Runs the suspect for the signals: batches, precision, the budget of passes and the deadline."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from trojanscan.errors import ScanError, describe
from trojanscan.hardware import has_bfloat16
from trojanscan.signals.folding import speed_up
from trojanscan.signals.layers import Call, Layer, by_channel, fixed_batch, run_tapped, trace_layers

RESNET50_WORK = 5.2e9
# Activations in one batch. On a CPU a batch should stay near the cache; a GPU wants all that fits.
CPU_BATCH_ACTIVATIONS, GPU_BYTES_AN_ACTIVATION, LARGEST_BATCH = 3_000_000, 24, 2048
LEAST_WORK_FOR_BFLOAT16 = 1e8
PASSES_OF_A_GRADIENT = 2


class OutOfTime(Exception):
    """The deadline passed."""


class NoGradient(Exception):
    """The logits cannot be differentiated along the pixels."""


class Probe:
    """Owns the model, which it changes for speed."""

    def __init__(
        self, model: nn.Module, sample: Tensor, deadline: float = math.inf, tick: Callable[[int], object] = int
    ) -> None:
        self.model, self.device, self.deadline, self._tick = model, sample.device, deadline, tick
        self._layout = speed_up(model, sample)
        self.layers = trace_layers(model, sample[:1].contiguous(memory_format=self._layout))
        self.work = sum(layer.work for layer in self.layers) + 100 * sample[0].numel()
        self.spent = 0
        activations = sum(layer.activations for layer in self.layers) + sample[0].numel()
        if self.device.type == "cuda":
            batch = torch.cuda.mem_get_info(self.device)[0] // (2 * GPU_BYTES_AN_ACTIVATION * activations)
        else:
            batch = max(4, CPU_BATCH_ACTIVATIONS // activations)
        self._fixed = fixed_batch(model)
        self.batch = self._fixed or max(1, min(batch, LARGEST_BATCH))
        self._reduced = False
        if self.work >= LEAST_WORK_FOR_BFLOAT16 and has_bfloat16(str(self.device)):
            self._try_bfloat16(sample)

    def _try_bfloat16(self, sample: Tensor) -> None:
        exact = self.logits(sample)
        self._reduced = True
        try:
            self._reduced = bool((self.logits(sample) - exact).abs().max() < 0.03 * (exact.max() - exact.min()))
        except (RuntimeError, ScanError):
            self._reduced = False

    def budget(self, least: int, most: int) -> int:
        """Passes to spend: `least` on a large model, and more on a small one, though still in less time.

        Under four times `least` the gain is too small to be worth a large model's time.
        """
        factor = math.sqrt(RESNET50_WORK / self.work)
        return least if factor < 4 else max(least, min(int(least * factor), most))

    def _in_batches(self, run: Callable[[Tensor, slice], Tensor], images: Tensor, passes: int) -> Tensor:
        results, start = [], 0
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self._reduced),
            torch.jit.optimized_execution(False),
        ):
            while start < len(images):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                part = slice(start, start + self.batch)
                try:
                    results.append(run(images[part].contiguous(memory_format=self._layout), part).float())
                except torch.OutOfMemoryError:
                    if self.batch == 1 or self._fixed:
                        raise
                    self.batch //= 2
                    continue
                start = part.stop
                self.spent += passes * len(results[-1])
                self._tick(passes * len(results[-1]))
        result = torch.cat(results)
        if not result.isfinite().all():
            raise ScanError("the model gives NaN or infinity for valid images: check its weights")
        return result

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self._in_batches(lambda batch, _: self.model(batch), images, 1)

    def gradient(self, images: Tensor, gain: Callable[[Tensor, slice], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits, and the slope of each image's gain along its pixels. `gain` sees a slice of the logits."""
        slopes = torch.empty_like(images)

        def run(batch: Tensor, part: slice) -> Tensor:
            with torch.enable_grad():
                logits = self.model(batch := batch.detach().requires_grad_()).float()
                slopes[part] = torch.autograd.grad(gain(logits, part).sum(), batch)[0]
            return logits.detach()

        try:
            return self._in_batches(run, images, PASSES_OF_A_GRADIENT), slopes.nan_to_num_(0, 0, 0)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise NoGradient(describe(error)) from error

    def read(self, images: Tensor, layers: list[Layer], *pools: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The logits, then for each pool one value an image and channel, with the layers side by side."""
        turns = {layer.turn for layer in layers}

        def run(batch: Tensor, _: slice) -> Tensor:
            pooled: list[list[Tensor]] = [[] for _ in pools]

            def visit(call: Call) -> None:
                if call.turn in turns:
                    for kept, pool in zip(pooled, pools, strict=True):
                        kept.append(pool(self._by_channel(call.output, batch)).float())

            logits = run_tapped(self.model, batch, visit)
            return torch.cat([logits.float(), *(values for kept in pooled for values in kept)], 1)

        table, width = self._in_batches(run, images, 1), sum(layer.channels for layer in layers)
        return list(table.split([table.shape[1] - width * len(pools), *[width] * len(pools)], 1))

    def _by_channel(self, values: Tensor, batch: Tensor) -> Tensor:
        return by_channel(values, self._fixed or len(batch))[: len(batch)]

    def inputs(self, images: Tensor, layer: Layer) -> Tensor:
        """What a layer's rows are multiplied with, averaged over the places where it is applied."""

        def run(batch: Tensor, _: slice) -> Tensor:
            seen = []

            def visit(call: Call) -> None:
                if call.turn == layer.turn:
                    values = self._by_channel(call.inputs, batch)
                    seen.append(functional.adaptive_avg_pool1d(values.float(), layer.weight[0, 0].numel()).flatten(1))

            run_tapped(self.model, batch, visit)
            return seen[0]

        return self._in_batches(run, images, 1)

    def capped_logits(self, images: Tensor, layers: list[Layer], ceilings: Tensor) -> Tensor:
        """The logits when no channel of these layers may pass its ceiling."""
        widths = [layer.channels for layer in layers]
        caps = {layer.turn: cap for layer, cap in zip(layers, ceilings.split(widths), strict=True)}

        def visit(call: Call) -> None:
            if call.turn in caps:
                call.output.clamp_max_(caps[call.turn].to(call.output.dtype).view(-1, *[1] * (call.output.ndim - 2)))

        return self._in_batches(lambda batch, _: run_tapped(self.model, batch, visit), images, 1)


def mean_over_places(values: Tensor) -> Tensor:
    return values.mean(2, dtype=torch.float32)


def max_over_places(values: Tensor) -> Tensor:
    return values.amax(2)
