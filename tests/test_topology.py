import networkx as nx
import numpy as np
import pytest
from persim import bottleneck
from ripser import ripser
from scipy.spatial.distance import cdist

from trojanscan.signals import graph, homology, logit_statistics
from trojanscan.signals.summary import mean_and_outliers

ACTIVITY = np.random.default_rng(0).normal(size=(6, 70))
CORRELATIONS = homology.correlate(ACTIVITY, "pearson")


def test_correlations_match_numpy_and_dcor():
    import dcor  # slow, so only the process that runs this test should pay for it

    assert np.allclose(CORRELATIONS, np.corrcoef(ACTIVITY.T), atol=1e-5)
    expected = [dcor.distance_correlation(ACTIVITY[:, 0], ACTIVITY[:, i]) for i in range(10)]
    assert np.allclose(homology.correlate(ACTIVITY, "distance")[0, :10], expected, atol=1e-4)


def test_constant_neurons_are_told_from_varying_ones():
    assert homology.varying(np.array([[0, 5, 1, 1e-9], [0, 5, 2, 3e-9]])).tolist() == [False, False, True, True]


def test_a_circle_has_one_cycle_through_all_its_points():
    angles = np.arange(12) * np.pi / 6
    points = np.stack([np.cos(angles), np.sin(angles)], 1)
    found = homology.diagram(cdist(points, points).astype(np.float32), 100)
    assert np.allclose(found.h1, [[2 * np.sin(np.pi / 12), 3**0.5]], atol=1e-5)
    assert found.cycles[0].tolist() == list(range(12))
    assert len(found.h0) == 11
    assert found.bound == 0


def test_h0_is_the_spanning_tree_and_ripsers_finite_bars():
    deaths = homology.diagram(1 - CORRELATIONS, 20).h0[:, 1]
    tree = nx.minimum_spanning_tree(nx.from_numpy_array(1 - CORRELATIONS))
    assert np.allclose(deaths, sorted(weight for _, _, weight in tree.edges(data="weight")))
    assert np.allclose(deaths, ripser(1 - CORRELATIONS, maxdim=0, distance_matrix=True)["dgms"][0][:-1, 1])


@pytest.mark.parametrize("kind", ["pearson", "distance"])
def test_landmarks_stay_within_their_bound(kind):
    distances = 1 - homology.correlate(np.random.default_rng(1).normal(size=(4, 150)), kind)
    exact, rough = homology.diagram(distances, 150), homology.diagram(distances, 60)
    assert 0 < bottleneck(exact.h1, rough.h1) <= rough.bound < 1


def test_the_six_statistics():
    assert homology.statistics(np.array([[0, 1], [0, 2], [2, 8.0]])) == pytest.approx([3, 3, 6.5 / 3, 1, 6, 3])


@pytest.mark.parametrize("neurons", [70, 450])
def test_graph_statistics_match_networkx(neurons):
    correlations = homology.correlate(np.random.default_rng(2).normal(size=(6, neurons)), "pearson")
    depths, edges = np.arange(neurons) % 5 / 4, graph.strongest_edges(correlations, 0.1)
    net = nx.from_numpy_array(edges * correlations)
    nx.set_node_attributes(net, dict(enumerate(depths)), "depth")
    degrees, local = [degree for _, degree in net.degree], list(nx.clustering(net).values())
    spectrum = np.sort(np.abs(np.linalg.eigvalsh(nx.to_numpy_array(net, weight=None))))
    shares = [row[row > 0] / row.sum() for row in edges * correlations]
    diversity = [-(p * np.log(p)).sum() / np.log(len(p)) if len(p) > 1 else 0 for p in shares]
    expected = [
        nx.degree_assortativity_coefficient(net),
        nx.numeric_assortativity_coefficient(net, "depth"),
        np.mean([abs(depths[a] - depths[b]) for a, b in net.edges]),
        nx.transitivity(net),
        spectrum[-1] - spectrum[-2],
        *(summary(values) for values in (degrees, local, diversity) for summary in (np.mean, np.std)),
    ]
    assert nx.density(net) == pytest.approx(0.1, abs=0.001)
    assert graph.statistics(correlations, depths, 0.1) == pytest.approx(expected, abs=2e-3)


def test_an_outlier_against_the_correlation_beats_a_larger_one_along_it():
    line = np.linspace(-3, 3, 30)
    vectors = np.vstack([np.stack([line, line], 1), [1.5, -1.5]])
    assert np.allclose(mean_and_outliers(vectors)[:2], [vectors.mean(0), [1.5, -1.5]])


def test_logit_statistics_ignore_class_order_image_order_and_scale():
    rng = np.random.default_rng(3)
    logits, clean, order = rng.normal(size=(3, 4, 5, 6)), rng.normal(size=(3, 6)), rng.permutation(6)
    changed = logit_statistics.features(7 * logits[::-1, ..., order] + 2, 7 * clean[::-1, order] + 2)
    assert changed.model == pytest.approx(logit_statistics.features(logits, clean).model)
