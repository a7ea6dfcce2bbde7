"""ANTIDOTE's statistics of the graph of the strongest correlations."""

import numpy as np

STATISTICS = (
    "degree_assortativity",
    "layer_assortativity",
    "layer_distance",
    "transitivity",
    "spectral_gap",
    "degree_mean",
    "degree_deviation",
    "local_transitivity_mean",
    "local_transitivity_deviation",
    "diversity_mean",
    "diversity_deviation",
)
LARGEST_DENSE_SPECTRUM = 400


def strongest_edges(correlations: np.ndarray, share: float) -> np.ndarray:
    """The adjacency matrix of that share of the pairs with the highest correlation."""
    strengths = correlations[np.tri(len(correlations), k=-1, dtype=bool)]
    weakest = len(strengths) - max(1, round(share * len(strengths)))
    edges = correlations >= np.partition(strengths, weakest)[weakest]
    np.fill_diagonal(edges, False)
    return edges


def _assortativity(adjacency: np.ndarray, values: np.ndarray) -> float:
    """The Pearson correlation of a value between the two ends of an edge."""
    degree = adjacency.sum(1, dtype=np.float64)
    centred = values - degree @ values / degree.sum()
    variance = degree @ centred**2
    return float(centred @ (adjacency @ centred.astype(np.float32)) / variance) if variance > 1e-9 else 0.0


def _spectral_gap(adjacency: np.ndarray) -> float:
    if len(adjacency) <= LARGEST_DENSE_SPECTRUM:
        values = np.linalg.eigvalsh(adjacency)
    else:
        from scipy.sparse.linalg import eigsh

        values = eigsh(adjacency, 2, v0=np.linspace(1, 2, len(adjacency)), tol=1e-4, return_eigenvectors=False)
    second, first = np.sort(np.abs(values))[-2:]
    return float(first - second)


def statistics(correlations: np.ndarray, depths: np.ndarray, share: float) -> list[float]:
    """The numbers named in STATISTICS. `depths` places each neuron's layer between 0 and 1."""
    edges = strongest_edges(correlations, share)
    adjacency = edges.astype(np.float32)
    degree = adjacency.sum(1, dtype=np.float64)
    closed, triples = ((adjacency @ adjacency) * adjacency).sum(1, dtype=np.float64), degree * (degree - 1)
    local = closed / np.maximum(triples, 1)
    starts, ends = np.nonzero(edges)
    weights = np.abs(correlations[starts, ends]) + 1e-12
    shares = weights / np.bincount(starts, weights, len(edges))[starts]
    diversity = -np.bincount(starts, shares * np.log(shares), len(edges)) / np.log(np.maximum(degree, 2))
    return [
        _assortativity(adjacency, degree),
        _assortativity(adjacency, depths),
        np.abs(depths[starts] - depths[ends]).mean(),
        closed.sum() / max(triples.sum(), 1),
        _spectral_gap(adjacency),
        *(summary(values) for values in (degree, local, diversity) for summary in (np.mean, np.std)),
    ]
