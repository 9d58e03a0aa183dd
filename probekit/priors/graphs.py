"""Random DAG families. Each draws its own parameters and returns an adjacency matrix."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools

EDGES_PER_NODE = (1, 2, 3)
MAX_EDGE_PROBABILITY = 0.99


def _sample_erdos_renyi(rng: Generator, node_count: int) -> Bools:
    probability = min(2 * rng.choice(EDGES_PER_NODE) / (node_count - 1), MAX_EDGE_PROBABILITY)
    return np.triu(rng.random((node_count, node_count)) < probability, 1)


def _sample_scale_free_in(rng: Generator, node_count: int) -> Bools:
    """Preferential attachment: new nodes point to earlier ones with many parents."""
    edges_per_node, power = rng.choice(EDGES_PER_NODE), rng.choice((0.7, 1.0, 1.2, 1.5))
    adjacency = np.zeros((node_count, node_count), dtype=bool)
    for node in range(1, node_count):
        weights = adjacency[:, :node].sum(0) ** power + 1
        # Weighted sampling without replacement (Efraimidis-Spirakis).
        adjacency[node, np.argsort(rng.exponential(1 / weights))[:edges_per_node]] = True
    return adjacency


def _sample_scale_free_out(rng: Generator, node_count: int) -> Bools:
    return _sample_scale_free_in(rng, node_count).T


def _sample_watts_strogatz(rng: Generator, node_count: int) -> Bools:
    """A periodic lattice in which each end of each edge may move to a random node."""
    dimension, radius, rewiring_probability = (
        rng.choice((2, 3)),
        rng.choice((1, 2)),
        rng.choice((0.2, 0.4)),
    )
    side = next(side for side in range(1, node_count + 1) if side**dimension >= node_count)
    sites = np.indices((side,) * dimension).reshape(dimension, -1).T
    offsets = np.abs(sites[:, None] - sites[None])
    is_connected = (
        np.minimum(offsets, side - offsets).sum(-1) <= radius
    )  # the diagonal prevents self-loops
    for source, target in np.argwhere(np.triu(is_connected, 1)).tolist():
        for _ in range(2):
            if rng.random() < rewiring_probability:
                is_connected[source, target] = is_connected[target, source] = False
                candidates = np.flatnonzero(~is_connected[source])
                target = int(candidates[rng.integers(len(candidates))])
                is_connected[source, target] = is_connected[target, source] = True
            source, target = target, source
    selected_sites = np.sort(rng.choice(len(sites), node_count, replace=False))
    return np.triu(is_connected[np.ix_(selected_sites, selected_sites)], 1)


def _sample_stochastic_block(rng: Generator, node_count: int) -> Bools:
    edges_per_node, block_count = rng.choice(EDGES_PER_NODE), rng.choice((2, 5, 10))
    cuts = np.sort(rng.choice(node_count, min(int(block_count), node_count) - 1, replace=False))
    block = rng.permutation(np.searchsorted(cuts, np.arange(node_count), side="right"))
    affinity = np.triu(np.where(block[:, None] == block[None], 1.0, 0.1), 1)
    probability = min(edges_per_node * node_count / affinity.sum(), MAX_EDGE_PROBABILITY)
    return rng.random((node_count, node_count)) < probability * affinity


def _sample_geometric(rng: Generator, node_count: int) -> Bools:
    radius, points = rng.choice((0.08, 0.1, 0.15)), rng.random((node_count, 2))
    return np.triu(np.linalg.norm(points[:, None] - points[None], axis=-1) < radius, 1)


GRAPHS: dict[str, Callable[[Generator, int], Bools]] = {
    "erdos_renyi": _sample_erdos_renyi,
    "scale_free_in": _sample_scale_free_in,
    "scale_free_out": _sample_scale_free_out,
    "watts_strogatz": _sample_watts_strogatz,
    "stochastic_block": _sample_stochastic_block,
    "geometric": _sample_geometric,
}


def sample_graph(rng: Generator, family: str, node_count: int) -> Bools:
    """Sample a DAG of a family in `GRAPHS`, with its nodes in random order."""
    adjacency = GRAPHS[family](rng, node_count)
    order = rng.permutation(node_count)
    return adjacency[np.ix_(order, order)]
