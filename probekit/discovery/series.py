"""Transform the rows of time series into independent ones."""

from dataclasses import replace

import numpy as np
import pandas as pd

from probekit.data.tables import Bools, Floats
from probekit.discovery.sample import (
    Indices,
    Sample,
    compute_group_means,
    compute_normal_scores,
    standardize_observed,
)

_MAX_LAG = 12
_MIN_PERSISTENCE = 0.4  # of Cohen's kappa between consecutive values


def _get_lags(values: Floats, times: Floats, groups: Indices, lag_count: int) -> list[Floats]:
    """Return the means [rows, variables] at each of the preceding times of each row's group."""
    keys = pd.MultiIndex.from_arrays([groups, times])
    means = pd.DataFrame(values, keys).groupby(level=[0, 1]).mean()
    rows, by_group = means.index.get_indexer(keys), means.groupby(level=0)
    carried = by_group.ffill().groupby(level=0)
    return [carried.shift(lag).to_numpy()[rows] for lag in range(1, lag_count + 1)]


def measure_autocorrelation(sample: Sample, times: Floats, groups: Indices) -> float:
    """Return the sum over the variables of their squared lag-1 autocorrelation."""
    scores = compute_normal_scores(sample.values[:, ~sample.is_nominal])
    (previous,) = _get_lags(scores, np.nan_to_num(times), groups, 1)
    return float(np.square(np.nan_to_num(scores * previous).mean(0)).sum())


def _encode_changes(sample: Sample, times: Floats, groups: Indices) -> dict[int, Floats]:
    """Return the changes [rows] of each variable that usually keeps its value, by column.

    Regression residuals would not do: their ranks reveal the previous state. A nominal variable
    gets its new level in a row with a change, and one further level in the others.
    """
    (previous,), changes = _get_lags(sample.values, times, groups, 1), {}
    for index, (column, lagged) in enumerate(zip(sample.values.T, previous.T, strict=True)):
        steps = column - lagged
        is_repeated = steps[~np.isnan(steps)] == 0
        cells = pd.DataFrame({"group": groups, "value": column}).dropna()
        counts = [cells.groupby(keys).transform("size") for keys in (["group", "value"], "group")]
        chance = (counts[0] / counts[1]).mean()  # that two rows of a group are equal
        if len(is_repeated) and is_repeated.mean() - chance > _MIN_PERSISTENCE * (1 - chance):
            if sample.is_nominal[index]:
                steps = np.where(np.isnan(steps), np.nan, np.where(steps == 0, -1, column))
            changes[index] = steps
    return changes


def remove_serial_dependence(sample: Sample, times: Floats) -> tuple[Sample, Bools]:
    """Replace each numeric variable by the residuals of its regression on the past.

    BIC selects the regressors: a linear trend, up to 12 of the variable's own lags, and the
    first lag of every variable. A variable that none of them predicts is unchanged. One that
    usually keeps its value, such as a state or a price, is replaced by its changes.

    Returns:
        The sample without the rows that have too few predecessors, and flags [variables] of the
        variables that were replaced.
    """
    groups = np.zeros(len(times), dtype=np.intp) if sample.groups is None else sample.groups
    positions = pd.Series(times).groupby(groups).rank(method="dense").to_numpy() - 1
    length = np.median(pd.Series(positions).groupby(groups).max()) + 1
    max_lag = int(np.clip(length // 8, length > 2, _MAX_LAG))
    z_scores = standardize_observed(sample.values)
    trend = standardize_observed(pd.Series(times).rank(method="dense").to_numpy()[:, None])
    first_lags = _get_lags(z_scores[:, ~sample.is_nominal], times, groups, 1)[0]

    def build_design(index: int, regressors: list[Floats], is_used: Bools) -> tuple[Floats, Floats]:
        """Return the design [used rows, regressors] and its target, centered within groups."""
        matrix = np.nan_to_num(np.column_stack([*regressors, z_scores[:, index]])[is_used])
        matrix -= compute_group_means(matrix, groups[is_used])
        return matrix[:, :-1], matrix[:, -1]

    models: dict[int, tuple[int, bool]] = {}
    own_regressors = {}
    changes = _encode_changes(sample, times, groups)
    for index in sorted(set(np.flatnonzero(~sample.is_nominal).tolist()) - changes.keys()):
        regressors = [trend, *_get_lags(z_scores[:, [index]], times, groups, max_lag)]
        is_used = (positions >= max_lag) & ~np.isnan(z_scores[:, index])
        design, target = build_design(index, [*regressors, first_lags], is_used)
        gram, moments = design.T @ design, design.T @ target
        others = list(range(max_lag + 1, len(gram)))
        candidates: dict[tuple[int, bool], list[int]] = {(-1, False): []} | {
            (lag, False): list(range(lag + 1)) for lag in range(max_lag + 1)
        }
        if max_lag and len(target) > 5 * len(gram):
            candidates |= {(lag, True): [*range(lag + 1), *others] for lag in range(1, max_lag + 1)}
        criteria = {}
        for model, columns in candidates.items():
            slopes = np.linalg.lstsq(gram[np.ix_(columns, columns)], moments[columns])[0]
            error = max(float(target @ target - slopes @ moments[columns]), 1e-9)
            criteria[model] = len(target) * np.log(error) + len(columns) * np.log(len(target) + 2)
        lag_count, uses_others = min(criteria, key=criteria.__getitem__)
        if lag_count >= 0:
            models[index] = lag_count, uses_others
            own_regressors[index] = regressors[: lag_count + 1]

    has_history = positions >= max([bool(changes), *(count for count, _ in models.values())])
    values = sample.values.copy()
    for index, steps in changes.items():
        values[:, index] = steps
    for index, (_, uses_others) in models.items():
        is_used = has_history & ~np.isnan(z_scores[:, index])
        design, target = build_design(
            index, own_regressors[index] + [first_lags] * uses_others, is_used
        )
        residuals = target - design @ np.linalg.lstsq(design, target)[0]
        values[is_used, index] = residuals.round(10) * np.nanstd(sample.values[:, index])
    is_replaced = np.isin(np.arange(len(sample.variables)), [*models, *changes])
    return replace(sample, values=values, is_series=True).select_rows(has_history), is_replaced
