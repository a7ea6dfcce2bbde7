import copy

import pytest
import torch
from support import noise
from torch import nn

from trojanscan.signals.families import FAMILIES
from trojanscan.signals.folding import speed_up
from trojanscan.signals.probe import RESNET50_WORK, Probe

IMAGES = noise(6, 3, 12, 16)


def network():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(560, 3))
    net(IMAGES)
    return net.eval().requires_grad_(False)


@pytest.mark.parametrize(
    "form",
    [copy.deepcopy, torch.jit.script, lambda net: torch.jit.trace(net, IMAGES)],
    ids=["eager", "script", "trace"],
)
def test_activations_are_read_before_an_in_place_relu(form):
    net = network()
    del net[1]
    probe = Probe(form(net), IMAGES[:2])
    logits, means = probe.activity(IMAGES, [torch.tensor([1, 3]), torch.arange(3)])
    assert torch.allclose(means, torch.cat([net[0](IMAGES).mean((2, 3))[:, 1::2], net(IMAGES)], 1), atol=1e-5)
    assert torch.allclose(logits, net(IMAGES), atol=1e-5)


def test_batch_norms_are_folded_without_changing_the_logits():
    speed_up(folded := network(), IMAGES)
    assert isinstance(folded[1], nn.Identity)
    assert torch.allclose(folded(IMAGES), network()(IMAGES), atol=1e-5)


def test_a_fold_that_would_change_the_logits_is_undone():
    class Branching(nn.Sequential):
        def forward(self, x):
            maps = self[0](x)
            return self[4](self[3](self[1](maps) + maps))

    before = Branching(*network())(IMAGES)
    speed_up(net := Branching(*network()), IMAGES)
    assert torch.allclose(net(IMAGES), before, atol=1e-5)


def test_running_out_of_memory_halves_the_batch():
    def scarce(_, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError

    (net := network()).register_forward_pre_hook(scarce)
    probe = Probe(net, IMAGES[:2])
    logits, slopes = probe.gradient(IMAGES, lambda logits, _: logits[:, 0])
    images = IMAGES.clone().requires_grad_()
    assert probe.batch <= 3
    assert torch.allclose(logits, network()(IMAGES), atol=1e-5)
    assert torch.allclose(slopes, torch.autograd.grad(network()(images)[:, 0].sum(), images)[0], atol=1e-5)


@pytest.mark.parametrize(("smaller", "passes"), [(0.5, 1500), (5, 1500), (7, 6000), (36, 9000), (1000, 12_000)])
def test_the_budget_follows_from_the_models_size(smaller, passes):
    probe = Probe(network(), IMAGES[:2])
    probe.work = RESNET50_WORK / smaller
    assert probe.budget(1500, 12_000) == pytest.approx(passes, abs=1)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 20, 90), (3, 4, 4)])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_improves_along_a_slope_and_keeps_pixels_valid(name, shape):
    family, images = FAMILIES[name](shape), noise(8, 1, *shape)
    random = torch.Generator().manual_seed(0)
    rows = family.random(8, lambda *size: torch.rand(size, generator=random))
    before = family.paint(rows, images).mean()
    for step in range(6):
        (slope,) = torch.autograd.grad(family.paint(rows.requires_grad_(), images).mean(), rows)
        rows = family.improve(rows.detach(), slope, slope.abs() + 1e-12, step)
    painted = family.paint(rows, images)
    assert painted.mean() > before
    assert painted.min() >= -1e-6 and painted.max() <= 1 + 1e-6
