"""Builds the network for a state dict: recognised from its keys and shapes, named, or the user's own."""

import importlib
import importlib.util
import math
import os
import re
import runpy
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trojanscan.errors import ScanError, describe
from trojanscan.loading import limits
from trojanscan.loading.extras import require
from trojanscan.loading.network import GIVE_CODE, Network
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.preact import PreActResNet18
from trojanscan.loading.threats import shown

State = dict[str, Tensor]

# A key that marks each family, and the family's names.
_FAMILIES = {
    "layer4.0.shortcut.0.weight": "preactresnet18",
    "layer4.0.downsample.0.weight": "resnet|resnext|wide_resnet",
    "features.denseblock1.denselayer1.conv1.weight": "densenet",
    "Conv2d_1a_3x3.conv.weight": "inception",
    "inception3a.branch1.conv.weight": "googlenet",
    "features.3.squeeze.weight": "squeezenet",
    "features.1.conv.0.0.weight": "mobilenet_v2",
    "features.1.block.0.0.weight": "mobilenet_v3|efficientnet",
    "features.1.0.block.0.0.weight": "efficientnet",
    "features.1.0.layer_scale": "convnext",
    "features.1.0.attn.qkv.weight": "swin",
    "stage2.0.branch1.0.weight": "shufflenet",
    "layers.8.0.layers.0.weight": "mnasnet",
    "trunk_output.block1.block1-0.proj.0.weight": "regnet",
    "encoder.layers.encoder_layer_0.ln_1.weight": "vit_",
    "blocks.0.layers.0.layers.MBconv.proj.1.weight": "maxvit",
    "classifier.6.weight": "vgg|alexnet",
}
_TEXT_MODEL = re.compile(r"(word_embeddings|embed_tokens|wte)\.weight")
_MARK = 7919  # a class count that no layer has for a width, which shows where the heads are
_FEW = 5  # with more keys missing than this, the weights are taken for another architecture's


