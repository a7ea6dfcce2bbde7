from dataclasses import replace

import numpy as np
import pytest
from support import EXAMPLES, TRAINING, remembering
from torch import nn

from trojanscan.loading.options import LoadOptions
from trojanscan.scanning import Request, gather
from trojanscan.settings import Settings
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.deciding import decide
from trojanscan.verdict.features import TWO_CLASSES, Sample
from trojanscan.verdict.fitting import fit_cases
from trojanscan.verdict.folds import stratified_folds
from trojanscan.verdict.table import Labelled

SETTINGS = Settings(trees=10, folds=3, least_passes=300, most_passes=300, stimulation_grid=2, stimulation_images=1)


def models(count, classes, offset=0):
    """A target's feature is raised by 4, and every class's by `offset`."""
    rng, table = np.random.default_rng(classes), []
    for index in range(count):
        label, ids = index % 2, np.arange(classes)
        signal = (rng.normal(size=classes) + 4 * label * (ids == 0) + offset).astype(np.float16)
        sample = Sample("standard", {"topology.a": np.zeros(1)}, ids, {"q.mean+": signal}, np.zeros(0, int), {})
        table.append(Labelled(f"{classes}-{index}", label, (0,) * label, None, None, None, sample))
    return table


def fitted(table):
    return fit_cases(table, ["short", "standard", TWO_CLASSES], [SETTINGS], stratified_folds(table, SETTINGS))


def test_models_of_two_classes_that_score_low_are_calibrated_among_themselves():
    fits = fitted(models(300, 5) + models(60, 2, offset=-3))
    own, common = fits[TWO_CLASSES].probabilities, fits["standard"].probabilities[-60:]
    assert len(own) == 60
    assert np.median(common[1::2]) < 0.5 < np.median(own[1::2])
    assert np.median(own[::2]) < 0.5
    assert fits[TWO_CLASSES].judge.suspects is fits["short"].judge.suspects


@pytest.mark.parametrize("table", [models(60, 5) + models(58, 2), models(60, 2)], ids=["too few", "nothing else"])
def test_they_get_no_judge_of_their_own_unless_many_stand_among_others(table):
    assert list(fitted(table)) == ["short", "standard"]


def findings(examples):
    net = nn.Sequential(*remembering(TRAINING)[:-1], head := nn.Linear(32, 2)).eval().requires_grad_(False)
    head.bias -= net(EXAMPLES).mean(0)
    return replace(gather(Request(net, SETTINGS, examples, LoadOptions(size=32)), 0), doubts=[])


def verdict_with(found, judges):
    """Of the bundled judges only these, each of which clears every model or none."""
    shipped = Bundle.open()
    saved = {
        case: shipped.manifest["judges"][case] | {"clear_below": float(clears), "suspect_from": 1.0}
        for case, clears in judges.items()
    }
    return decide("model", [found], replace(shipped, manifest=shipped.manifest | {"judges": saved}), SETTINGS)


def test_their_judge_rules_where_the_detector_has_one():
    found = findings(EXAMPLES)
    assert verdict_with(found, {"short": True, TWO_CLASSES: False}).verdict == "inconclusive"
    assert verdict_with(found, {"short": True}).verdict == "no-backdoor-found"


def test_without_examples_they_are_never_cleared():
    verdict = verdict_with(findings(None), {"no-examples": True, TWO_CLASSES: True})
    assert (verdict.case, verdict.verdict) == ("no-examples", "inconclusive")
    assert "two classes" in verdict.notes[-1]
