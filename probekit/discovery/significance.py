"""Reject the network's links between variables that show no significant dependence."""

import numpy as np
from scipy.sparse.csgraph import connected_components

from probekit.data.tables import Bools, Floats
from probekit.discovery.dependence import Dependence
from probekit.discovery.sample import Sample, count_levels, standardize_observed

_FAMILY_WISE_ALPHA = 0.015  # bounds the fraction of tables of independent columns with an edge
_REJECTED_SCALE = 0.3  # below the default threshold
_MAX_MODE_FRACTION, _MAX_MISSING_FRACTION = 0.8, 0.1
_MAX_OUTLIER_SHARE = 0.5  # of a column's variance, in one cell
_MAX_DISCRETE_LEVELS = 10


def reject_unsupported_pairs(matrices: Floats, sample: Sample, dependence: Dependence) -> Floats:
    """Scale down the probabilities [2, variables, variables] of pairs that lack evidence.

    Their ranking is preserved. The matrices are those of edges and of confounding.
    """
    pair_count = len(sample.variables) * (len(sample.variables) - 1) / 2
    is_rejected = _find_unsupported_pairs(
        sample, dependence.p_values * pair_count < _FAMILY_WISE_ALPHA
    )
    totals = np.stack([matrices[0] + matrices[0].T, matrices[1]])
    return scale_rejected(matrices, totals, is_rejected)


def scale_rejected(probabilities: Floats, totals: Floats, is_rejected: Bools) -> Floats:
    """Scale the probabilities of rejected pairs, so that their `totals` are below the threshold."""
    return probabilities * np.where(is_rejected, _REJECTED_SCALE / np.maximum(totals, 1), 1)


def _find_unsupported_pairs(sample: Sample, is_dependent: Bools) -> Bools:
    """Flag the pairs that no chain of significant dependence connects, where chance misleads most.

    That is in a table with no dependence at all, and for grouped, discrete, incomplete and sparse
    variables, and those that one outlier dominates. Elsewhere the network finds nonlinear effects
    that these marginal tests miss.
    """
    _, components = connected_components(is_dependent, directed=False)
    is_separate = np.asarray(components[:, None] != components)
    if not np.triu(is_dependent, 1).any() or sample.groups is not None:
        return is_separate
    mode_counts = np.array([np.unique(c, return_counts=True)[1].max() for c in sample.values.T])
    is_noisy = sample.is_nominal | (np.isnan(sample.values).mean(0) > _MAX_MISSING_FRACTION)
    is_noisy |= count_levels(sample.values) <= _MAX_DISCRETE_LEVELS
    is_noisy |= mode_counts > _MAX_MODE_FRACTION * len(sample.values)
    squares = np.nan_to_num(standardize_observed(sample.values)) ** 2
    is_noisy |= squares.max(0) > _MAX_OUTLIER_SHARE * squares.sum(0)
    return np.asarray(is_separate & (is_noisy[:, None] | is_noisy))
