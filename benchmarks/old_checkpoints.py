"""Checks that pickles written by old library versions give their recorded logits.

    python benchmarks/old_checkpoints.py FOLDER

FOLDER holds the checkpoints and an expected.json with `atol` and, under `models`, each file's `size` and `logits`.
"""

import argparse
import sys
import time
from pathlib import Path

import torch

from trojanscan.errors import ScanError
from trojanscan.loading.subject import load
from trojanscan.textfiles import read_json


def recorded_input(size: int) -> torch.Tensor:
    """The two images on which the logits were recorded."""
    n, c, h, w = torch.meshgrid(*(torch.arange(side) for side in (2, 3, size, size)), indexing="ij")
    return (h * (1 + c + 2 * n) + w * (2 + 3 * n) + 85 * c + h * w // (16 + 16 * n)) % 256 / 255


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    expected = read_json(folder / "expected.json")
    failures = 0
    for name, record in expected["models"].items():
        start = time.process_time()
        try:
            classifier = load(folder / name)
        except ScanError as error:
            print(f"{name:32} FAILED  {error}")
            failures += 1
            continue
        seconds = time.process_time() - start
        gap = float((classifier(recorded_input(record["size"])) - torch.tensor(record["logits"])).abs().max())
        right = gap <= expected["atol"]
        failures += not right
        print(f"{name:32} {'ok' if right else 'FAILED':7} largest error {gap:.1e}, {seconds:.1f} s of CPU to load")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
