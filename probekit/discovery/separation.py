"""Reject a link whose ends are independent, alone or given one other variable."""

import numpy as np

from probekit.data.tables import Bools, Floats
from probekit.discovery.dependence import Dependence, is_jointly_gaussian
from probekit.discovery.graphs import (
    DEFAULT_THRESHOLD,
    find_links,
    orient_links,
    propagate_directions,
)
from probekit.discovery.sample import MIN_ROWS, Sample, standardize_observed
from probekit.discovery.significance import scale_rejected

_MAX_INDEPENDENT_Z, _MIN_DEPENDENT_Z = 2, 4
_MAX_REJECTED_PROBABILITY = 0.95  # above it, the link and a path usually do cancel


class _PairTest:
    """Tests of the partial correlation of one pair, on the rows that have every variable.

    `columns` are z-scores [variables, rows].
    """

    def __init__(self, columns: Floats, ends: list[int], effective_row_count: float) -> None:
        self.columns, self.ends = columns, ends
        self.row_weight = effective_row_count / max(1, self.select_rows().shape[1])

    def select_rows(self, *given: int) -> Floats:
        """Return [variables, complete rows] of the ends and of `given`."""
        values = self.columns[[*self.ends, *given]]
        return values.compress(~np.isnan(values).any(0), 1)

    def compute_z(self, *given: int) -> Floats:
        """Return each pair's absolute z statistic given the others, or NaN with too few rows."""
        count, row_count = (values := self.select_rows(*given)).shape
        if row_count < MIN_ROWS:
            return np.full((count, count), np.nan)
        precision = np.linalg.inv(np.cov(values) + 1e-9 * np.eye(count))
        variances = np.outer(precision.diagonal(), precision.diagonal())
        return np.asarray(np.abs(precision) * np.sqrt(self.row_weight * row_count / variances))

    def find_separator(self, candidates: list[int]) -> int | None:
        """Return the candidate that best accounts for all dependence of the ends, if any does.

        Zero partial correlation means independence only for Gaussian variables. Both ends must
        still depend on the separator given each other, which excludes a near-copy of either.
        """
        if not (
            candidates
            and self.compute_z()[0, 1] > _MIN_DEPENDENT_Z
            and is_jointly_gaussian(self.select_rows().T)
        ):
            return None
        remaining_z = {
            candidate: z[0, 1]
            for candidate in candidates
            if (z := self.compute_z(candidate))[0, 1] < _MAX_INDEPENDENT_Z
            and z[2, :2].min() > _MIN_DEPENDENT_Z
        }
        return min(remaining_z, key=remaining_z.__getitem__, default=None)


def resolve_separations(probabilities: Floats, sample: Sample, dependence: Dependence) -> Floats:
    """Reject an uncertain link of i and j if they are independent, alone or given one neighbor.

    A common neighbor that would make them dependent becomes their collider, i → k ← j: otherwise
    the link and the path through k would have to cancel exactly. The network errs in this way when
    k is a threshold of its causes, in a diamond, and in a chain with missing cells. Open links then
    get the directions that the colliders imply.
    """
    links = find_links(probabilities) & np.outer(~sample.is_nominal, ~sample.is_nominal)
    is_uncertain = links & ~find_links(probabilities, _MAX_REJECTED_PROBABILITY)
    marginal_z = np.sqrt(dependence.effective_rows) * np.abs(dependence.correlations)
    is_independent = (dependence.p_values > 0.05) & (marginal_z < _MAX_INDEPENDENT_Z)
    columns = np.where(sample.intervened, np.nan, standardize_observed(sample.values)).T.copy()
    is_rejected: Bools = np.zeros_like(links)
    is_collider_edge: Bools = np.zeros_like(links)
    for i, j in np.argwhere(np.triu(is_uncertain)).tolist():
        test, given = _PairTest(columns, [i, j], dependence.effective_rows[i, j]), []
        if not is_independent[i, j]:
            neighbors = np.setdiff1d(np.flatnonzero(links[i] | links[j]), [i, j]).tolist()
            if (separator := test.find_separator(neighbors)) is None:
                continue
            given = [separator]
        # The path's strength is from ranks, so that outliers cannot make a collider.
        has_strong_path = np.abs(dependence.correlations[i]) * marginal_z[j] > _MIN_DEPENDENT_Z
        colliders = [
            k
            for k in np.flatnonzero(links[i] & links[j] & has_strong_path).tolist()
            if k not in given and test.compute_z(*given, k)[0, 1] > _MIN_DEPENDENT_Z
        ]
        is_rejected[i, j] = is_rejected[j, i] = bool(given or colliders)
        is_collider_edge[i, colliders] = is_collider_edge[j, colliders] = True
    is_collider_edge &= ~is_rejected
    probabilities = orient_links(probabilities, is_collider_edge)
    probabilities = scale_rejected(probabilities, probabilities + probabilities.T, is_rejected)
    return propagate_directions(
        probabilities, is_collider_edge, DEFAULT_THRESHOLD, np.zeros_like(links)
    )
