"""The only classes and functions that a pickled module is rebuilt from."""

import importlib
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from trojanscan.loading import blocks, old_vit
from trojanscan.loading.extras import require

_TORCH = re.compile(
    r"torch\.nn\.modules\.(activation|batchnorm|channelshuffle|container|conv|dropout|flatten|fold|instancenorm|linear"
    r"|loss|normalization|padding|pixelshuffle|pooling|rnn|sparse|transformer|upsampling)"
)
_TORCHVISION = re.compile(
    r"torchvision\.(ops\.(misc|stochastic_depth)|transforms\.transforms|models\.(convnext|efficientnet|googlenet"
    r"|inception|maxvit|mnasnet|mobilenetv3|regnet|shufflenetv2|swin_transformer|vision_transformer))"
)
_TIMM = re.compile(r"timm\.(layers\.[a-z]\w*|models\.(_efficientnet_blocks|[a-z]\w*))")
_FUNCTION = re.compile(
    r"torch\.(nn\.functional|_C\._nn|_VariableFunctionsClass)\.(relu6?|gelu|silu|elu|leaky_relu|mish|hardswish|sigmoid|tanh)"
)

# Attributes that today's forward passes read and older releases did not save, with the behaviour of those releases.
_ADDED_SINCE: dict[str, dict[str, Any]] = {
    "Conv2d": {"padding_mode": "zeros"},
    "AvgPool2d": {"divisor_override": None},
    "GELU": {"approximate": "none"},
    "Hardswish": {"inplace": False},
    "Hardsigmoid": {"inplace": False},
    "Upsample": {"recompute_scale_factor": None},
    "MultiheadAttention": {"batch_first": False, "_qkv_same_embed_dim": True},
    "GoogLeNet": {"aux1": None, "aux2": None},
    "Inception3": {"AuxLogits": None},
}


def layer_class(path: str, names: Collection[str]) -> type[nn.Module] | None:
    """The class to build for a pickled one, if it is known. `names` is all that the pickle refers to."""
    known = blocks.CLASSES | (old_vit.CLASSES if old_vit.MARKER in names else {})
    if path in known:
        return known[path]
    home, _, name = path.rpartition(".")
    if _TIMM.fullmatch(home):
        require("timm", "timm")
    elif not (_TORCH.fullmatch(home) or _TORCHVISION.fullmatch(home)):
        return None
    try:
        found = vars(importlib.import_module(home)).get(name)
    except ImportError:
        return None
    is_layer = isinstance(found, type) and issubclass(found, nn.Module) and found.__module__ == home
    return found if is_layer else None


def activation(path: str) -> Callable[..., Any] | None:
    """The function for a layer that keeps its activation as an attribute, if it is a known one."""
    match = _FUNCTION.fullmatch(path)
    return getattr(torch.nn.functional, match[2]) if match else None


def modernise(module: nn.Module) -> None:
    """Give a layer saved by an older release what today's code expects of it."""
    kind = type(module).__name__
    for name, value in _ADDED_SINCE.get(kind, {}).items():
        if not hasattr(module, name):
            setattr(module, name, value)
    if kind == "Inception3" and not hasattr(module, "maxpool1"):  # once function calls, now layers
        module.maxpool1, module.maxpool2 = nn.MaxPool2d(3, 2), nn.MaxPool2d(3, 2)
        module.avgpool, module.dropout = nn.AdaptiveAvgPool2d(1), nn.Dropout()
