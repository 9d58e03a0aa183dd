"""Select a partially oriented graph from edge probabilities."""

import numpy as np

from probekit.data.graphs import multiply_boolean, reachability
from probekit.data.tables import Bools, Floats

DEFAULT_THRESHOLD = 0.5
ORIENTED_FRACTION = 0.75  # the fraction of a link's probability that its direction must have
INFERRED_FRACTION = 0.85  # the fraction that a direction gets when a rule implies it


def find_links(probabilities: Floats, threshold: float = DEFAULT_THRESHOLD) -> Bools:
    """Flag both directions of the pairs whose two probabilities sum to at least `threshold`."""
    return np.asarray(probabilities + probabilities.T >= threshold)


def find_open_links(probabilities: Floats, threshold: float) -> Bools:
    """Flag both directions of the links that reach `threshold` and have no clear direction."""
    links = probabilities + probabilities.T
    is_clear = np.maximum(probabilities, probabilities.T) >= ORIENTED_FRACTION * links
    return np.asarray((links >= threshold) & ~is_clear)


def orient_links(probabilities: Floats, is_selected: Bools) -> Floats:
    """Return `probabilities` with each selected edge as the clear direction of its link."""
    links = np.minimum(probabilities + probabilities.T, 1)
    is_selected = is_selected & ~is_selected.T & (probabilities < INFERRED_FRACTION * links)
    result = np.where(is_selected, INFERRED_FRACTION * links, probabilities)
    return np.where(is_selected.T, (1 - INFERRED_FRACTION) * links, result)


def find_nonadjacent_pairs(is_link: Bools) -> Bools:
    """Flag the pairs of distinct variables that have no link."""
    return ~is_link & ~np.eye(len(is_link), dtype=bool)


def find_implied_edges(is_link: Bools, is_known: Bools, precedes: Bools) -> Bools:
    """Flag the directions of links whose reverse would form a new collider or a cycle.

    These are Meek's rules 1 and 2, applied once to the edges `is_known` and the order `precedes`.
    """
    paths = reachability(is_known | precedes)
    is_implied = (multiply_boolean(is_known.T, find_nonadjacent_pairs(is_link)) | paths) & ~paths.T
    return np.asarray(is_link & is_implied & ~is_implied.T)


def propagate_directions(
    probabilities: Floats, is_known: Bools, threshold: float, precedes: Bools
) -> Floats:
    """Orient the open links that the edges `is_known` and the order `precedes` imply."""
    is_link = find_links(probabilities, threshold)
    is_known = is_known & is_link
    while True:
        is_implied = find_implied_edges(is_link, is_known, precedes)
        is_implied &= find_open_links(probabilities, threshold)
        if not is_implied.any():
            return probabilities
        probabilities, is_known = orient_links(probabilities, is_implied), is_known | is_implied


def select_edges(
    probabilities: Floats, threshold: float, required: Bools, precedes: Bools
) -> tuple[Bools, Bools]:
    """Return an acyclic graph of the links that reach `threshold`, and its oriented edges.

    A link's probability is the sum of its two directions. It is stored in its likelier direction,
    or in the other one if that would close a cycle. All arguments but `threshold`, and both
    results, are [variables, variables].

    Args:
        probabilities: Of the edges i → j.
        threshold: The minimum probability of a link, and of an oriented edge.
        required: The edges to add first.
        precedes: The pairs with no path from j to i.
    """
    links = probabilities + probabilities.T
    adjacency = np.zeros(links.shape, dtype=bool)
    reaches = precedes | np.eye(len(links), dtype=bool)
    is_candidate = (links >= threshold) & (probabilities > 0)
    priorities = (probabilities + required + (probabilities.T == 0))[is_candidate]
    for cause, effect in np.argwhere(is_candidate)[np.argsort(-priorities, kind="stable")]:
        if not reaches[effect, cause]:
            adjacency[cause, effect] = True
            reaches[reaches[:, cause]] |= reaches[effect]
    is_oriented = probabilities >= np.maximum(threshold, ORIENTED_FRACTION * links)
    return adjacency, adjacency & is_oriented
