"""Systems with feedback loops, observed at equilibrium."""

import numpy as np
from numpy.random import Generator

from probekit.data.graphs import find_confounded_pairs, reachability
from probekit.data.tables import Bools, Table
from probekit.priors.realistic.distributions import NOISE_NAMES
from probekit.priors.realistic.graphs import ORDERED_GRAPHS, sample_local_confounders
from probekit.priors.wide.mechanisms import NOISES, pick, sample_log_uniform

_MAX_LOOP_GAIN, _TOLERANCE = 0.7, 1e-4


def _close_loops(rng: Generator, adjacency: Bools) -> Bools:
    """Add edges from descendants to ancestors that are not adjacent, so no pair has two edges."""
    is_indirect = np.triu(reachability(adjacency), 1) & ~adjacency
    candidates = rng.permutation(np.argwhere(is_indirect))
    ancestors, descendants = candidates[: rng.integers(1, len(adjacency) // 8 + 2)].T
    cyclic = adjacency.copy()
    cyclic[descendants, ancestors] = True
    return cyclic


def sample_feedback_table(rng: Generator, *, variables: int, rows: int) -> Table:
    """Sample the solution of x = f(x) W + noise, where f is the identity or tanh.

    `adjacency` holds the direct effects W, and so has cycles of three or more edges.
    """
    family, noise = pick(rng, ("local", "tiers", "erdos_renyi")), pick(rng, NOISE_NAMES)
    adjacency = _close_loops(rng, ORDERED_GRAPHS[family](rng, variables))
    weights = adjacency * rng.uniform(0.4, 1.3, adjacency.shape)
    weights *= rng.choice((-1, 1), adjacency.shape) / np.sqrt(np.maximum(adjacency.sum(0), 1))
    # f is 1-Lipschitz, so this bound makes the iteration converge to a unique equilibrium.
    loop_gain = np.abs(np.linalg.eigvals(np.abs(weights))).max()
    weights *= _MAX_LOOP_GAIN / max(loop_gain, _MAX_LOOP_GAIN)
    inputs = NOISES[noise](rng, rows * variables).reshape(rows, variables)
    inputs *= sample_log_uniform(rng, 0.5, 1.2) * rng.lognormal(0, 0.4, variables)
    hidden_edges = sample_local_confounders(rng, variables) & (rng.random() < 0.3)
    hidden_weights = hidden_edges * rng.uniform(0.4, 1, hidden_edges.shape)
    inputs += rng.normal(size=(rows, len(hidden_edges))) @ hidden_weights
    if rng.random() < 0.5:
        values = inputs @ np.linalg.inv(np.eye(variables) - weights)
    else:
        previous, values = np.zeros_like(inputs), inputs
        while np.abs(values - previous).max() > _TOLERANCE:
            previous, values = values, np.tanh(values) @ weights + inputs
    intervened, confounded = np.zeros(values.shape, dtype=bool), find_confounded_pairs(hidden_edges)
    return Table(values, intervened, adjacency, family, "feedback", noise, confounded=confounded)
