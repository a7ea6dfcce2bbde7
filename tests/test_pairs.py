import numpy as np
import torch
from torch import nn

from trojanscan.settings import Settings
from trojanscan.signals import pairs
from trojanscan.signals.bench import EVERY_SOURCE, set_up
from trojanscan.signals.head import traced_head
from trojanscan.signals.pairs import among_rivals, one_way
from trojanscan.signals.probe import Probe

CLASSES = 6


def bench_of(leanings):
    """Each class lights up its own stripe. A (source, class) in `leanings` also scores on the source's stripe."""
    labels = torch.arange(CLASSES).repeat(5)
    stripes = torch.eye(CLASSES).repeat_interleave(2, 1)[labels, None, :, None]
    images = 0.8 * stripes + 0.2 * torch.rand(len(labels), 3, 12, 12, generator=torch.Generator().manual_seed(0))
    head = nn.Linear(CLASSES, CLASSES, bias=False).requires_grad_(False)
    head.weight.copy_(torch.eye(CLASSES))
    for source, target in leanings:
        head.weight[target, source] = 0.6
    net = nn.Sequential(nn.AdaptiveAvgPool3d((1, CLASSES, 1)), nn.Flatten(), head)
    probe = Probe(net, images[:2], traced_head(net, images[:1]))
    return set_up(probe, Settings(), 3000, torch.Generator().manual_seed(0), images, labels)


def test_a_one_sided_leaning_steers_the_search_and_outscores_two_look_alikes():
    bench = bench_of([(1, 4), (2, 3), (3, 2)])
    found = pairs.features(pairs.measure(bench)).classes
    assert divmod(int(bench.pair_hunch.argmax()), CLASSES) == (1, 4)
    for name in ("pairs.clean_one_way+", "pairs.aligned_one_way+"):
        assert found[name][4] > 2 * np.delete(found[name], 4).max()


def test_a_trigger_takes_the_numbers_of_its_own_pair_unless_it_is_for_every_source():
    found = pairs.features(pairs.measure(bench_of([(1, 4)])))
    planted, reverse, for_all = found.of_pairs(np.array([1, 4, EVERY_SOURCE]), np.array([4, 1, 4]))[
        "pairs.own_clean_one_way+"
    ]
    assert planted == -reverse > 2
    assert np.isnan(for_all)


def test_a_class_is_not_its_own_rival_and_needs_examples_to_be_reversed():
    sources = np.array([0, 2])
    table = among_rivals(np.array([[9.0, 1, 3], [0, 2, 9]]), sources)
    np.testing.assert_allclose(table, [[np.nan, -1, 1], [-1, 1, np.nan]])
    np.testing.assert_allclose(one_way(table, sources), [[np.nan, np.nan, 2], [-2, np.nan, np.nan]])
