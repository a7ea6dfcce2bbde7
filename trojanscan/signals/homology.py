"""Correlations between neurons, and the persistent homology of one minus them."""

from dataclasses import dataclass

import numpy as np

STATISTICS = ("betti", "mean_persistence", "mean_midlife", "median_midlife", "max_persistence", "top5_persistence")
# Correlations are computed in float32, and a bar shorter than this is rounding.
SHORTEST_BAR = 1e-5


@dataclass(frozen=True)
class Diagram:
    """Finite (birth, death) bars. The H1 bars lie within `bound` of the exact ones, in bottleneck distance.

    `cycles` holds the neurons of each of the most persistent H1 cycles, the most persistent first.
    """

    h0: np.ndarray
    h1: np.ndarray
    bound: float
    cycles: list[np.ndarray]


def varying(activity: np.ndarray) -> np.ndarray:
    """Which columns of (sample, neuron) change by more than rounding."""
    return np.ptp(activity, axis=0) > 1e-5 * np.abs(activity).max(0)


def correlate(activity: np.ndarray, kind: str) -> np.ndarray:
    """Pearson or distance correlation between the columns of (sample, neuron), none of them constant."""
    vectors = (activity - activity.mean(0, dtype=np.float64)).T
    if kind == "distance":
        gaps = np.abs(vectors[:, :, None] - vectors[:, None, :])
        gaps = gaps - gaps.mean(1, keepdims=True) - gaps.mean(2, keepdims=True) + gaps.mean((1, 2), keepdims=True)
        vectors = gaps.reshape(len(gaps), -1)
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    matrix = vectors @ vectors.T
    if kind == "distance":
        np.sqrt(matrix.clip(0, 1, out=matrix), out=matrix)
    np.fill_diagonal(matrix, 1)
    return matrix.clip(-1, 1, out=matrix)


def spanning_tree(distances: np.ndarray) -> np.ndarray:
    """The edge lengths of the minimum spanning tree, which are the deaths in H0."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    return linkage(squareform(distances, checks=False), "single")[:, 2]


def _landmarks(distances: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Farthest-point landmarks, and a bound on the error that they cause.

    The usual bound of twice the covering radius needs the triangle inequality, which one minus a correlation lacks.
    This one needs none: it is the most that any distance changes when both ends move to their nearest landmarks.
    """
    if count >= len(distances):
        return np.arange(len(distances)), 0.0
    chosen, gap = [0], distances[0].copy()
    while len(chosen) < count and gap.max() > 0:
        chosen.append(int(gap.argmax()))
        np.minimum(gap, distances[chosen[-1]], out=gap)
    landmarks = np.array(chosen)
    nearest = landmarks[distances[landmarks].argmin(0)]
    return landmarks, float(np.abs(distances[nearest].take(nearest, axis=1) - distances).max())


def _cycle(distances: np.ndarray, birth: float) -> np.ndarray:
    """The shortest loop closed by the edge that gave birth to a bar."""
    from scipy.sparse.csgraph import breadth_first_order

    start, end = np.unravel_index(np.abs(distances - birth).argmin(), distances.shape)
    earlier = distances <= birth
    earlier[start, end] = earlier[end, start] = False
    parents = breadth_first_order(earlier, start, directed=False)[1]
    loop = [end]
    while parents[loop[-1]] >= 0:
        loop.append(parents[loop[-1]])
    return np.unique([start, *loop])


def diagram(distances: np.ndarray, landmarks: int, cycles: int = 3) -> Diagram:
    """Vietoris-Rips H0, exactly and without its infinite bar, and H1 on at most `landmarks` points."""
    from ripser import ripser

    deaths = spanning_tree(distances)
    deaths = deaths[deaths > SHORTEST_BAR]
    chosen, bound = _landmarks(distances, landmarks)
    among = distances[np.ix_(chosen, chosen)]
    bars = ripser(among, maxdim=1, distance_matrix=True)["dgms"][1]
    bars = bars[np.argsort(bars[:, 0] - bars[:, 1], kind="stable")]
    bars = bars[bars[:, 1] - bars[:, 0] > SHORTEST_BAR]
    loops = [chosen[_cycle(among, birth)] for birth in bars[:cycles, 0]]
    return Diagram(np.stack([np.zeros_like(deaths), deaths], 1), bars, bound, loops)


def statistics(bars: np.ndarray) -> list[float]:
    """ANTIDOTE's six numbers, in the order of STATISTICS. A diagram with no bar has no persistence."""
    if not len(bars):
        return [0.0] * len(STATISTICS)
    life, midlife = np.sort(bars[:, 1] - bars[:, 0]), bars.mean(1)
    return [len(bars), life.mean(), midlife.mean(), float(np.median(midlife)), life[-1], life[-5:].mean()]
