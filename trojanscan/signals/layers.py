"""The one place that looks inside a running network. A dispatch mode serves eager and TorchScript models alike."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trojanscan.loading.classifier import Classifier

aten = torch.ops.aten
# For each operator that is a layer: the argument that holds its weight, and whether that is transposed.
WEIGHT_ARGUMENT = {
    aten.convolution.default: (1, False),
    aten._convolution.default: (1, False),
    aten.addmm.default: (2, True),
    aten.mm.default: (1, True),
}
# These take the input, weight, bias, mean and variance first, and epsilon last.
BATCH_NORMS = (
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten._native_batch_norm_legit_no_training.default,
)
# A batch norm this narrow only standardises the image.
MOST_COLOURS = 3
# Writing one activation takes about as long as this many multiplications.
WORK_OF_AN_ACTIVATION = 100


class Call(NamedTuple):
    """One run of a convolution or matrix product."""

    turn: int
    inputs: Tensor
    weight: Tensor
    output: Tensor


class Norm(NamedTuple):
    """One run of a batch norm, with the statistics that it stored in training."""

    inputs: Tensor
    mean: Tensor
    variance: Tensor
    epsilon: float


Visitor = Callable[[Call], None]


@dataclass(frozen=True)
class Layer:
    """A convolution or matrix product, named by its turn to run. `weight` has a row for each channel."""

    turn: int
    weight: Tensor
    activations: int

    @property
    def channels(self) -> int:
        return len(self.weight)

    @property
    def work(self) -> int:
        return self.activations * (self.weight[0].numel() + WORK_OF_AN_ACTIVATION)


class _Tap(TorchDispatchMode):
    def __init__(self, visit: Visitor | None, norms: list[Norm] | None) -> None:
        super().__init__()
        self.visit, self.norms, self.calls = visit, norms, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # shielding the mode from the compiler would import the compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if self.visit and func in WEIGHT_ARGUMENT:
            position, transposed = WEIGHT_ARGUMENT[func]
            weight = args[position].T if transposed else args[position]
            self.visit(Call(self.calls, args[position - 1], weight, output))
            self.calls += 1
        elif self.norms is not None and func in BATCH_NORMS and _uses_stored_statistics(args):
            self.norms.append(Norm(args[0], args[3], args[4], args[-1]))
        return output


def _uses_stored_statistics(args: Any) -> bool:
    """Instance norms come as batch norms in training mode."""
    return args[3] is not None and args[5] is not True and len(args[3]) > MOST_COLOURS


def run_tapped(model: nn.Module, images: Tensor, visit: Visitor | None, norms: list[Norm] | None = None) -> Tensor:
    """Run the model, showing `visit` each layer's call and adding its batch norms to `norms`.

    `visit` may change the output in place.
    """
    with torch.jit.optimized_execution(False), _Tap(visit, norms):
        return model(images)


def by_channel(output: Tensor, batch: int) -> Tensor:
    """A layer's output as (image, channel, place), for feature maps and token rows alike."""
    if output.ndim == 2:
        return output.reshape(batch, -1, output.shape[1]).transpose(1, 2)
    return output.reshape(batch, output.shape[1], -1)


def fixed_batch(model: nn.Module) -> int | None:
    """The only batch size that the network takes, if it has one. Larger batches would run each layer repeatedly."""
    return model.habits.batch if isinstance(model, Classifier) else None


def trace_layers(model: nn.Module, image: Tensor) -> list[Layer]:
    """The layers that work on the image, in running order. Products of weights alone do not grow with the batch."""

    def trace(batch: int) -> list[tuple[Tensor, torch.Size]]:
        seen: list[tuple[Tensor, torch.Size]] = []
        run_tapped(model, image.repeat(batch, 1, 1, 1), lambda call: seen.append((call.weight, call.output.shape)))
        return seen

    fixed = fixed_batch(model)
    batch = fixed or 2
    first, second = (trace(fixed),) * 2 if fixed else (trace(2), trace(3))
    return [
        Layer(turn, weight, shape.numel() // batch)
        for turn, ((weight, shape), (_, larger)) in enumerate(zip(first, second, strict=False))
        if shape[0] % batch == 0 and shape[1] == len(weight) and (fixed or 3 * shape[0] == 2 * larger[0])
    ]
