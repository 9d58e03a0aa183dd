"""Baselines that use no causal information. A result has to exceed them."""

import numpy as np
from numpy.random import Generator

from probekit.data.preprocessing import standardize
from probekit.data.tables import Bools, Floats


def fit_chance(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    """Return uniformly random edge scores."""
    return rng.random((values.shape[1],) * 2)


def fit_correlation(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    """Return the absolute Pearson correlation of each pair of variables."""
    z_scores = standardize(values)
    return np.abs(z_scores.T @ z_scores).clip(0, len(z_scores)) / len(z_scores)
