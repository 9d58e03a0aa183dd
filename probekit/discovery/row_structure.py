"""Find the columns that group and order the rows, and select the analysis that they call for."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from probekit.data.tables import Floats
from probekit.discovery.cleaning import CleaningReport, is_evenly_spaced
from probekit.discovery.column_types import Column, has_time_name
from probekit.discovery.dependent_rows import (
    average_groups,
    center_groups,
    center_periods,
    find_group_level_variables,
    has_period_effects,
)
from probekit.discovery.sample import Indices, Sample, count_levels, get_min_row_count
from probekit.discovery.series import remove_serial_dependence
from probekit.errors import ProbekitError
from probekit.io.cells import format_names

_MIN_TIME_POINTS, _MIN_ROWS_PER_PERIOD = 5, 5


@dataclass(frozen=True, eq=False)
class RowStructure:
    """Each row's group code and time, and the columns that they come from."""

    group_column: Hashable | None
    groups: Indices
    time_column: Hashable | None
    times: Floats | None = None


def encode_groups(column: Column | None, row_count: int) -> Indices:
    """Return group codes [rows]. A row with no identifier is a group of its own."""
    if column is None:
        return np.zeros(row_count, dtype=np.intp)
    labels = np.where(np.isnan(column.values), -0.5 - np.arange(row_count), column.values)
    return np.unique(labels, return_inverse=True)[1]


def _count_combinations(*keys: np.ndarray) -> int:
    return len(pd.DataFrame(dict(enumerate(keys))).drop_duplicates())


def _is_time_axis(name: Hashable, column: Column, groups: Indices) -> bool:
    """Return whether a column is named as a time, and nearly identifies the rows of each group."""
    if column.type not in ("count", "continuous") or not has_time_name(name):
        return False
    observed = column.values[~np.isnan(column.values)]
    is_regular = is_evenly_spaced(observed) or (
        not (observed % 1).any() and str(name).lower() in ("date", "timestamp", "year")
    )
    return (
        is_regular
        and len(np.unique(observed)) >= _MIN_TIME_POINTS
        and _count_combinations(groups, column.values) > 0.95 * len(groups)
    )


def select_group_column(
    columns: Mapping[Hashable, Column], requested: Hashable | None, declared: Collection[Hashable]
) -> Hashable | None:
    """Return `requested`, or else the repeating identifier, or else the unit of a panel.

    Raises:
        ProbekitError: Two identifiers repeat, and neither is nested in the other.
    """
    if requested is not None:
        return requested if requested in columns else None
    codes = {
        name: encode_groups(column, len(column.values))
        for name, column in columns.items()
        if column.type in ("identifier", "nominal")
    }
    repeating = [
        name
        for name, groups in codes.items()
        if columns[name].type == "identifier" and groups.max() + 1 < len(groups)
    ]
    # An identifier with a few accidental duplicates yields to one that defines real groups.
    repeating = [n for n in repeating if 4 * codes[n].max() < 3 * len(codes[n])] or repeating[:1]
    if repeating:
        finest = max(repeating, key=lambda name: codes[name].max())
        for name in repeating:
            if _count_combinations(codes[finest], codes[name]) > codes[finest].max() + 1:
                raise ProbekitError(
                    f"The rows could be grouped by {finest!r} or by {name!r}. "
                    "Pass one of them as `group_column`."
                )
        return finest
    for time_name, time in columns.items():
        row_count = len(time.values)
        if 2 * _count_combinations(time.values) > row_count:
            continue
        for name, groups in codes.items():
            is_dated = time.type == "time" and _count_combinations(groups, time.values) == row_count
            if name not in declared and (is_dated or _is_time_axis(time_name, time, groups)):
                return name
    return None


