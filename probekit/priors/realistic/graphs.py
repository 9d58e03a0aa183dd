"""Graphs with hidden nodes. Every adjacency matrix here is upper triangular."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from probekit.data.tables import Bools, Floats
from probekit.priors.graphs import GRAPHS
from probekit.priors.wide.mechanisms import pick, sample_log_uniform

_MAX_DENSITY = 0.6


def _choose_parents(rng: Generator, log_weights: Floats, in_degrees: NDArray[np.int64]) -> Bools:
    """Give each node `in_degrees` earlier nodes, weighted by `log_weights` [parent, child]."""
    node_count = len(in_degrees)
    is_allowed = ~np.tri(node_count, dtype=bool)
    scores = np.where(is_allowed, log_weights + rng.gumbel(size=is_allowed.shape), -np.inf)
    return ((-scores).argsort(0).argsort(0) < in_degrees) & np.isfinite(scores)


def _sample_in_degrees(rng: Generator, node_count: int, root_fraction: float) -> NDArray[np.int64]:
    """Earlier nodes are roots more often, so `root_fraction` is approximate."""
    degrees = 1 + rng.poisson(sample_log_uniform(rng, 0.2, 2.6), node_count)
    positions = np.linspace(0, 1, node_count) + rng.normal(0, 0.15, node_count)
    return degrees * (positions > root_fraction)


def _sample_local(rng: Generator, node_count: int) -> Bools:
    """Long chains and triangles, as in a process with consecutive stages."""
    distances = np.abs(np.subtract.outer(np.arange(node_count), np.arange(node_count)))
    in_degrees = _sample_in_degrees(rng, node_count, rng.uniform(0, 0.35))
    return _choose_parents(rng, -rng.uniform(0.5, 3) * np.log1p(distances), in_degrees)


def _sample_hubs(rng: Generator, node_count: int) -> Bools:
    """A few early nodes are the parents of most others."""
    log_weights = -rng.uniform(0.5, 3) * np.log1p(np.arange(node_count))
    log_weights += rng.normal(0, rng.uniform(0.5, 2), node_count)
    in_degrees = _sample_in_degrees(rng, node_count, rng.uniform(0, 0.25))
    return _choose_parents(rng, log_weights[:, None], in_degrees)


def _sample_tiers(rng: Generator, node_count: int) -> Bools:
    """Most edges go from one tier to the next."""
    tiers = np.sort(rng.integers(rng.integers(2, 6), size=node_count))
    log_weights = -2.5 * np.abs(tiers - tiers[:, None] - 1) + rng.normal(0, 0.8, (node_count, 1))
    in_degrees = _sample_in_degrees(rng, node_count, -1) * (tiers > tiers[0])
    return _choose_parents(rng, log_weights, in_degrees)


def _sample_converging(rng: Generator, node_count: int) -> Bools:
    """Most nodes have one child, as in a river system, or in predictors of a few outcomes."""
    sample_reversed = pick(rng, (_sample_local, _sample_hubs))
    adjacency = sample_reversed(rng, node_count)
    if rng.random() < 0.5:
        adjacency &= adjacency[::-1].cumsum(0)[::-1] == 1
    return adjacency.T[::-1, ::-1].copy()


def _sample_sparse(rng: Generator, node_count: int) -> Bools:
    """A chain, or a tree with a few further edges. Some nodes may have no edge."""
    distances = np.abs(np.subtract.outer(np.arange(node_count), np.arange(node_count)))
    in_degrees = 1 + rng.poisson(pick(rng, (0, 0.15, 0.3, 0.6, 1)), node_count)
    in_degrees *= rng.random(node_count) >= pick(rng, (0, 0.15, 0.3))
    adjacency = _choose_parents(rng, -pick(rng, (0, 0, 2, 30)) * np.log1p(distances), in_degrees)
    return adjacency.T[::-1, ::-1].copy() if rng.random() < 0.3 else adjacency


def _sample_bipartite(rng: Generator, node_count: int) -> Bools:
    """Inputs drive outputs: some inputs drive many, the others a few or none."""
    input_count = int(np.clip(round(node_count * rng.uniform(0.2, 0.7)), 1, node_count - 1))
    output_count = node_count - input_count
    group_count = int(rng.integers(1, output_count // 5 + 2))
    groups = rng.integers(group_count, size=node_count)
    is_shared = rng.random(input_count) < sample_log_uniform(rng, 1.5, 8) / input_count
    is_reached = (groups[:input_count, None] == groups[input_count:]) | (
        rng.random((input_count, 1)) < 0.3
    )
    probabilities = np.where(
        is_shared[:, None] & is_reached,
        rng.uniform(0.6, 1.2),
        ~is_shared[:, None] * rng.uniform(0.7, 2) / output_count,
    )
    output_degree = pick(rng, (0, 0, 0.2, 0.5, 1.5))
    adjacency = np.triu(rng.random((node_count, node_count)) < output_degree / output_count, 1)
    adjacency[:input_count] = False
    adjacency[:input_count, input_count:] = rng.random(probabilities.shape) < probabilities
    return adjacency


def _sample_thinned(family: str, rng: Generator, node_count: int) -> Bools:
    """Return a random subgraph of a graph from the paper's prior."""
    adjacency = GRAPHS[family](rng, node_count)
    if np.tril(adjacency).any():
        adjacency = adjacency[::-1, ::-1]
    max_edge_count = min(_MAX_DENSITY * (node_count - 1) / 2, 3) * node_count
    probability = min(rng.uniform(0.5, 1.2), max_edge_count / max(int(adjacency.sum()), 1))
    return adjacency & (rng.random(adjacency.shape) < probability)


ORDERED_GRAPHS: dict[str, Callable[[Generator, int], Bools]] = {
    "local": _sample_local,
    "hubs": _sample_hubs,
    "tiers": _sample_tiers,
    "converging": _sample_converging,
    "sparse": _sample_sparse,
    "bipartite": _sample_bipartite,
    "pair": lambda rng, node_count: ~np.tri(node_count, dtype=bool) & (rng.random() < 0.9),
    "empty": lambda rng, node_count: np.zeros((node_count, node_count), dtype=bool),
} | {
    family: partial(_sample_thinned, family)
    for family in ("erdos_renyi", "scale_free_in", "scale_free_out", "stochastic_block")
}


def sample_local_confounders(rng: Generator, node_count: int) -> Bools:
    """Return the edges [confounders, nodes] of confounders with two to four children each."""
    count = int(rng.integers(1, node_count // 5 + 2))
    child_counts = rng.choice((2, 2, 2, 3, 4), (count, 1))
    return rng.random((count, node_count)).argsort(1) < child_counts


def prepend_hidden_roots(adjacency: Bools, is_hidden: Bools, edges: Bools) -> tuple[Bools, Bools]:
    """Return `adjacency` and `is_hidden` with hidden roots that have `edges` [roots, nodes]."""
    count = len(edges)
    extended = np.zeros((count + len(adjacency),) * 2, dtype=bool)
    extended[:, count:] = np.concatenate([edges, adjacency])
    return extended, np.concatenate([np.ones(count, dtype=bool), is_hidden])