@contextmanager
def unfilled() -> Iterator[None]:
    """Modules built inside get parameters with shapes but no values, and must stay within the limits."""
    sizes: list[int] = []

    def register(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        sizes.append(parameter.numel() + (sizes[-1] if sizes else 0))
        limits.check(len(sizes), limits.LAYERS, "The number of weights that the architecture asks for")
        limits.check(sizes[-1], 2 * limits.MODEL_VALUES, "The number of values that the architecture asks for")
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(register), warnings.catch_warnings(action="ignore"):
        yield


def attach(network: Network, options: LoadOptions) -> None:
    """Give a network of weights its code, or record that it has none."""
    if options.factory:
        net = _call_factory(options.factory)
        _attach_named(network, options.factory, [lambda _: net])
    elif options.arch:
        _attach_named(network, options.arch, _builders(options.arch))
    elif not _recognise(network):
        if any(map(_TEXT_MODEL.search, network.weights)) and all(w.ndim < 4 for w in network.weights.values()):
            raise ScanError("The weights are a text model's, not an image classifier's; give an image classifier.")
        network.cannot_run(f"the file holds weights but not the network's code; {GIVE_CODE}")


def fill(net: nn.Module, state: State, name: str) -> None:
    """Load exactly these weights. Any misfit is an error, so that no weight is left as it was made."""
    if problems := _misfits(net, state):
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        raise ScanError(f"The weights do not fit {name}: {problems[0]}{more}; check the file, --arch or --factory.")
    own = net.state_dict()
    own.update({key: value for key, value in state.items() if key in own})  # in place, to keep its version numbers
    net.load_state_dict(own, assign=True)


def _misfits(net: nn.Module, state: State) -> list[str]:
    own = {key: value for key, value in net.state_dict().items() if isinstance(value, Tensor)}
    ours, theirs = ([key for key in keys if not key.endswith("num_batches_tracked")] for keys in (own, state))
    problems = [f"the key {key} is missing" for key in ours if key not in state]
    problems += [f"the key {shown(key)} is unexpected" for key in theirs if key not in own]
    return problems + [
        f"{key} has the shape {tuple(state[key].shape)}, not {tuple(own[key].shape)}"
        for key in ours
        if key in state and not isinstance(own[key], nn.UninitializedParameter) and state[key].shape != own[key].shape
    ]


def _parts(state: State) -> Iterator[tuple[str, State]]:
    """The whole, then each large part under a prefix such as Lightning's `model.`."""
    yield "", state
    prefixes = dict.fromkeys(".".join(key.split(".")[:depth]) + "." for depth in (1, 2, 3) for key in state)
    for prefix in list(prefixes)[:200]:
        part = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if 3 * len(part) > len(state):
            yield prefix, part


def _take(network: Network, net: nn.Module, prefix: str, part: State, name: str) -> None:
    fill(net, part, name)
    outside = [key for key in network.weights if not key.startswith(prefix) and not re.search("loss|criterion", key)]
    if outside:
        network.doubts.append(
            f"The file also holds {shown(outside[0])}, outside the {name} under '{shown(prefix)}', so the whole may "
            "compute something else; give --factory for the whole model."
        )
    network.net, network.weights = net, part


def _attach_named(network: Network, name: str, builders: Iterable[Callable[[State], nn.Module]]) -> None:
    fits = []
    for build in builders:
        for prefix, part in _parts(network.weights):
            net = build(part)
            fits.append((len(_misfits(net, part)), net, prefix, part))
            if not fits[-1][0]:
                return _take(network, net, prefix, part, name)
    _, net, prefix, part = min(fits, key=lambda fit: fit[0])
    return _take(network, net, prefix, part, name)


def _recognise(network: Network) -> bool:
    near = None
    for prefix, part in _parts(network.weights):
        for name in _suspects(part):
            net = _stock(name, part)
            problems = _misfits(net, part)
            if not problems:
                _take(network, net, prefix, part, name)
                network.guessed = name
                network.notes.append(f"The weights were recognised as {name} from their names and shapes.")
                return True
            if len(problems) <= _FEW and all(problem.endswith("missing") for problem in problems):
                near = near or (net, part, name)
    if near:
        fill(*near)
    return False


def _suspects(state: State) -> list[str]:
    """The names of the state dict's family, by how near their usual size is to its own."""
    pattern = next((names for key, names in _FAMILIES.items() if key in state), None)
    if pattern is None or pattern == "preactresnet18":
        return [pattern] if pattern else []
    from torchvision import models

    names = [name for name in models.list_models(models) if re.match(pattern, name)]
    size = sum(value.numel() for value in state.values())
    return sorted(names, key=lambda name: abs(models.get_model_weights(name).DEFAULT.meta["num_params"] - size))


def _builders(arch: str) -> Iterator[Callable[[State], nn.Module]]:
    """torchvision's model of that name, then timm's."""
    library, _, name = arch.rpartition("/")
    stock = library != "timm" and is_stock(name)
    if stock:
        yield partial(_stock, name)
    ask_timm = library != "torchvision" and (not stock or importlib.util.find_spec("timm") is not None)
    if ask_timm and require("timm", "timm").is_model(name):
        yield partial(_timm, name)
    elif not stock:
        raise ScanError(
            f"{library or 'torchvision or timm'} has no classifier {name}; check the name or use --factory."
        )


def is_stock(name: str) -> bool:
    """Whether an architecture can be built without an extra."""
    if name == "preactresnet18":
        return True
    from torchvision import models

    return name in models.list_models(models)


def _stock(name: str, state: State) -> nn.Module:
    if name == "preactresnet18":
        return _fitted(PreActResNet18, state)
    from torchvision import models

    settings: dict[str, Any] = {}
    if name in ("inception_v3", "googlenet"):
        settings = {"aux_logits": any(key.lower().startswith("aux") for key in state), "init_weights": False}
    if (
        name.startswith("vit_")
        and (positions := state.get("encoder.pos_embedding")) is not None
        and positions.ndim == 3
    ):
        settings = {"image_size": math.isqrt(max(positions.shape[1] - 1, 1)) * int(name.rpartition("_")[2])}
    return _fitted(partial(models.get_model, name, **settings), state)


def _timm(name: str, state: State) -> nn.Module:
    return _fitted(partial(require("timm", "timm").create_model, name, pretrained=False), state)


def _fitted(build: Callable[..., nn.Module], state: State) -> nn.Module:
    """An unfilled network with the changes usual in fine-tuning: class count, dropout in the head, a grey stem."""
    with unfilled():
        net = build(num_classes=_MARK)
        layers = [(name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        for name, layer in layers:
            if len(layer.weight) != _MARK:
                continue
            index = next((index for index in (0, 1) if f"{name}.{index}.weight" in state), None)
            saved = state.get(f"{name}.weight" if index is None else f"{name}.{index}.weight")
            classes = len(saved) if saved is not None and saved.ndim else 1000
            layer.weight = nn.Parameter(layer.weight.new_empty(classes, *layer.weight.shape[1:]))
            layer.bias = None if layer.bias is None else nn.Parameter(layer.bias.new_empty(classes))
            setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", classes)
            if index is not None:
                net.set_submodule(name, nn.Sequential(*[nn.Dropout()] * index, layer))
        name, stem = layers[0]
        saved = state.get(f"{name}.weight")
        if isinstance(stem, nn.Conv2d) and saved is not None and saved.shape == stem.weight[:, :1].shape:
            stem.weight, stem.in_channels = nn.Parameter(stem.weight[:, :1]), 1
    return net


def _call_factory(factory: str) -> nn.Module:
    """Run the user's own code, from a module in reach of the working directory or from a .py file."""
    home, _, function = factory.rpartition(":")
    folder = os.path.dirname(os.path.abspath(home)) if home.endswith(".py") else os.getcwd()
    sys.path.append(folder)
    try:
        first, *rest = function.split(".")
        space = runpy.run_path(home) if home.endswith(".py") else vars(importlib.import_module(home))
        net = reduce(getattr, rest, space[first])()
    except Exception as error:
        raise ScanError(f"The factory {factory} failed ({describe(error)}); it must take no arguments.") from error
    finally:
        sys.path.remove(folder)
    if not isinstance(net, nn.Module):
        raise ScanError(f"The factory {factory} returned a {type(net).__name__}; it must return a torch module.")
    return net