def find_time_columns(
    columns: Mapping[Hashable, Column],
    groups: Indices,
    requested: Hashable | None,
    declared: Collection[Hashable],
) -> list[Hashable]:
    """Return the columns that could order the rows in time."""
    if requested is not None:
        return [requested] if requested in columns else []
    return [
        name
        for name, column in columns.items()
        if column.type == "time" or (name not in declared and _is_time_axis(name, column, groups))
    ]


def make_rows_independent(
    sample: Sample, structure: RowStructure, names: list[Hashable], report: CleaningReport
) -> list[Sample]:
    """Return the samples that decide the graph, in order of precedence, and report the analysis.

    Grouped rows give their variation within groups. The group means follow as a second sample
    if some variables are constant within groups, and likewise the means of a panel's periods.
    """
    groups, times, group_column = structure.groups, structure.times, structure.group_column
    mean_times = None  # the times of the group means, if they form a series
    if times is not None and 2 * _count_combinations(groups, times) <= len(groups):
        if group_column is None:
            mean_times = np.unique(times)
        groups = pd.DataFrame({0: groups, 1: times}).groupby([0, 1]).ngroup().to_numpy()
        times = None
        group_column = (
            structure.time_column if group_column is None else (group_column, structure.time_column)
        )

    def filter_series(series: Sample, series_times: Floats | None) -> Sample:
        if series_times is not None:
            series, is_replaced = remove_serial_dependence(series, series_times)
            replaced = [names[index] for index in series.variables[is_replaced]]
            report.messages.append(
                f"Ordered the rows by {structure.time_column!r}, and "
                + (
                    f"used the part of {format_names(replaced)} that the past does not explain."
                    if replaced
                    else "found no serial dependence."
                )
            )
        return series.select_columns(count_levels(series.values) > 1)

    if group_column is None:
        return [filter_series(sample, times)]
    group_count, min_row_count = len(np.unique(groups)), get_min_row_count(len(names))
    if group_count == len(groups):
        return [filter_series(sample, times)]
    is_group_level = find_group_level_variables(sample, groups)
    means = average_groups(sample, groups)
    within_count = len(groups) - group_count
    if within_count < max(min_row_count, len(groups) / 4) or is_group_level.all():
        report.messages.append(f"Averaged the rows of each {group_column!r}: {group_count:,} rows.")
        if times is not None:
            mean_times = pd.Series(times).groupby(groups).min().to_numpy()
        return [filter_series(means, mean_times)]

    report.messages.append(
        f"Used the variation within the {group_count:,} groups of {group_column!r}."
    )
    has_periods = times is not None and _MIN_ROWS_PER_PERIOD * len(np.unique(times)) <= len(times)
    levels = [(is_group_level, means, mean_times, group_column)]
    is_within, is_shared = ~is_group_level, np.bincount(groups)[groups] > 1
    if times is not None and has_periods:
        period_times, periods = np.unique(times, return_inverse=True)
        is_period_level = find_group_level_variables(sample, periods) & is_within
        period_means = average_groups(sample, periods)
        levels.append((is_period_level, period_means, period_times, structure.time_column))
        is_within &= ~is_period_level
    samples = []
    if is_within.any():
        within = center_groups(sample.select_columns(is_within), groups)
        if has_periods and has_period_effects(within, periods[is_shared]):
            report.messages.append(f"Subtracted the means of each {structure.time_column!r}.")
            within = center_periods(within, periods[is_shared])
        samples.append(filter_series(within, None if times is None else times[is_shared]))
    for is_constant, level_means, level_times, column in levels:
        constant_names = [names[index] for index in np.flatnonzero(is_constant)]
        if constant_names and len(level_means.values) >= min_row_count:
            report.messages.append(
                f"Used the means of each {column!r} for the edges of "
                f"{format_names(constant_names)}, which are constant within it."
            )
            samples.append(filter_series(level_means, level_times))
        else:
            report.left_out |= dict.fromkeys(
                constant_names,
                f"it is constant within each {column!r}, and comparing those needs "
                f"{min_row_count} of them",
            )
    return samples
