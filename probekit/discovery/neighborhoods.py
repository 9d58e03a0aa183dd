"""Split a table that is too wide for the network into overlapping subsets of its variables."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import ndtri

from probekit.data.tables import Bools, Floats
from probekit.discovery.dependence import Dependence
from probekit.discovery.sample import Indices
from probekit.progress import Reporter

_SUBSET_SIZE, _MAX_PREDICTORS, _MARGINAL_COUNT = 36, 14, 3
_ALPHA = 0.02  # the expected number of false neighbors of a variable, from each of two tests


def _select_predictors(correlations: Floats, row_counts: Floats, target: int) -> list[int]:
    """Select the significant linear predictors of `target`, by forward stepwise regression."""
    min_statistic = ndtri(_ALPHA / len(correlations) / 2) ** 2
    factor, variances = np.zeros((0, len(correlations))), np.ones(len(correlations))
    selected: list[int] = []
    while len(selected) < _MAX_PREDICTORS and variances[target] > 1e-6:
        covariances = correlations[target] - factor[:, target] @ factor
        gains = np.where(variances > 1e-6, covariances**2 / np.maximum(variances, 1e-6), 0)
        gains[target] = 0
        statistics = (gains / variances[target] * row_counts[target]).round(6)
        if statistics[best := int(statistics.argmax())] < min_statistic:
            break
        row = (correlations[best] - factor[:, best] @ factor) / np.sqrt(variances[best])
        factor, variances = np.vstack([factor, row]), variances - row**2
        selected.append(best)
    return selected


def find_neighborhoods(dependence: Dependence) -> Bools:
    """Flag, in each variable's row, itself and the likely members of its Markov blanket."""
    variable_count = len(dependence.correlations)
    is_neighbor = np.eye(variable_count, dtype=bool)
    # The marginal tests also detect effects that are nominal or not monotonic.
    is_significant = (dependence.p_values * variable_count < _ALPHA) & ~is_neighbor
    strengths = (dependence.strengths * is_significant).round(9)
    for target, row in enumerate(is_neighbor):
        row[_select_predictors(dependence.correlations, dependence.effective_rows, target)] = True
        strongest = np.argsort(-strengths[target], kind="stable")[:_MARGINAL_COUNT]
        row[strongest] |= is_significant[target, strongest]
    return is_neighbor


def _iterate_subsets(is_neighbor: Bools) -> Iterator[tuple[Indices, Bools]]:
    """Yield subsets that contain every neighborhood, with flags of the members that have theirs."""
    is_pending, sizes = np.ones(len(is_neighbor), dtype=bool), is_neighbor.sum(1)
    while is_pending.any():
        is_member, absent_counts = np.zeros_like(is_pending), sizes.copy()
        center = int((sizes * is_pending).argmax())
        while True:
            absent_counts -= is_neighbor[:, is_neighbor[center] & ~is_member].sum(1)
            is_member |= is_neighbor[center]
            is_pending &= absent_counts > 0
            fits = is_pending & (absent_counts + is_member.sum() <= _SUBSET_SIZE)
            if not fits.any():
                break
            center = int(np.where(fits, absent_counts / sizes, np.inf).argmin())
        yield np.flatnonzero(is_member), absent_counts[is_member] == 0


def predict_by_subsets(
    predict: Callable[[Indices], Floats], is_neighbor: Bools, reporter: Reporter
) -> Floats:
    """Average each pair's probabilities over the subsets that hold the neighborhood of either end.

    Args:
        predict: Maps the indices of some variables to probabilities [2, indices, indices].
        is_neighbor: The result of `find_neighborhoods`.
        reporter: Receives the progress.

    Returns:
        [2, variables, variables], with zeros for the pairs that are in no such subset.
    """
    sums, totals = np.zeros((2, *is_neighbor.shape)), np.zeros(is_neighbor.shape)
    subsets = [subset for subset in _iterate_subsets(is_neighbor) if len(subset[0]) > 1]
    for done, (indices, is_complete) in enumerate(subsets, 1):
        block, weights = np.ix_(indices, indices), (1.0 * is_complete[:, None] + is_complete) ** 2
        sums[:, *block] += weights * predict(indices)
        totals[block] += weights
        reporter.advance("Analyzing subsets", done, len(subsets))
    # The network expects the density of edges of a table that is as narrow as the subset.
    scales = np.where(is_neighbor | is_neighbor.T, 1, _SUBSET_SIZE / len(is_neighbor))
    return np.asarray(sums / np.maximum(totals, 1) * scales)
