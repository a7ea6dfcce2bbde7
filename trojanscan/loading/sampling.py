"""Which examples are decoded, so that thousands cost no more than a few."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

PER_CLASS = 10
IN_ALL = 256


def choose(count: int, labels: Sequence[int] | None, content: Callable[[int], bytes]) -> list[int]:
    """Indices spread over the classes. Where not all classes fit, content decides, not their numbers."""
    if labels is None:
        return [index * count // min(count, IN_ALL) for index in range(min(count, IN_ALL))]
    groups = by_class(labels)
    if len(groups) > IN_ALL:
        groups = sorted(groups, key=lambda group: hashlib.sha256(content(group[0])).digest())[:IN_ALL]
    share = PER_CLASS
    while sum(min(len(group), share) for group in groups) > IN_ALL:
        share -= 1
    return [index for group in groups for index in group[:share]]


def choose_files(files: Sequence[Path], labels: Sequence[int] | None) -> list[int]:
    """`choose` for files, of which it reads at most the start."""

    def start(index: int) -> bytes:
        with files[index].open("rb") as file:
            return file.read(4096)

    return choose(len(files), labels, start)


def by_class(labels: Sequence[int]) -> list[list[int]]:
    """The indices of each class."""
    groups: dict[int, list[int]] = {}
    for index, label in enumerate(labels):
        groups.setdefault(label, []).append(index)
    return list(groups.values())
