"""Regression along the order of variance or R², which exploits artifacts of simulated data."""

from CausalDisco.baselines import r2_sort_regress, var_sort_regress
from numpy.random import Generator

from probekit.baselines.base import standardize_full_rank
from probekit.data.tables import Bools, Floats


def _select_observational_rows(values: Floats, intervened: Bools) -> Floats:
    observed = values[~intervened.any(1)]
    return observed if len(observed) > 2 * values.shape[1] else values


def fit_variance_sorting(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    """Order variables by variance. No other baseline depends on the columns' units."""
    return (var_sort_regress(_select_observational_rows(values, intervened)) != 0).astype(float)


def fit_r2_sorting(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    """Order variables by how well the others predict them."""
    z_scores = standardize_full_rank(_select_observational_rows(values, intervened))
    return (r2_sort_regress(z_scores) != 0).astype(float)
