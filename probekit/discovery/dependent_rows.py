"""Transform repeated and grouped rows into independent ones."""

import dataclasses

import numpy as np
import pandas as pd

from probekit.data.tables import Bools, Floats
from probekit.discovery.sample import (
    MIN_ROWS,
    Indices,
    Sample,
    compute_group_means,
    standardize_observed,
)

_MIN_CONTINUOUS_LEVELS = 10
_PERIOD_ALPHA, _CENTERING_PASSES = 0.05, 10


def find_repeated_rows(values: Floats, flags: Bools) -> Bools:
    """Flag the copies of earlier rows, except those that discrete data produces by chance."""
    frame = pd.DataFrame(values + 0.0).assign(
        flags=pd.util.hash_pandas_object(pd.DataFrame(flags), index=False)
    )
    codes = pd.factorize(pd.util.hash_pandas_object(frame, index=False))[0]
    counts, first_rows = np.bincount(codes), np.unique(codes, return_index=True)[1]
    if len(counts) == len(codes):
        return np.zeros(len(codes), dtype=bool)
    distinct = pd.DataFrame(values[first_rows])
    continuous = distinct.loc[:, distinct.nunique() >= min(_MIN_CONTINUOUS_LEVELS, len(counts))]
    # A row at the bounds of every column, such as all zeros, is a point mass and not a copy.
    is_interior = ((continuous > continuous.min()) & (continuous < continuous.max())).any(axis=1)
    is_interior = is_interior.to_numpy(bool)
    # Strongly correlated columns make ties likelier than the product of their frequencies.
    is_independent = ~np.triu(continuous.corr().abs().to_numpy() > 0.9, 1).any(0)
    level_counts = continuous.nunique().to_numpy(float)
    tie_probabilities = [
        (column.value_counts(normalize=True) ** 2).sum() for _, column in continuous.items()
    ]
    chance_count = len(codes) ** 2 / 2 * np.prod(tie_probabilities, where=is_independent)
    has_unique_column = (level_counts > 0.9 * len(counts)).sum() >= 2
    copy_count = (counts[is_interior] - 1).sum()
    kept_counts = counts
    if copy_count and (has_unique_column or chance_count < 0.05 * copy_count):
        kept_counts = np.where(is_interior | (counts <= counts[is_interior].max()), 1, counts)
    elif len(counts) >= MIN_ROWS:
        kept_counts = counts // np.gcd.reduce(counts)  # the whole table was repeated
    return np.asarray(pd.Series(codes).groupby(codes).cumcount().to_numpy() >= kept_counts[codes])


def find_group_level_variables(sample: Sample, groups: Indices) -> Bools:
    """Flag the variables that are constant within every group."""
    grouped = pd.DataFrame(sample.values).groupby(groups)
    return np.asarray(~(grouped.max() > grouped.min()).any().to_numpy())


def average_groups(sample: Sample, groups: Indices) -> Sample:
    """Return one row of means per group. A nominal variable that varies in a group is missing."""
    grouped = pd.DataFrame(sample.values).groupby(groups)
    lowest = grouped.min().to_numpy()
    is_constant = lowest == grouped.max().to_numpy()
    means = np.where(sample.is_nominal, np.nan, grouped.mean().to_numpy())
    flags = pd.DataFrame(sample.intervened).groupby(groups).all().to_numpy()
    values = np.where(is_constant, lowest, means)
    return dataclasses.replace(sample, values=values, intervened=flags, groups=None)


def center_groups(sample: Sample, groups: Indices) -> Sample:
    """Subtract each group's means from the numeric variables, and drop groups of one row."""
    deviations = sample.values - compute_group_means(sample.values, groups)
    values = np.where(sample.is_nominal, sample.values, deviations)
    centered = dataclasses.replace(sample, values=values, groups=groups)
    return centered.select_rows(np.bincount(groups)[groups] > 1)


def has_period_effects(centered: Sample, periods: Indices) -> bool:
    """Test by analysis of variance whether a numeric variable's mean differs between `periods`."""
    from scipy.special import fdtrc

    scores = standardize_observed(centered.values[:, ~centered.is_nominal])
    explained = np.nanmean(compute_group_means(scores, periods) ** 2, 0).clip(max=1 - 1e-9)
    between = len(np.unique(periods)) - 1
    within = np.maximum((~np.isnan(scores)).sum(0) - between - 1, 1)
    p_values = fdtrc(between, within, explained / (1 - explained) * within / between)
    return bool((p_values * len(p_values) < _PERIOD_ALPHA).any())


def center_periods(centered: Sample, periods: Indices) -> Sample:
    """Also subtract each period's means. An unbalanced panel needs alternating passes."""
    values = centered.values
    for codes in (periods, centered.groups) * _CENTERING_PASSES:
        values = values - compute_group_means(values, codes)
    return centered.replace_values(np.where(centered.is_nominal, centered.values, values))
