"""GIES (Hauser and Bühlmann, 2012), with a Gaussian BIC that has one intercept per variable."""

import gies
import numpy as np
from gies.scores.gauss_int_l0_pen import GaussIntL0Pen
from numpy.random import Generator

from probekit.baselines.base import group_rows_by_regime, standardize_full_rank
from probekit.data.tables import Bools, Floats


def fit(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    """Return the estimated equivalence class. An undirected edge is 0.5 in each direction."""
    z_scores, regimes = standardize_full_rank(values), group_rows_by_regime(intervened)
    score = GaussIntL0Pen([z_scores[rows] for rows in regimes.values()], list(map(list, regimes)))
    # The package centers each regime separately, which discards the mean shifts that interventions
    # cause. Use one center for all rows in which a variable follows its own mechanism.
    for variable, is_target in enumerate(intervened.T):
        score.part_sample_cov[variable] = np.cov(z_scores[~is_target], rowvar=False, ddof=0)
    graph, _ = gies.fit(score)
    edges = (graph != 0).astype(float)
    return edges / np.maximum(edges + edges.T, 1)
