from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from population.records import Record, read_records, write_records
from trojanscan.scanning import Request, gather
from trojanscan.settings import Settings
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import rows_of, sample_of

ROOT = Path(__file__).parent.parent


def probability(findings):
    sample = sample_of(findings.evidence, findings.passes, findings.case)
    return Bundle.open().judge(findings.case).rule(rows_of(sample, findings.case)).probability


def test_a_record_is_judged_as_its_scan_was(tmp_path):
    found = gather(Request(ROOT / "demo" / "clean", Settings(most_passes=1500)), 0)
    weights = replace(found, evidence={"last_layer": found.evidence["last_layer"]}, case="weights")
    write_records(tmp_path / "round.xz", [Record("a", 4, {"label": 0}, weights), Record("b", 4, {"label": 1}, found)])
    first, second = read_records(tmp_path / "round.xz")
    assert (second.model, second.truth, second.findings.sha256) == ("b", {"label": 1}, found.sha256)
    assert list(first.findings.evidence) == ["last_layer"]
    assert probability(second.findings) == pytest.approx(probability(found), abs=0.005)
    for key, kept in second.findings.evidence["search"].items():
        original = np.asarray(found.evidence["search"][key])
        assert kept.dtype == original.dtype
        np.testing.assert_allclose(kept, original, rtol=1e-3, atol=1e-30)
