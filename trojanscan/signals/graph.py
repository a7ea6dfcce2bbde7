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


def _assortativity(starts: np.ndarray, ends: np.ndarray, values: np.ndarray) -> float:
    """The Pearson correlation of a value between the two ends of an edge. Each edge is listed both ways."""
    centred = values - values[starts].mean()
    here = centred[starts]
    return float(here @ centred[ends] / variance) if (variance := here @ here) > 1e-9 else 0.0


def _spectral_gap(edges: np.ndarray, ends: np.ndarray, degree: np.ndarray) -> float:
    if len(edges) <= LARGEST_DENSE_SPECTRUM:
        values = np.linalg.eigvalsh(edges.astype(np.float32))
    else:
        from scipy.sparse import csr_array
        from scipy.sparse.linalg import eigsh

        adjacency = csr_array((np.ones(len(ends)), ends, np.append(0, degree.cumsum())), edges.shape)
        values = eigsh(adjacency, 2, v0=np.linspace(1, 2, len(edges)), tol=1e-4, return_eigenvectors=False)
    second, first = np.sort(np.abs(values))[-2:]
    return float(first - second)


def _closed_triples(edges: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Twice the triangles at each vertex. Neighbours as bits make this several times faster than a matrix product."""
    words = np.packbits(np.pad(edges, ((0, 0), (0, -len(edges) % 64))), axis=1).view(np.uint64)
    starts, ends = starts[once := starts < ends], ends[once]
    shared = np.zeros(len(starts), np.uint16)
    for word in np.ascontiguousarray(words.T):
        shared += np.bitwise_count(word.take(starts) & word.take(ends))
    return np.bincount(starts, shared, len(edges)) + np.bincount(ends, shared, len(edges))


def statistics(correlations: np.ndarray, depths: np.ndarray, share: float) -> list[float]:
    """The numbers named in STATISTICS. `depths` places each neuron's layer between 0 and 1."""
    edges = strongest_edges(correlations, share)
    starts, ends = np.divmod(places := np.flatnonzero(edges), len(edges))
    degree = np.bincount(starts, minlength=len(edges))
    closed, triples = _closed_triples(edges, starts, ends), degree * (degree - 1)
    local = closed / np.maximum(triples, 1)
    weights = np.abs(correlations.take(places)) + 1e-12
    shares = weights / np.bincount(starts, weights, len(edges))[starts]
    diversity = -np.bincount(starts, shares * np.log(shares), len(edges)) / np.log(np.maximum(degree, 2))
    return [
        _assortativity(starts, ends, degree),
        _assortativity(starts, ends, depths),
        np.abs(depths[starts] - depths[ends]).mean(),
        closed.sum() / max(triples.sum(), 1),
        _spectral_gap(edges, ends, degree),
        *(float(summary(values)) for values in (degree, local, diversity) for summary in (np.mean, np.std)),
    ]
