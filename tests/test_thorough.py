from dataclasses import replace

import numpy as np
import pytest
from support import BACKDOORED, CLEAN, QUICK, demo_module

import trojanscan
from trojanscan import scanning
from trojanscan.scanning import FURTHER_SEEDS, Request, run_scan
from trojanscan.settings import Settings


def test_a_small_model_gets_the_mean_of_four_default_scans_and_the_strongest_evidence(tmp_path):
    def scan(**settings):
        return run_scan(Request(CLEAN, Settings(**settings), cache=tmp_path))

    thorough, parts = scan(effort="thorough", seed=2), [scan(seed=2 + step) for step in (0, *FURTHER_SEEDS)]
    probabilities = [part.probability for part in parts]
    assert len(set(probabilities)) > 1
    assert thorough.probability == pytest.approx(np.mean(probabilities), abs=1e-4)
    assert str(thorough.features) == str(parts[np.argmax(probabilities)].features)
    assert (thorough.passes, thorough.seed, thorough.skipped) == (4 * parts[0].passes, 2, [])


def test_a_model_on_a_short_budget_gets_one_longer_scan(quick_detector):
    verdict = trojanscan.scan(BACKDOORED, effort="thorough", detector=quick_detector)
    assert (verdict.passes, verdict.skipped) == (9 * QUICK["least_passes"], [])


def test_without_examples_it_is_a_default_scan_and_says_so(quick_detector):
    usual, thorough = (
        trojanscan.scan(demo_module(), size=32, effort=effort, detector=quick_detector)
        for effort in ("standard", "thorough")
    )
    assert thorough.probability == usual.probability
    assert "thorough effort: it needs examples" in thorough.skipped[-1]


def test_a_further_scan_that_runs_out_of_time_leaves_the_finished_one(quick_detector, monkeypatch):
    def late_when_thorough(request, started):
        return gather(replace(request, timeout=0.01) if request.settings.effort == "thorough" else request, started)

    gather = scanning.gather
    monkeypatch.setattr(scanning, "gather", late_when_thorough)
    usual, cut = (trojanscan.scan(CLEAN, effort=effort, detector=quick_detector) for effort in ("standard", "thorough"))
    assert (cut.case, cut.probability) == ("short", usual.probability)
    assert cut.skipped == ["the rest of thorough effort: out of time"]
