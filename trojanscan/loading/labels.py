"""Matches the labels of examples to a model's outputs."""

import re

import torch
from torch import Tensor

from trojanscan.errors import ScanError
from trojanscan.loading.examples import Pictures
from trojanscan.loading.network import Network


def labellings(pictures: Pictures, classes: int, network: Network) -> list[Tensor]:
    """The ways to read the labels as output indices, likeliest first; none if they cannot be matched."""
    labels = pictures.labels
    if labels is None:
        return []
    readings = _by_name(labels, pictures.names, classes, network) if pictures.names else [labels]
    if not pictures.names and len(pictures.folders) == classes:
        # ImageFolder sorts numbers as text (0, 1, 10, 2) and counts from 0 whatever the first one is.
        for order in (sorted(pictures.folders), sorted(pictures.folders, key=pictures.folders.__getitem__)):
            rank = {label: index for index, label in enumerate(order)}
            readings.append([rank[label] for label in labels])
    valid = [reading for reading in readings if min(reading) >= 0 and max(reading) < classes]
    if readings and not valid:
        raise ScanError(
            f"The examples have labels from {min(labels)} to {max(labels)} but the model has {classes} classes, "
            "numbered from 0; give this model's examples."
        )
    return [torch.tensor(reading) for reading in valid]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().casefold()


def _by_name(labels: list[int], names: list[str], classes: int, network: Network) -> list[list[int]]:
    stated = list(enumerate(network.class_names or []))
    known = {_plain(part): index for index, name in stated for part in name.split(",")}
    known |= {_plain(name): index for index, name in stated}
    if all(_plain(name) in known for name in names):
        return [[known[_plain(names[label])] for label in labels]]
    if len(names) >= classes:
        return [labels]
    network.notes.append(
        f"The examples' {len(names)} named folders cannot be matched to the model's {classes} classes, so they count "
        "as unlabelled; name each folder by its class number."
    )
    return []
