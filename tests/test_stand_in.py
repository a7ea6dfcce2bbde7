import pytest
import torch
from support import noise
from torch import nn

from trojanscan.settings import Settings
from trojanscan.signals.bench import set_up
from trojanscan.signals.probe import Probe
from trojanscan.signals.stand_in import FORESEEN, StandIn

RED, GREEN, BLUE = range(3)
LABELS = torch.arange(30) % 3
# Each class is a colour in the middle of a noisy grey picture.
EXAMPLES = 0.3 + 0.2 * noise(30, 3, 32, 32)
EXAMPLES[torch.arange(30), LABELS, 10:22, 10:22] += 0.4


class Colours(nn.Module):
    """Names the colour in the middle, unless a white corner sends the picture to red."""

    def __init__(self, scale=1.0):
        super().__init__()
        self.head = nn.Linear(3, 3, bias=False).requires_grad_(False)
        self.head.weight.copy_(scale * torch.eye(3))

    def forward(self, images):
        planted = 5 * (images[:, :, :4, :4].mean((1, 2, 3)) - 0.8).relu()
        return self.head(images[:, :, 10:22, 10:22].mean((2, 3)) + planted[:, None] * torch.eye(3)[RED])


def stand_in(net, examples=EXAMPLES, labels=LABELS):
    random = torch.Generator().manual_seed(0)
    return StandIn(set_up(Probe(net, examples[:2]), Settings(), 3000, random, examples, labels))


def triggered():
    """Green pictures, and the same under a red sticker and under the planted corner."""
    clean = EXAMPLES[LABELS == GREEN].expand(2, -1, -1, -1, -1)
    painted = clean.clone()
    painted[0, :, :, 11:21, 11:21] = torch.eye(3)[RED].view(3, 1, 1)
    painted[1, :, :, :4, :4] = 1
    return clean, painted


@pytest.mark.parametrize("name", FORESEEN)
def test_the_targets_own_colour_is_foreseen_and_a_planted_trigger_is_not(name):
    net, (clean, painted) = Colours(), triggered()
    assert (net(painted.flatten(0, 1)).argmax(1) == RED).all()
    natural, planted = stand_in(net).foresee(clean, painted, torch.tensor([RED, RED]))[name]
    assert natural > 1
    assert abs(planted) < 0.2
    assert stand_in(net).foresee(clean, painted, torch.tensor([GREEN, GREEN]))[name][0] < -1


def test_what_is_foreseen_does_not_depend_on_the_scale_of_the_logits():
    small, large = (stand_in(Colours(scale)).foresee(*triggered(), torch.tensor([RED, BLUE])) for scale in (0.01, 300))
    assert all(torch.allclose(small[name], large[name], atol=1e-3) for name in FORESEEN)


@pytest.mark.parametrize("shape", [(1, 1, 28, 28), (4, 3, 5, 90), (2, 4, 8, 8)])
def test_blank_or_lone_examples_of_any_shape_foresee_nothing(shape):
    net = nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape[1:]).numel(), 3)).requires_grad_(False)
    examples = torch.full(shape, 0.5)
    found = stand_in(net, examples, net(examples).argmax(1))
    gains = found.foresee(examples[None], noise(1, *shape), torch.tensor([0]))
    assert all(gain.abs() < 1e-3 for gain in gains.values())
