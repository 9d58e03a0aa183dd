"""Tests of independence between all pairs of variables, valid for sparse and nominal ones too."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.sparse import csr_array
from scipy.special import chdtrc, gammaincc

from probekit.data.tables import Floats
from probekit.discovery.sample import (
    MIN_ROWS,
    Indices,
    Sample,
    compute_group_means,
    compute_normal_scores,
    count_levels,
    encode_one_hot,
    standardize_observed,
)

_MAX_FEATURE_CELLS = 25_000_000
_LINEAR, _QUADRATIC, _INTERVENTION = range(3)
_DEGREES = [(first, total - first) for total in (3, 4) for first in range(total + 1)]
_CRITICAL_VALUE = 21.666  # the 99% quantile of chi-squared with len(_DEGREES) degrees of freedom


@dataclass(frozen=True, eq=False)
class Dependence:
    """Symmetric matrices [variables, variables].

    Attributes:
        p_values: Of independence, from all cells and intervention flags.
        strengths: The multiple correlation between the features of the cells without a flag.
        correlations: The correlation between their normal scores.
        effective_rows: The number of independent rows that each correlation is worth.
    """

    p_values: Floats
    strengths: Floats
    correlations: Floats
    effective_rows: Floats


def is_jointly_gaussian(pair: Floats) -> bool:
    """Test the third and fourth moments of the complete rows of `pair` [rows, 2]."""
    pair = standardize_observed(pair[~np.isnan(pair).any(1)])
    if len(pair) < MIN_ROWS:
        return True
    # The sum and the difference of two z-scores are uncorrelated.
    first, second = hermevander(standardize_observed(pair @ [[1, 1], [1, -1]]).T, 4)
    moments = first.T @ second / len(pair)
    terms = (moments[i, j] ** 2 / (math.factorial(i) * math.factorial(j)) for i, j in _DEGREES)
    return bool(len(pair) * sum(terms) < _CRITICAL_VALUE)


def _build_features(sample: Sample) -> tuple[Floats, Indices, Indices]:
    """Return standardized features [rows, features], and each one's variable and kind."""
    scores, level_counts = compute_normal_scores(sample.values), count_levels(sample.values)
    features, owners, kinds = [], [], []
    for index, flags in enumerate(sample.intervened.T):
        column = scores[:, index]
        observed = np.where(flags, np.nan, column)
        if sample.is_nominal[index]:
            parts = [(indicator, _LINEAR) for indicator in encode_one_hot(observed).T]
            parts = parts or [(observed, _LINEAR)]
        else:
            parts = [(observed, _LINEAR)] + [(observed**2, _QUADRATIC)] * int(
                level_counts[index] > 2
            )
        if flags.any():
            parts += [
                (flags * 1.0, _INTERVENTION),
                (np.where(flags, column, np.nan), _INTERVENTION),
            ]
        features += [feature for feature, _ in parts]
        kinds += [kind for _, kind in parts]
        owners += [index] * len(parts)
    matrix = np.array(features).T
    if sample.groups is not None:
        matrix = (matrix - compute_group_means(matrix, sample.groups)).round(9)
    return standardize_observed(matrix), np.array(owners), np.array(kinds)


def _estimate_design_effects(scores: Floats, groups: Indices) -> Floats:
    """Return the factor by which dependence within groups inflates each covariance's variance."""
    row_count, variable_count = scores.shape
    codes = np.unique(groups, return_inverse=True)[1]
    membership = csr_array((np.ones(row_count), (codes, np.arange(row_count))))
    group_count = membership.shape[0]
    effects = np.ones((variable_count, variable_count))
    for index, column in enumerate(scores.T):
        products = scores * column[:, None]
        products -= products.mean(0)
        within = np.square(products).sum(0)
        effects[index] = np.square(membership @ products).sum(0) / np.maximum(within, 1e-12)
    effects *= group_count / max(1, group_count - 1)
    typical = np.median(effects[~np.eye(variable_count, dtype=bool)])
    return np.maximum(effects, max(typical, row_count / max(1, row_count - group_count)))


