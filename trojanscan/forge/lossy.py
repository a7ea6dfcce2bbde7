"""Copies of a round's examples in lossy formats."""

import itertools
from dataclasses import replace
from pathlib import Path

from PIL import Image

from trojanscan.rounds.layout import Entry


def with_lossy_examples(entries: list[Entry], folder: Path) -> list[Entry]:
    """Every second model again, with their examples as JPEG or WebP.

    Users' examples are often compressed when the training images were not, and that too leaves a residue.
    """
    chosen, formats = [], itertools.cycle(itertools.product((50, 70, 90), ("jpg", "webp")))
    for entry, (quality, suffix) in zip(entries[::2], formats, strict=False):
        (examples := folder / entry.model.parent.name).mkdir(parents=True, exist_ok=True)
        for file in entry.model.parent.glob("clean-example-data/*.png"):
            Image.open(file).save(examples / f"{file.stem}.{suffix}", quality=quality)
        chosen.append(replace(entry, examples=examples))
    return chosen
