from dataclasses import replace
from pathlib import Path

import pytest

from population.unkept import read_unkept, write_unkept
from trojanscan.errors import ScanError
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import EVIDENCE_VERSION
from trojanscan.verdict.table import Labelled

ROOT = Path(__file__).parent.parent


def test_the_list_picks_every_scan_of_its_models_and_misses_a_lost_one(tmp_path):
    first, second, other = (Labelled(digit * 64, 0, None, None, None, None, None) for digit in "abc")
    again = replace(first, architecture="plain")
    write_unkept(path := tmp_path / "unkept.txt", [first, again, second])
    assert read_unkept(path, [other, first, second, again]) == (EVIDENCE_VERSION, [first, second, again])
    with pytest.raises(ScanError, match="lacks 1 of the models"):
        read_unkept(path, [first, other])


def test_the_bundle_holds_the_models_that_are_kept_nowhere_else():
    _, scans = read_unkept(ROOT / "population" / "unkept.txt", Bundle.open().table())
    assert len(scans) > 500