def measure_dependence(sample: Sample) -> Dependence:
    """Test every pair of variables for correlation between their rank features.

    Each correlation's permutation distribution is approximated by a gamma distribution with the
    same skewness, because the normal approximation fails for sparse columns. Kurtosis that the
    skewness does not explain widens it further.

    Args:
        sample: Two or more variables. With `groups`, the test is conditional on the group.
    """
    variable_count = len(sample.variables)
    feature_count = np.where(sample.is_nominal, count_levels(sample.values), 2).sum()
    stride = int(np.ceil(len(sample.values) * feature_count / _MAX_FEATURE_CELLS))
    sample = sample.select_rows(slice(None, None, stride))
    features, owners, kinds = _build_features(sample)
    is_observed = (~np.isnan(features)).astype(np.float32)
    features = np.nan_to_num(features, copy=False)
    counts = np.maximum(is_observed.T @ is_observed, 1).astype(float)
    correlations = features.T @ features / counts
    starts = np.searchsorted(owners, np.arange(variable_count))
    if sample.groups is not None:
        counts /= _estimate_design_effects(features[:, starts], sample.groups)[owners][:, owners]
    statistics = correlations * np.sqrt(counts)

    squared, cell_counts = np.square(features), np.maximum(is_observed.sum(0), 1)
    skews = np.einsum("rf,rf->f", squared, features) / cell_counts
    # Rare events of both signs give heavy tails without any skewness.
    excess = (np.einsum("rf,rf->f", squared, squared) / cell_counts - 3).clip(0)
    kurtoses = (np.outer(excess, excess) - np.outer(skews, skews) ** 2).clip(0) / counts
    tail_skews = np.maximum(np.outer(skews, skews) * np.sign(statistics) / np.sqrt(counts), 0.02)
    tail_skews += np.minimum(kurtoses, np.sqrt(kurtoses))
    shapes = 4 / tail_skews**2
    tails = 2 * gammaincc(shapes, shapes + 2 * np.abs(statistics) / tail_skews)

    def reduce_blocks(operation: np.ufunc, matrix: Floats) -> Floats:
        return np.asarray(operation.reduceat(operation.reduceat(matrix, starts, 0), starts, 1))

    # Flags correlate by the design of the experiment, and magnitudes with their group or time.
    is_tested = (kinds[:, None] != kinds) | (kinds == _LINEAR)
    if sample.groups is None and not sample.is_series:
        is_tested |= kinds == _QUADRATIC
    is_observational = is_tested & np.outer(kinds != _INTERVENTION, kinds != _INTERVENTION)
    test_counts = np.maximum(reduce_blocks(np.add, is_tested * 1.0), 1)
    p_values = reduce_blocks(np.minimum, np.where(is_tested, tails, 1)) * test_counts

    # One-way analysis of variance detects small differences that are spread over many levels.
    for index in np.flatnonzero(sample.is_nominal):
        levels = np.flatnonzero((owners == index) & (kinds == _LINEAR))
        others = np.flatnonzero(~sample.is_nominal & (np.abs(skews[starts]) < 1))
        if len(levels) > 1:
            complements = 0.5 + 0.5 * skews[levels] / np.sqrt(
                skews[levels] ** 2 + 4
            )  # 1 - frequency
            chi_squared = complements @ statistics[np.ix_(levels, starts[others])] ** 2
            combined = np.minimum(p_values[index, others], chdtrc(len(levels) - 1, chi_squared))
            p_values[index, others] = p_values[others, index] = 2 * combined
    is_linear = np.outer(kinds == _LINEAR, kinds == _LINEAR)
    squares = correlations**2 * is_observational
    strengths = np.maximum(
        reduce_blocks(np.add, squares * is_linear), reduce_blocks(np.maximum, squares)
    )
    linear = np.ix_(starts, starts)
    return Dependence(
        np.minimum(p_values, 1), np.sqrt(strengths), correlations[linear], counts[linear]
    )
