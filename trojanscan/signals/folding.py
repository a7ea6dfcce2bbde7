"""Makes a network faster without changing what it computes."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def _still_gives(model: nn.Module, images: Tensor, logits: Tensor) -> bool:
    with contextlib.suppress(RuntimeError, AttributeError, TypeError):
        return bool((model(images) - logits).abs().max() <= 1e-3 * (logits.max() - logits.min()))
    return False


def _adjacent_pairs(model: nn.Module, images: Tensor, spared: Sequence[Tensor]) -> tuple[Tensor, list[tuple[str, str]]]:
    """The logits, and the names of each convolution and the batch norm that takes its output."""
    pairs: list[tuple[str, str]] = []
    names = {layer: name for name, layer in model.named_modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)}
    latest: tuple[str, Tensor | None] = ("", None)

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        nonlocal latest
        if isinstance(layer, nn.Conv2d):
            latest = names[layer], output
        elif inputs and inputs[0] is latest[1] and all(layer.running_mean is not mean for mean in (None, *spared)):
            pairs.append((latest[0], names[layer]))

    with contextlib.ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        return model(images), list(dict.fromkeys(pairs))


@torch.no_grad()
def speed_up(model: nn.Module, images: Tensor, spared: Sequence[Tensor] = ()) -> torch.memory_format:
    """Fold batch norms into their convolutions, and return the fastest layout that the model accepts.

    The batch norms with the `spared` stored means stay. Each change is undone unless the logits stay the same.
    """
    logits, pairs = _adjacent_pairs(model, images, spared)
    originals = {name: model.get_submodule(name) for pair in pairs for name in pair}
    for convolution, norm in pairs:
        model.set_submodule(convolution, fuse_conv_bn_eval(originals[convolution], originals[norm]))  # type: ignore[type-var,arg-type]
        model.set_submodule(norm, nn.Identity())
    if pairs and not _still_gives(model, images, logits):
        for name, layer in originals.items():
            model.set_submodule(name, layer)
    for layout in (torch.channels_last, torch.contiguous_format):
        for weight in model.parameters():
            if weight.ndim == 4:
                weight.data = weight.data.to(memory_format=layout)
        if _still_gives(model, images.contiguous(memory_format=layout), logits):
            break
    return layout
