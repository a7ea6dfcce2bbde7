"""Keeps the evidence on a round whose models are too large to keep, in one file."""

import json
import lzma
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trojanscan.files import replacing
from trojanscan.verdict.findings import Findings

# Only the reports need these.
PICTURES = ("rows", "images", "image")
# Longer arrays keep the 11 significant bits that features have, but for those whose outliers rounding would reorder.
LONGEST_EXACT, ALWAYS_EXACT, DROPPED_BITS = 16, ("topology", "graph"), 13


@dataclass(frozen=True)
class Record:
    """One scan. `truth` has the fields of `Labelled` that do not come from a scan."""

    model: str
    evidence_version: int
    truth: dict[str, Any]
    findings: Findings


def _words(key: str, array: np.ndarray) -> np.ndarray:
    words = array.astype("<f4").ravel().view("<u4")
    if array.dtype.kind == "f" and array.size > LONGEST_EXACT and key not in ALWAYS_EXACT:
        return (words + (1 << DROPPED_BITS - 1)) >> DROPPED_BITS << DROPPED_BITS
    return words


def write_records(path: Path, records: list[Record]) -> None:
    """Compressed with xz: a line of JSON, then all arrays as float32, with the numbers' like bytes together."""
    index, words = [], []
    for record in records:
        arrays = [
            (signal, key, np.asarray(array))
            for signal, part in record.findings.evidence.items()
            for key, array in part.items()
            if key.rpartition("/")[2] not in PICTURES
        ]
        words += [_words(key, array) for _, key, array in arrays]
        layout = [(signal, key, array.dtype.name, array.shape) for signal, key, array in arrays]
        index.append(vars(record) | {"findings": vars(record.findings) | {"evidence": layout}})
    planes = np.concatenate(words).view(np.uint8).reshape(-1, 4).T
    with replacing(path) as partial:
        partial.write_bytes(lzma.compress(json.dumps(index).encode() + b"\n" + planes.tobytes()))


def read_records(path: Path) -> list[Record]:
    index, _, planes = lzma.decompress(path.read_bytes()).partition(b"\n")
    numbers = np.frombuffer(planes, np.uint8).reshape(4, -1).T.copy().view("<f4").ravel()
    records, start = [], 0
    for saved in json.loads(index):
        findings = Findings(**saved["findings"] | {"evidence": {}})
        for signal, key, kind, shape in saved["findings"]["evidence"]:
            array = numbers[start : (start := start + math.prod(shape))]
            findings.evidence.setdefault(signal, {})[key] = array.astype(kind).reshape(shape)
        records.append(replace(Record(**saved), findings=findings))
    return records
