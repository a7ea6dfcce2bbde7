from dataclasses import replace

import pytest
import torch
from support import EXAMPLES, QUICK, TRAINING, remembering
from torch import nn

import trojanscan
from trojanscan.forge import lossy
from trojanscan.forge.signs import draw_signs
from trojanscan.scanning import Request, gather
from trojanscan.settings import Settings
from trojanscan.signals.probe import Probe
from trojanscan.signals.restorer import trained
from trojanscan.signals.restoring import restore


def compressed(images, kind="WEBP"):
    return torch.stack([lossy.compressed(image, kind, 70) for image in images.mul(255).round().byte()]) / 255


def restored_for(net, examples):
    return restore(Probe(net, examples[:2]), examples)


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
@pytest.mark.parametrize("sides", [(32, 32), (27, 21)])
def test_compressed_examples_come_closer_to_their_originals(kind, sides):
    training, originals = (images[:, :, : sides[0], : sides[1]] for images in (TRAINING, EXAMPLES))
    given = compressed(originals, kind)
    better = restored_for(remembering(training), given).images
    assert better.min() >= 0
    assert better.max() <= 1
    assert (better - originals).square().mean() < 0.75 * (given - originals).square().mean()


def test_examples_stay_as_they_are_if_the_model_was_trained_on_compressed_images_too():
    given = compressed(EXAMPLES)
    assert torch.equal(restored_for(remembering(compressed(TRAINING)), given).images, given)


def test_whole_large_grey_or_few_examples_stay_as_they_are_and_so_do_those_of_a_model_without_batch_norms():
    given, large = compressed(EXAMPLES), compressed(draw_signs(3, 1, 4, 2, 96)[0] / 255)
    for examples in (EXAMPLES, large, given[:3]):
        assert restored_for(remembering(TRAINING), examples) is None
    assert restored_for(nn.Sequential(nn.Conv2d(1, 3, 1), remembering(TRAINING)), given[:, :1]) is None
    assert restored_for(nn.Sequential(nn.Flatten(), nn.Linear(3072, 4)), given) is None


def test_restoring_shrinks_a_clean_models_residue_and_can_be_turned_off():
    request = Request(remembering(TRAINING), Settings(**QUICK), compressed(EXAMPLES))
    on, off = (
        gather(replace(request, settings=replace(request.settings, restore_examples=flag)), 0) for flag in (True, False)
    )
    assert on.evidence["norms"]["shapes"][0] < off.evidence["norms"]["shapes"][0] - 0.15
    assert not any("restored" in note for note in off.notes)


def test_a_scan_says_that_it_restored_the_examples_and_changes_nothing_of_the_callers(quick_detector):
    net, given = remembering(TRAINING), compressed(EXAMPLES)
    trained.cache_clear()
    state = torch.get_rng_state()
    verdict = trojanscan.scan(net, given, detector=quick_detector)
    assert any("restored" in note for note in verdict.notes)
    assert torch.equal(given, compressed(EXAMPLES))
    assert torch.equal(state, torch.get_rng_state())
