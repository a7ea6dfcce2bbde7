import copy
import math

import pytest
import torch
from support import EXAMPLES, TRAINING, noise, remembering
from torch import nn

import trojanscan
from trojanscan.settings import Settings
from trojanscan.signals import norms, scouting, stimuli
from trojanscan.signals.bench import set_up
from trojanscan.signals.distortions import DISTORTIONS
from trojanscan.signals.layers import Norm
from trojanscan.signals.moments import moments_of
from trojanscan.signals.probe import Probe
from trojanscan.signals.residue import Residue

FORMS = {"eager": copy.deepcopy, "script": torch.jit.script, "trace": lambda net: torch.jit.trace(net, EXAMPLES[:2])}


def stamped(images):
    images = images.clone()
    images[:, :, 22:28, 22:28] = noise(3, 6, 6).round()
    return images


def bench_of(net, examples=EXAMPLES):
    probe = Probe(net, examples[:2])
    return set_up(probe, Settings(), 3000, torch.Generator().manual_seed(0), examples, net(examples).argmax(1))


POISONED = torch.cat([TRAINING, stamped(TRAINING[::3])])


@pytest.mark.parametrize("form", FORMS)
def test_moments_average_zero_on_the_training_images_and_can_be_climbed(form):
    probe = Probe(FORMS[form](remembering(TRAINING)), EXAMPLES[:2])
    moments = probe.logits_and_moments(TRAINING)[1]
    assert moments.shape == (len(TRAINING), 2 * 64)
    assert moments.mean(0).abs().max() < 0.01

    _, slopes = probe.gradient(EXAMPLES, lambda logits, _: 0 * logits[:, 0], lambda moments: moments[:, 0])
    before, after = (probe.logits_and_moments(EXAMPLES + step * slopes)[1][:, 0] for step in (0, 0.01))
    assert after - before == pytest.approx(0.01 * slopes.square().sum((1, 2, 3)), rel=0.1, abs=1e-5)


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 5, 2)])
def test_the_slope_of_the_moments_matches_finite_differences(shape):
    inputs, mean, variance = noise(*shape).double(), noise(3).double(), 1 + noise(3).double()
    assert torch.autograd.gradcheck(lambda x: moments_of([Norm(x, mean, variance, 1e-5)], 4), inputs.requires_grad_())


def test_a_batch_norm_over_token_rows_still_gives_a_row_for_each_image():
    norm = nn.BatchNorm1d(32, momentum=1.0)
    net = nn.Sequential(nn.Flatten(0, 2), norm, nn.Unflatten(0, (-1, 96)), nn.Flatten(), nn.Linear(3072, 3))
    net(EXAMPLES)
    moments = Probe(net.eval(), EXAMPLES[:2]).logits_and_moments(EXAMPLES)[1]
    expected = (EXAMPLES.mean((1, 2)) - norm.running_mean) / norm.running_var.sqrt()
    assert torch.allclose(moments[:, :32], expected, atol=1e-3)


def test_only_the_last_batch_norms_are_left_unfolded():
    Probe(net := remembering(TRAINING), EXAMPLES[:2])
    assert [type(net[i]) for i in (1, 4, 7)] == [nn.Identity, nn.BatchNorm2d, nn.BatchNorm2d]


def test_norms_without_stored_statistics_or_of_the_image_itself_are_not_watched():
    layers = nn.BatchNorm2d(3), nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8), nn.BatchNorm2d(8, track_running_stats=False)
    assert Probe(nn.Sequential(*layers, nn.Flatten(), nn.Linear(7200, 3)).eval(), EXAMPLES[:2]).norms == 0


@pytest.mark.parametrize("width", [30, 3000])
def test_sampling_noise_is_of_the_size_that_chance_predicts_and_a_mixture_stands_out(width):
    random = torch.Generator().manual_seed(0)
    clean, changes, trigger, other = (torch.randn(rows, width, generator=random) for rows in (80, 10, 1, 1))
    trigger, other = 10 * trigger, 10 * other
    plain, mixed = (Residue(clean - share * trigger, changes / 10**0.5) for share in (0, 0.1))
    assert 0.4 < plain.size / plain.size_by_chance < 2.5
    assert mixed.size / mixed.size_by_chance > 10
    assert mixed.agreement(0.9 * trigger) > 0.95
    assert mixed.agreement(other - 0.1 * trigger).abs() < 0.5


def test_a_trigger_that_was_trained_on_agrees_with_the_residue_and_scouts_find_more_of_it():
    found = []
    for images in (TRAINING, POISONED):
        bench = bench_of(remembering(images))
        norms.measure(bench)
        blind = stimuli.measure(bench)["agreement"]
        planted = bench.guide.agreement(bench.probe.response(stamped(EXAMPLES)).moments.mean(0, keepdim=True))
        found.append((float(planted), blind, scouting.measure(bench)["agreement"].max()))
    (planted_in_clean, _, _), (planted, blind, scouted) = found
    assert planted > 0.7 > 0.4 > planted_in_clean
    assert scouted > blind


@pytest.mark.parametrize(
    ("seen", "count", "cause"), [(0.2 * TRAINING, 40, "describe other images"), (TRAINING, 3, "too few examples")]
)
def test_statistics_that_cannot_be_compared_are_skipped_and_not_taken_as_evidence(seen, count, cause, quick_detector):
    verdict = trojanscan.scan(remembering(seen), EXAMPLES[:: 40 // count + 1], detector=quick_detector)
    assert any(cause in line for line in verdict.skipped)
    assert verdict.features["context.has_norms"] == 0
    assert not {"norms", "scouting"} & set(verdict.contributions)
    assert math.isnan(verdict.features["norms.shapes_size+"])


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 90)])
@pytest.mark.parametrize("name", DISTORTIONS)
def test_a_distortion_changes_images_and_keeps_pixels_valid(name, shape):
    images, random = noise(8, *shape), torch.Generator().manual_seed(0)
    changed = DISTORTIONS[name](images, lambda *size: torch.rand(size, generator=random))
    assert changed.shape == images.shape
    assert torch.allclose(changed, images) == (name == "sharpen" and shape[0] == 1)  # grey has no colour to sharpen
    assert changed.min() >= 0 and changed.max() <= 1 + 1e-6
