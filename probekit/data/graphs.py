"""Algorithms on adjacency matrices, in which [i, j] is an edge i → j."""

import numpy as np

from probekit.data.tables import Bools, Floats


def multiply_boolean(left: Bools, right: Bools) -> Bools:
    """Return `left @ right` through BLAS, which numpy does not use for booleans."""
    return np.asarray(left.astype(np.float32) @ right.astype(np.float32) > 0)


def reachability(adjacency: Bools) -> Bools:
    """Return the reflexive transitive closure: [i, j] is true if i is j or an ancestor of j."""
    closure = adjacency | np.eye(len(adjacency), dtype=bool)
    while not np.array_equal(closure, extended := multiply_boolean(closure, closure)):
        closure = extended
    return closure


def topological_order(adjacency: Bools) -> list[int]:
    """Return the nodes sorted by ancestor count, so that each cause precedes its effects."""
    return np.argsort(reachability(adjacency).sum(0), kind="stable").tolist()


def find_confounded_pairs(hidden_edges: Bools) -> Bools:
    """Return the pairs [variables, variables] with a common parent in [hidden, variables]."""
    return multiply_boolean(hidden_edges.T, hidden_edges) & ~np.eye(
        hidden_edges.shape[1], dtype=bool
    )


def project_hidden_nodes(adjacency: Bools, is_hidden: Bools) -> tuple[Bools, Bools]:
    """Return the latent projection onto the observed nodes: its edges and its confounded pairs.

    An edge is a directed path whose inner nodes are all hidden. A pair is confounded if one
    hidden node has such a path to both.
    """
    paths = adjacency.copy()
    for node in np.flatnonzero(is_hidden):
        paths[paths[:, node]] |= paths[node]
    return paths[~is_hidden][:, ~is_hidden], find_confounded_pairs(paths[is_hidden][:, ~is_hidden])


def acyclic_graph(probabilities: Floats, threshold: float) -> Bools:
    """Add the edges at or above `threshold` by descending probability, skipping cycles."""
    closure = np.eye(len(probabilities), dtype=bool)
    graph, is_candidate = np.zeros_like(closure), probabilities >= threshold
    for cause, effect in np.argwhere(is_candidate)[
        np.argsort(-probabilities[is_candidate], kind="stable")
    ]:
        if not closure[effect, cause]:
            graph[cause, effect] = True
            closure[closure[:, cause]] |= closure[effect]
    return graph
