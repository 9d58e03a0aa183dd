"""The numeric rows that inference runs on."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from probekit.data.preprocessing import standardize
from probekit.data.tables import Bools, Floats

type Indices = NDArray[np.intp]

MIN_ROWS, LEVEL_SCORE_COUNT = 20, 3
MAX_JOINT_VARIABLES = 100  # a wider table is analyzed in subsets of its variables


@dataclass(frozen=True, eq=False)
class Sample:
    """Observations of some of a table's variables.

    Attributes:
        values: [rows, variables], with NaN for missing cells.
        intervened: Flags [rows, variables].
        is_nominal: [variables]; true where the values are codes of 3 or more unordered levels.
        variables: [variables]; each column's index among the table's variables.
        groups: [rows]; group codes, if `values` are deviations from their group's mean.
        level_scores: For each nominal variable of a canonical sample, by its entry in `variables`:
            the scores [levels, 3] of its levels. The first is in `values`, and they ascend in it.
        is_series: Whether the rows come from a time series.
    """

    values: Floats
    intervened: Bools
    is_nominal: Bools
    variables: Indices
    groups: Indices | None = None
    level_scores: Mapping[int, Floats] = field(default_factory=dict)
    is_series: bool = False

    def select_rows(self, rows: Any) -> Sample:
        groups = None if self.groups is None else self.groups[rows]
        return dataclasses.replace(
            self, values=self.values[rows], intervened=self.intervened[rows], groups=groups
        )

    def select_columns(self, columns: Any) -> Sample:
        return dataclasses.replace(
            self,
            values=self.values[:, columns],
            intervened=self.intervened[:, columns],
            is_nominal=self.is_nominal[columns],
            variables=self.variables[columns],
        )

    def replace_values(self, values: Floats) -> Sample:
        return dataclasses.replace(self, values=values)

    def expand_level_scores(self) -> NDArray[np.float32]:
        """Return [rows, variables, 3], with zeros for missing cells and ordered variables."""
        expanded = np.zeros((*self.values.shape, LEVEL_SCORE_COUNT), dtype=np.float32)
        for index in np.flatnonzero(self.is_nominal):
            scores, column = self.level_scores[self.variables[index]], self.values[:, index]
            is_observed = ~np.isnan(column)
            expanded[is_observed, index] = scores[
                np.searchsorted(scores[:, 0], column[is_observed])
            ]
        return expanded


def get_min_row_count(variable_count: int) -> int:
    return max(MIN_ROWS, min(variable_count, MAX_JOINT_VARIABLES) + 2)


def count_levels(values: Floats) -> Indices:
    """Return the number of distinct observed values in each column."""
    return np.asarray(pd.DataFrame(values).nunique().to_numpy())


def standardize_observed(values: Floats) -> Floats:
    """Z-score each column of `values` over its observed cells. Missing cells stay NaN."""
    if values.size and not np.isnan(values).any():
        return standardize(np.asarray(values, float))
    z_scores = np.full(values.shape, np.nan)
    for index, column in enumerate(values.T):
        if (is_observed := ~np.isnan(column)).any():
            z_scores[is_observed, index] = standardize(column[is_observed, None])[:, 0]
    return z_scores


def compute_normal_scores(values: Floats) -> Floats:
    """Return the standardized normal quantile of each cell's rank. Missing cells stay NaN."""
    from scipy.special import ndtri

    # Rounding keeps floating-point error from breaking ties.
    frame = pd.DataFrame(standardize_observed(values).round(9))
    return standardize_observed(ndtri(((frame.rank() - 0.5) / frame.count()).to_numpy()))


def compute_group_means(values: Floats, groups: Any) -> Floats:
    """Return [rows, columns]: the mean of the observed cells in each row's group."""
    return np.asarray(pd.DataFrame(values).groupby(groups).transform("mean").to_numpy())


def encode_one_hot(codes: Floats) -> Floats:
    """Return indicators [rows, levels] of `codes`, with NaN in the rows of missing codes."""
    levels = np.unique(codes[~np.isnan(codes)])
    return np.where(np.isnan(codes)[:, None], np.nan, codes[:, None] == levels)
