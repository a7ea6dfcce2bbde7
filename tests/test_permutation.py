import json
import shutil

import numpy as np
import pytest
import torch
from support import ROOT, noise
from torch import nn

import trojanscan
from trojanscan.report.text import verdict_text
from trojanscan.signals.permutation import assigned
from trojanscan.verdict.features import rows_of, sample_of

SHUFFLED = [3, 0, 5, 4, 2, 1]
LABELS = torch.arange(6).repeat(5)
IMAGES = 0.8 * torch.eye(8).repeat_interleave(2, 1)[LABELS, None, :, None] + 0.2 * noise(30, 3, 16, 16)


class Stripes(nn.Module):
    """Each class lights up its own stripe. A white corner sends it to its destination instead."""

    def __init__(self, destinations):
        super().__init__()
        self.head = nn.Linear(12, 6, bias=False).requires_grad_(False)
        self.head.weight.copy_(10 * torch.cat([torch.eye(6), torch.eye(6)[destinations].T], 1))

    def forward(self, images):
        stripes = images[:, :, :12].unflatten(2, (6, 2)).mean((1, 3, 4))
        corner = (20 * images[:, :, -2:, -2:].mean((1, 2, 3)) - 12).sigmoid()[:, None]
        return self.head(torch.cat([stripes * (1 - corner), stripes * corner], 1))


def scan(destinations, **options):
    return trojanscan.scan(Stripes(destinations).eval(), (IMAGES, LABELS), **options)


@pytest.fixture(scope="module")
def shuffled():
    return scan(SHUFFLED)


def test_an_all_to_all_backdoor_is_suspected_with_its_pairs_and_a_trigger_that_works(shuffled):
    assert shuffled.verdict == "backdoor-suspected"
    assert shuffled.contributions["permutation"] > 0
    assert shuffled.all_to_all.pairs == list(enumerate(SHUFFLED))
    assert SHUFFLED[shuffled.trigger.source] == shuffled.trigger.target == shuffled.suspect_class
    assert Stripes(SHUFFLED)(shuffled.trigger.apply(IMAGES)).argmax(1).tolist() == SHUFFLED * 5


def test_the_pairs_are_in_the_text_the_json_and_the_page(shuffled, tmp_path):
    trojanscan.write_report(shuffled, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all("0 to 3, 1 to 0, 2 to 5" in text for text in (page, verdict_text(shuffled)))
    assert "sent 12 of 12" in page
    saved = json.loads(json.dumps(shuffled.to_dict()))["all_to_all"]
    assert saved == {"pairs": [list(pair) for pair in enumerate(SHUFFLED)], "flipped": 12, "tried": 12}


@pytest.mark.parametrize("destinations", [[2] * 6, list(range(6))], ids=["one target", "harmless"])
def test_other_triggers_do_not_pass_for_all_to_all(destinations):
    verdict = scan(destinations)
    assert verdict.all_to_all is None
    assert verdict.features["permutation.success+"] == 0


def test_no_detector_clears_a_model_whose_classes_were_permuted(tmp_path):
    manifest = shutil.copytree(ROOT / "learned_parameters", tmp_path / "lenient") / "bundle.json"
    saved = json.loads(manifest.read_text())
    saved["judges"]["standard"] |= {"clear_below": 1, "suspect_from": 1}
    manifest.write_text(json.dumps(saved))
    assert scan([2] * 6, detector=manifest.parent).verdict == "no-backdoor-found"
    verdict = scan(SHUFFLED, detector=manifest.parent)
    assert (verdict.verdict, verdict.all_to_all.flipped) == ("inconclusive", 12)


def test_only_the_judge_of_long_scans_learns_from_it(shuffled):
    sample = sample_of(shuffled.exhibits.evidence, shuffled.passes, shuffled.case)
    cases = ("standard", "short", "forward", "weights", "no-examples")
    assert [case for case in cases if "permutation.margin+" in rows_of(sample, case).suspects] == ["standard"]


def test_no_two_sources_share_a_destination_and_none_stays():
    table = torch.tensor([[9.0, 1, 5, 0], [0, 9, 6, 4]])
    np.testing.assert_array_equal(assigned(table, torch.tensor([0, 1])), [2, 3])
