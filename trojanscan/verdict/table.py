"""The feature table: labelled scans, kept with a detector so that models can be added without the old ones."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trojanscan.verdict.features import Sample, stored_case

LEVELS = ("model", "classes", "triggers")


@dataclass(frozen=True)
class Labelled:
    """One scan of a model whose truth is known. Only `sample`, `label` and `targets` reach a fit."""

    sha256: str
    label: int
    targets: tuple[int, ...] | None
    architecture: str | None
    trigger: str | None
    sources: str | None
    sample: Sample


def table_bytes(table: list[Labelled]) -> bytes:
    """An .npz of a JSON index and one run of half-precision numbers."""
    layouts: list[list[list[str]]] = []
    index, values = [], []
    for scan in table:
        levels = [getattr(scan.sample, level) for level in LEVELS]
        if (layout := [list(columns) for columns in levels]) not in layouts:
            layouts.append(layout)
        values += [column for columns in levels for column in columns.values()]
        ids = [scan.sample.class_ids.tolist(), scan.sample.trigger_targets.tolist()]
        index.append(vars(scan) | {"sample": [scan.sample.case, layouts.index(layout), *ids]})
    header = np.frombuffer(json.dumps({"layouts": layouts, "scans": index}).encode(), np.uint8)
    np.savez_compressed(packed := io.BytesIO(), header=header, values=np.concatenate(values))
    return packed.getvalue()


def read_table(path: Path) -> list[Labelled]:
    with np.load(path) as saved:
        header, values = json.loads(saved["header"].tobytes()), saved["values"]
    table, start = [], 0
    for scan in header["scans"]:
        case, layout, class_ids, trigger_targets = scan["sample"]
        levels = []
        for names, length in zip(header["layouts"][layout], (1, len(class_ids), len(trigger_targets)), strict=True):
            block = values[start : (start := start + len(names) * length)].reshape(len(names), length)
            levels.append(dict(zip(names, block, strict=True)))
        model, classes, triggers = levels
        sample = Sample(
            stored_case(case), model, np.array(class_ids), classes, np.array(trigger_targets, int), triggers
        )
        targets = None if scan["targets"] is None else tuple(scan["targets"])
        table.append(Labelled(**scan | {"sample": sample, "targets": targets}))
    return table
