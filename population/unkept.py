"""Lists the models that are kept only as rows of the bundle's feature table."""

from pathlib import Path

from trojanscan.errors import ScanError
from trojanscan.files import write_text
from trojanscan.verdict.features import EVIDENCE_VERSION
from trojanscan.verdict.table import Labelled

DIGITS = 16


def write_unkept(path: Path, scans: list[Labelled]) -> None:
    """The evidence version, which the table does not hold, and then the start of each model's hash."""
    hashes = dict.fromkeys(scan.sha256[:DIGITS] for scan in scans)
    write_text(path, "\n".join([f"evidence {EVIDENCE_VERSION}", *hashes, ""]))


def read_unkept(path: Path, table: list[Labelled]) -> tuple[int, list[Labelled]]:
    """The listed models' evidence version and scans. A refit without one of them would lose it for good."""
    _, version, *listed = path.read_text().split()
    hashes = set(listed)
    scans = [scan for scan in table if scan.sha256[:DIGITS] in hashes]
    if lacking := hashes - {scan.sha256[:DIGITS] for scan in scans}:
        raise ScanError(f"the bundle lacks {len(lacking)} of the models in {path.name}: take both from one commit")
    return int(version), scans
