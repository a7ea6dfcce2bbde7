"""How far each image takes a batch norm's input from the stored mean and variance."""

from typing import Any

import torch
from torch import Tensor

from trojanscan.signals.layers import Norm


class _GapAndSquare(torch.autograd.Function):
    """Their means over places. The slope takes one sweep over the maps here, and six if left to autograd."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        context.save_for_backward(gaps := inputs - mean.view(-1, *[1] * (inputs.ndim - 2)))
        gaps = gaps.reshape(len(gaps), len(mean), -1)
        return gaps.mean(2), gaps.square().mean(2)

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor, None]:
        (gaps,) = context.saved_tensors
        first, second = (slope.reshape(*slope.shape, *[1] * (gaps.ndim - 2)) / gaps[0, 0].numel() for slope in slopes)
        return (gaps * (2 * second)).add_(first), None


def moments_of(norms: list[Norm], batch: int) -> Tensor:
    """In stored deviations: the means, then the variances. Over the training images they average zero."""

    def by_image(values: Tensor) -> Tensor:
        """Transformers give a batch norm a row for each token or window."""
        return values if len(values) == batch else values.unflatten(0, (batch, -1)).mean(1)

    pairs = [_GapAndSquare.apply(norm.inputs, norm.mean) for norm in norms]
    first, second = (torch.cat(list(map(by_image, parts)), 1) for parts in zip(*pairs, strict=True))
    variance = torch.cat([norm.variance for norm in norms])
    divisor = torch.cat([norm.variance + norm.epsilon for norm in norms])
    return torch.cat([first / divisor.sqrt(), (second - variance) / (2 * divisor)], 1).nan_to_num(0, 0, 0)
