"""IGSP (Wang et al., 2017), with Gaussian tests."""

import random

import conditional_independence as tests
import numpy as np
from graphical_model_learning import igsp
from numpy.random import Generator

from probekit.baselines.base import group_rows_by_regime, standardize_full_rank
from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError

_ALPHA = 0.01


def fit(values: Floats, intervened: Bools, rng: Generator) -> Floats:
    z_scores, variable_count = standardize_full_rank(values), values.shape[1]
    groups = {targets: z_scores[rows] for targets, rows in group_rows_by_regime(intervened).items()}
    if len(observed := groups.pop((), z_scores[:0])) <= variable_count + 3:
        raise ProbekitError("too few observational rows")
    independence = tests.MemoizedCI_Tester(
        tests.partial_correlation_test, tests.partial_correlation_suffstat(observed), alpha=_ALPHA
    )
    invariance = tests.MemoizedInvarianceTester(
        tests.gauss_invariance_test,
        tests.gauss_invariance_suffstat(observed, list(groups.values())),
        alpha=_ALPHA,
    )
    random.seed(int(rng.integers(2**32)))  # the package draws from the global generator
    settings = [{"interventions": list(targets)} for targets in groups]
    dag = igsp(settings, set(range(variable_count)), independence, invariance)
    graph = np.zeros((variable_count, variable_count))
    for cause, effect in dag.arcs:
        graph[cause, effect] = 1
    return graph
