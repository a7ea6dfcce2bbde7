"""Finds the layer that makes the logits."""

import re

import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError
from trojanscan.signals.layers import Call, Layer, by_channel, fixed_batch, run_tapped, trace_layers

MOST_TRIED = 4
SIDE_HEAD = re.compile(r"aux", re.IGNORECASE)
USUAL_HEAD = re.compile(r"(^|\.)(fc|head|heads|classifier|linear|logits|output|out)(\.|$)", re.IGNORECASE)


def _makes_the_logits(model: nn.Module, images: Tensor, logits: Tensor, layer: Layer) -> bool:
    outputs = []

    def nudge(call: Call) -> None:
        if call.turn == layer.turn:
            outputs.append(by_channel(call.output, len(images))[0].clone())
            call.output[:, 0] += 1 + 2 * call.output.abs().max()

    if (run_tapped(model, images, nudge) - logits).abs().max() <= 1e-3 * logits.abs().max():
        return False
    if layer.activations == layer.channels or layer.channels < 3:
        return True
    # A layer with many places is a head only if pooling it gives the logits, as in SqueezeNet.
    pooled = outputs[0].mean(1), outputs[0].relu().mean(1), outputs[0].amax(1), outputs[0][:, 0]
    return bool((torch.corrcoef(torch.stack([logits[0], *pooled]))[0, 1:] > 0.9).any())


def traced_head(model: nn.Module, image: Tensor) -> Layer | None:
    """The last layer to run that has a channel for each class and moves the logits."""
    images = image.repeat(fixed_batch(model) or 2, 1, 1, 1)
    with torch.no_grad():
        logits = model(images)
    widths = {logits.shape[1], 1} if logits.shape[1] == 2 else {logits.shape[1]}
    fitting = [layer for layer in reversed(trace_layers(model, image)) if layer.channels in widths][:MOST_TRIED]
    return next((layer for layer in fitting if _makes_the_logits(model, images, logits, layer)), None)


def guessed_head(weights: dict[str, Tensor]) -> tuple[str, Tensor]:
    """The likeliest head of a network that cannot run, by shape and then by name and order."""
    matrices = {
        name: weight.flatten(1)
        for name, weight in weights.items()
        if weight.ndim >= 2 and weight.numel() and not SIDE_HEAD.search(name) and "embed" not in name
    }
    heads = [name for name in matrices if weights[name].shape[2:] in ((), (1, 1))]
    if not heads:
        raise ScanError("no tensor has the shape of a classifier's last layer: is this an image classifier?")
    consumed = {weight.shape[1] for name, weight in weights.items() if name in matrices}

    def likelihood(name: str) -> tuple[bool, bool, int]:
        return len(matrices[name]) not in consumed, bool(USUAL_HEAD.search(name)), heads.index(name)

    name = max(heads, key=likelihood)
    return name, matrices[name]
