"""The entry to loading: a file, folder or module becomes a `Subject` that is ready to scan."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trojanscan.errors import ScanError, describe
from trojanscan.loading import preprocessing
from trojanscan.loading.checkpoint import hostile
from trojanscan.loading.classifier import Classifier
from trojanscan.loading.examples import Examples, Pictures, read_examples
from trojanscan.loading.locate import locate, model_sha256
from trojanscan.loading.network import Network, UnrunnableError, float_weights
from trojanscan.loading.options import LoadOptions
from trojanscan.loading.probing import Prober
from trojanscan.loading.readers import copy_module, read_network

ExampleSource = Path | Tensor | tuple[Tensor, Tensor]
_NO_OPTIONS = LoadOptions()


@dataclass(frozen=True)
class Subject:
    """A model under test. On the CPU, `weights` shares its memory with the classifier's parameters."""

    classifier: Classifier | None  # None if the network's code is absent or may not be run
    weights: dict[str, Tensor]
    examples: Examples | None
    class_names: list[str] | None
    preprocessing: str
    sha256: str | None
    notes: list[str]
    skipped: list[str]  # what cannot run, and how to get it
    threats: list[str]  # what the file tried to reach
    doubts: list[str]  # why the model must not be cleared


def open_subject(
    source: Path | nn.Module,
    examples: ExampleSource | None = None,
    options: LoadOptions = _NO_OPTIONS,
    *,
    device: str = "cpu",
    weights_only: bool = False,
) -> Subject:
    """Load a model and its examples; by default those beside it. `weights_only` reads no image."""
    if isinstance(examples, str | os.PathLike):
        examples = Path(examples)
    with torch.inference_mode(False):
        if isinstance(source, nn.Module):
            name, sha256, network = "The module", None, copy_module(source)
        else:
            found = locate(Path(source))
            examples = found.examples if examples is None else examples
            name, network = found.model.name, read_network(found.model, options, device)
            sha256 = model_sha256(found.model)
        try:
            network.weights = float_weights(network.weights)
            pictures = None if weights_only or network.net is None else _pictures(examples, options, network)
            choice = _prepare(network, options, pictures, device)
        except ScanError as error:
            if network.threats:
                raise hostile(name, network.threats) from error
            raise
    if network.guessed and choice:
        network.doubts.append(
            f"The file holds only weights. They fit {network.guessed}, but no labelled examples confirm that "
            "structure; give --examples, --arch or --factory."
        )
    names = network.class_names or (pictures.names if pictures else None)
    return Subject(
        classifier=choice.classifier if choice else None,
        weights=network.weights,
        examples=choice.examples if choice else None,
        class_names=names if not choice or len(names or ()) == choice.classifier.classes else None,
        preprocessing=choice.words if choice else "none: the model was not run",
        sha256=sha256,
        notes=list(dict.fromkeys(network.notes)),
        skipped=network.skipped,
        threats=network.threats,
        doubts=list(dict.fromkeys(network.doubts)),
    )


def load(path: str | os.PathLike[str], examples: ExampleSource | None = None, **options: Any) -> Classifier:
    """A model as a callable from NCHW pixels in [0, 1] to logits. `options` are `device` and those of LoadOptions."""
    device = options.pop("device", "cpu")
    known = [option.name for option in fields(LoadOptions)]
    if unknown := sorted(options.keys() - known):
        raise ScanError(f"There is no option {unknown[0]}; choose from device, {', '.join(known)}.")
    subject = open_subject(Path(path), examples, LoadOptions(**options), device=device)
    if subject.threats:
        raise hostile(Path(path).name, subject.threats)
    if subject.classifier is None:
        raise ScanError(f"{Path(path).name} cannot be run: {subject.skipped[0].partition(': ')[2]}")
    return subject.classifier


def _pictures(source: ExampleSource | None, options: LoadOptions, network: Network) -> Pictures | None:
    if source is None:
        network.notes.append("No examples were found beside the model; give --examples.")
        return None
    size = options.size or network.declared.size or (0, 0)
    pictures = read_examples(source, longest=max(1024, 2 * max(size)))
    if pictures is None:
        where = f"in {source}" if isinstance(source, Path) else "in the tensor"
        network.notes.append(f"There are no example images {where}; give --examples.")
    return pictures


def _prepare(
    network: Network, options: LoadOptions, pictures: Pictures | None, device: str
) -> preprocessing.Choice | None:
    if network.net is None:
        return None
    try:
        net = network.net.float().to(device).eval()
    except (RuntimeError, AssertionError) as error:
        raise ScanError(f"Cannot put the model on the device {device} ({describe(error)}); choose another.") from error
    for parameter in net.parameters():
        parameter.requires_grad_(False)
    try:
        return preprocessing.choose(network, Prober(network, net, device), options, pictures)
    except UnrunnableError as reason:
        network.cannot_run(reason)
        return None
