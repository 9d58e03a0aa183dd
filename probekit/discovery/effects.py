"""Linear effect sizes for the edges of a graph."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from probekit.data.tables import Bools, Floats
from probekit.discovery.sample import (
    MIN_ROWS,
    Sample,
    compute_group_means,
    encode_one_hot,
    standardize_observed,
)

EFFECT_FIELDS = ("effect_size", "effect_low", "effect_high", "standardized_effect")


def estimate_effects(samples: Sequence[Sample], adjacency: Bools) -> Floats:
    """Regress each variable on its parents, in the rows where it was not intervened on.

    Args:
        samples: Each edge is estimated from the first sample that contains both of its ends.
        adjacency: An acyclic graph [variables, variables].

    Returns:
        [4, variables, variables], as in `EFFECT_FIELDS`: the slope in the columns' units, the
        bounds of its 95% interval, and the slope in standard deviations. They are NaN for pairs
        that are not edges, for nominal variables, and where the slope is not identified.
    """
    effects = np.full((len(EFFECT_FIELDS), *adjacency.shape), np.nan)
    for sample in reversed(samples):
        z_scores = standardize_observed(sample.values)
        ranges = np.nanmax(sample.values, 0) - np.nanmin(sample.values, 0)
        stds = ranges / (np.nanmax(z_scores, 0) - np.nanmin(z_scores, 0))
        edges = adjacency[np.ix_(sample.variables, sample.variables)]
        for effect in np.flatnonzero(edges.any(0) & ~sample.is_nominal):
            causes = np.flatnonzero(edges[:, effect] & ~sample.is_nominal)
            factors = np.flatnonzero(edges[:, effect] & sample.is_nominal)
            indicators = [encode_one_hot(sample.values[:, index]) for index in factors]
            matrix = np.column_stack([z_scores[:, [effect, *causes]], *indicators])
            is_used = ~sample.intervened[:, effect] & ~np.isnan(matrix).any(1)
            groups = None if sample.groups is None else sample.groups[is_used]
            slopes, margins = _fit_slopes(matrix[is_used], len(causes), groups)
            bounds = np.array([slopes, slopes - margins, slopes + margins])
            effects[:, sample.variables[causes], sample.variables[effect]] = [
                *(bounds * stds[effect] / stds[causes]),
                slopes,
            ]
    return effects


def _fit_slopes(
    matrix: Floats, slope_count: int, groups: np.ndarray | None
) -> tuple[Floats, Floats]:
    """Regress column 0 on the others. Return the first slopes and their 95% margins of error.

    The errors are robust to heteroscedasticity (HC3), and clustered if there are many groups.
    """
    from scipy.special import stdtrit

    group_count = 1 if groups is None else len(np.unique(groups))
    degrees_of_freedom = len(matrix) - group_count - matrix.shape[1] + 1
    if degrees_of_freedom < 2:
        return np.full(slope_count, np.nan), np.full(slope_count, np.nan)
    matrix = matrix - (matrix.mean(0) if groups is None else compute_group_means(matrix, groups))
    target, design = matrix[:, 0], matrix[:, 1:]
    solver = np.linalg.pinv(design, rcond=1e-10)
    slopes = solver @ target
    leverages = np.einsum("rc,cr->r", design, solver)
    residuals = (target - design @ slopes) / np.maximum(1 - leverages, 1e-6)
    influences = (solver * residuals).T
    if group_count >= MIN_ROWS:
        influences = pd.DataFrame(influences).groupby(groups).sum().to_numpy()
        degrees_of_freedom, correction = group_count - 1, group_count / (group_count - 1)
    else:
        correction = len(matrix) / (len(matrix) - group_count)
    margins = stdtrit(degrees_of_freedom, 0.975) * np.sqrt(
        correction * np.square(influences).sum(0)
    )
    is_identified = np.einsum("cr,rc->c", solver, design) > 1 - 1e-6
    return np.where(is_identified, slopes, np.nan)[:slope_count], margins[:slope_count]
