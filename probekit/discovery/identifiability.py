"""Find the edges whose direction the data or the background knowledge can determine.

Among linear Gaussian or categorical variables, all graphs with the same links and colliders fit
equally well. The network still prefers the directions that were frequent in its training graphs.
"""

from collections.abc import Sequence

import numpy as np

from probekit.data.graphs import multiply_boolean
from probekit.data.tables import Bools, Floats
from probekit.discovery.cleaning import is_evenly_spaced
from probekit.discovery.dependence import is_jointly_gaussian
from probekit.discovery.graphs import find_implied_edges, find_nonadjacent_pairs
from probekit.discovery.knowledge import Knowledge
from probekit.discovery.sample import Sample, count_levels


def _is_design_factor(column: Floats) -> bool:
    """Whether the levels are evenly spaced and equally frequent, as only a design makes them."""
    levels, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    return bool(counts.min() == counts.max() and is_evenly_spaced(levels))


def find_identified_edges(
    samples: Sequence[Sample], adjacency: Bools, is_oriented: Bools, knowledge: Knowledge
) -> Bools:
    """Return `is_oriented` without the edges that the data would also fit in reverse.

    An edge stays if `knowledge` orients it, if it is in a collider, if either end is intervened on
    or set by design, if the ends are neither jointly Gaussian nor both categorical, or if such
    edges imply it.

    Args:
        samples: Each edge is tested in the first sample that contains both of its ends.
        adjacency: An acyclic graph [variables, variables].
        is_oriented: Its edges that have a clear direction.
        knowledge: The user's constraints.
    """
    is_link = adjacency | adjacency.T
    is_known = knowledge.required | knowledge.forbidden.T
    is_known |= multiply_boolean(find_nonadjacent_pairs(is_link), is_oriented)
    is_pending = is_oriented & ~is_known
    for sample in samples:
        block = np.ix_(sample.variables, sample.variables)
        is_set = sample.intervened.any(0) | list(map(_is_design_factor, sample.values.T))
        is_categorical = sample.is_nominal | (count_levels(sample.values) == 2)
        for ends in np.argwhere(is_pending[block]):
            is_reversible = is_categorical[ends].all() or (
                not is_categorical[ends].any() and is_jointly_gaussian(sample.values[:, ends])
            )
            is_known[*sample.variables[ends]] = is_set[ends].any() or not is_reversible
        is_pending[block] = False
    is_known &= is_oriented
    while True:
        is_implied = find_implied_edges(is_link, is_known, knowledge.precedes) & is_oriented
        if not (is_implied & ~is_known).any():
            return is_known
        is_known |= is_implied
