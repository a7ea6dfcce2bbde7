import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import noise
from torch import nn
from torchvision import models

from trojanscan.signals.head import guessed_head, traced_head
from trojanscan.signals.last_layer import dixon_q, negative_cluster, q_tail


def test_q_is_the_top_gap_over_the_range():
    assert dixon_q(np.array([0.0, 1.0, 4.0, 2.0])) == 0.5
    assert dixon_q(np.array([0.0, 1.0])) is None
    assert dixon_q(np.ones(5)) is None


@given(st.lists(st.integers(-1000, 1000), min_size=3, max_size=30, unique=True), st.floats(0.01, 100), st.randoms())
def test_q_ignores_order_and_positive_scale(values, scale, random):
    q = dixon_q(np.array(values, float))
    random.shuffle(values)
    assert 0 <= q <= 1
    assert dixon_q(scale * np.array(values)) == pytest.approx(q)


def test_tail_matches_the_papers_table_and_the_closed_form_for_three():
    assert q_tail(0.468, 8) == pytest.approx(0.050, abs=1e-3)
    assert q_tail(0.7, 3) == pytest.approx(0.5 - 3 / np.pi * np.arctan((2 * 0.7 - 1) / 3**0.5), abs=1e-3)


@pytest.mark.parametrize("classes", [4, 43, 1000])
def test_tail_matches_simulation(classes):
    simulated = [dixon_q(means) for means in np.random.default_rng(0).normal(size=(5000, classes))]
    assert q_tail(float(np.quantile(simulated, 0.9)), classes) == pytest.approx(0.1, abs=0.015)


def test_a_masked_row_shows_its_cluster_though_its_mean_is_hidden():
    head = np.random.default_rng(0).normal(size=(10, 256))
    head[3, :100] = -0.4
    head[3, 100:] -= head[3].sum() / 156
    assert head.mean(1).argmax() != 3
    assert negative_cluster(head)[3] > 3 * np.delete(negative_cluster(head), 3).max()


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.aux = nn.Linear(8, 5), nn.Linear(48, 8), nn.Linear(8, 5)

    def forward(self, x):
        features = self.body(x.flatten(1)).relu()
        logits = self.head(features)
        return logits + 0 * self.aux(features)


@pytest.mark.parametrize("form", [lambda net: net, torch.jit.script], ids=["eager", "script"])
def test_the_head_is_the_layer_that_moves_the_logits(form):
    net = HeadFirst().eval()
    assert torch.equal(traced_head(form(net), noise(1, 3, 4, 4)).weight, net.head.weight)


def test_squeezenets_head_is_its_convolution():
    torch.manual_seed(0)
    net = models.squeezenet1_1(num_classes=7).eval()
    assert torch.equal(traced_head(net, noise(1, 3, 64, 64)).weight, net.classifier[1].weight)


def test_the_guess_passes_over_auxiliary_heads_and_hidden_layers():
    shapes = {"out.weight": (5, 8), "hidden.weight": (8, 20), "aux_logits.fc.weight": (5, 20)}
    assert guessed_head({name: noise(*shape) for name, shape in shapes.items()})[0] == "out.weight"
