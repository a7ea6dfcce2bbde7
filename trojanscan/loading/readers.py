"""Hands each format to its reader."""

import copy
from pathlib import Path

from torch import Tensor, nn

from trojanscan.errors import ScanError, describe
from trojanscan.loading import hub_files
from trojanscan.loading.checkpoint import read_checkpoint
from trojanscan.loading.contents import from_checkpoint, from_state_dict
from trojanscan.loading.formats import damaged, identify, open_model
from trojanscan.loading.hub import read_hub_model, read_safetensors
from trojanscan.loading.limits import LimitError
from trojanscan.loading.network import Network
from trojanscan.loading.onnx_model import read_onnx
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.threats import shown
from trojanscan.loading.torchscript import read_torchscript


def read_network(model: Path, options: LoadOptions, device: str) -> Network:
    """The network in a file, or in a timm or Hugging Face folder."""
    try:
        if files := hub_files.weight_files(model):
            return read_hub_model(files, options)
        with open_model(model) as file:
            match identify(file, model.name):
                case "torchscript":
                    return read_torchscript(file, model.name, device)
                case "onnx":
                    return read_onnx(file, model)
                case "safetensors":
                    return from_state_dict(read_safetensors(model), options)
                case _:
                    return from_checkpoint(read_checkpoint(file, model.name), model.name, options)
    except MemoryError as error:
        raise LimitError(
            f"{model.name} needs more memory than there is; check that it is the intended file."
        ) from error
    except OSError as error:
        raise ScanError(f"Cannot read {model} ({describe(error)}); check the file and its permissions.") from error
    except (ValueError, RuntimeError) as error:  # how parsers report nonsense
        raise damaged(model.name, shown(describe(error))) from error


def copy_module(module: nn.Module) -> Network:
    """A private copy of the caller's module. Its code is the caller's own, so its hooks stay."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in module._modules:
        module = next(module.children())
    # deepcopy refuses tensors that are results of a computation, such as weight_norm's or a cached activation.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        net = copy.deepcopy(module, computed)
    except Exception as error:
        raise ScanError(f"The module cannot be copied ({describe(error)}); export it and scan the file.") from error
    weights = {key: value for key, value in net.state_dict().items() if isinstance(value, Tensor)}
    if any(value.is_meta or isinstance(value, nn.UninitializedParameter) for value in weights.values()):
        raise ScanError("The module has parameters without values; load its weights first.")
    return Network(weights, net)
