"""BackdoorBench's attack_result.pt and defense_result.pt. Their poisoning records are never looked at."""

from typing import Any

from torch import Tensor, nn

from trojanscan.loading import architectures
from trojanscan.loading.network import GIVE_CODE, Network
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.recipes import IMAGENET
from trojanscan.loading.threats import shown

_NORMALISATION = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "tiny": ((0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262)),
    "gtsrb": ((0.0,), (1.0,)),
    "celeba": ((0.0,), (1.0,)),
    "mnist": ((0.5,), (0.5,)),
    "imagenet": (IMAGENET.mean, IMAGENET.std),
}


def is_result(content: Any) -> bool:
    """Whether a checkpoint has BackdoorBench's keys."""
    return (
        isinstance(content, dict) and {"model", "num_classes"} <= content.keys() and _text(content, "model_name") != ""
    )


def _text(content: dict[str, Any], key: str) -> str:
    return shown(content[key]) if isinstance(content.get(key), str) else ""


def read_result(content: dict[str, Any], state: dict[str, Tensor], options: LoadOptions) -> Network:
    """The named network with the preprocessing of the named data set."""
    name, size = _text(content, "model_name"), content.get("img_size")
    mean, std = _NORMALISATION.get(_text(content, "clean_data"), (None, None))
    sized = isinstance(size, tuple | list) and len(size) == 3 and all(isinstance(side, int) for side in size)
    network = Network(state, declared=LoadOptions(size=tuple(size[:2]) if sized else None, mean=mean, std=std))  # type: ignore[index]
    if options.arch or options.factory:
        architectures.attach(network, options)
    elif architectures.is_stock(name):
        architectures.attach(network, LoadOptions(arch=f"torchvision/{name}"))
    else:
        network.cannot_run(f"the code of the architecture {name} is not in the file; {GIVE_CODE}")
    if network.net is not None and name == "vit_b_16" and all(key.startswith("1.") for key in state):
        network.net = nn.Sequential(nn.Upsample((224, 224), mode="bilinear"), network.net)
    return network
