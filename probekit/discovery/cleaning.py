"""Turn a table of cells into typed variables, and report every change."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from probekit.data.tables import Bools, Floats
from probekit.discovery.column_types import Column, ColumnType, TypeDeclaration, infer_column
from probekit.discovery.dependence import measure_dependence
from probekit.discovery.redundancy import find_one_hot_sets, find_redundant_columns
from probekit.discovery.sample import (
    MIN_ROWS,
    Sample,
    count_levels,
    get_min_row_count,
)
from probekit.errors import ProbekitError
from probekit.io.cells import ParsedTable, format_names
from probekit.io.labels import is_identifier
from probekit.io.parsing import NumericCells
from probekit.io.readers import MAX_ROWS

MAX_VARIABLES, MAX_CELLS = 1000, 10_000_000
_SUFFICIENT_OBSERVED_CELLS = 50  # a column with fewer must be at least half filled


@dataclass
class CleaningReport:
    """Everything that was done to a table.

    Attributes:
        left_out: The reason why each excluded column is not a variable.
        missing: The number of missing cells of each variable.
        merged: The indicator columns that each merged variable replaces.
        column_types: The type of each column and merged variable.
        messages: Descriptions of all other changes.
    """

    left_out: dict[Hashable, str] = field(default_factory=dict)
    missing: dict[Hashable, int] = field(default_factory=dict)
    merged: dict[Hashable, list[Hashable]] = field(default_factory=dict)
    column_types: dict[Hashable, ColumnType] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)

    def format_notes(self) -> list[str]:
        exclusions = [f"Left out {name!r}: {reason}." for name, reason in self.left_out.items()]
        return exclusions + self.messages


def check_limits(origin: str, row_count: int, variable_count: int) -> None:
    """Raise `ProbekitError` if a table is too large."""
    cell_count = row_count * variable_count
    if row_count > MAX_ROWS or variable_count > MAX_VARIABLES or cell_count > MAX_CELLS:
        raise ProbekitError(
            f"{origin} has {row_count:,} rows and {variable_count:,} variables. The limits are "
            f"{MAX_ROWS:,} rows, {MAX_VARIABLES:,} variables and {MAX_CELLS:,} cells."
        )


def check_minimum_size(origin: str, shape: tuple[int, ...], report: CleaningReport) -> None:
    """Raise `ProbekitError`, with the changes that led to it, if `shape` is too small."""
    row_count, variable_count = shape
    if row_count < (min_row_count := get_min_row_count(variable_count)):
        problem = f"has {row_count} rows for {variable_count} columns, and needs {min_row_count}"
        remedy = "Use more rows or fewer columns, with one row for each observation."
    elif variable_count < 2:
        problem, remedy = "has under two usable columns", "Use two or more columns that vary."
    else:
        return
    raise ProbekitError(" ".join([f"{origin} {problem}.", *report.format_notes()[:12], remedy]))


def infer_columns(
    table: ParsedTable,
    cells: Mapping[Hashable, NumericCells],
    declarations: Mapping[Hashable, TypeDeclaration],
    report: CleaningReport,
) -> dict[Hashable, Column]:
    """Return the typed columns that vary, with each set of one-hot indicators merged into one."""
    columns = {}
    for name in cells:
        column = infer_column(table, name, cells[name], declarations.get(name))
        report.column_types[name] = column.type
        observed = column.values[~np.isnan(column.values)]
        if not len(observed):
            report.left_out[name] = "it is empty"
        elif observed.min() == observed.max():
            report.left_out[name] = "it is constant"
        elif len(observed) < min(_SUFFICIENT_OBSERVED_CELLS, len(column.values) / 2):
            fraction = 1 - len(observed) / len(column.values)
            report.left_out[name] = f"{fraction:.0%} of its cells are missing"
        elif column.type == "identifier" and not (
            name in declarations or is_identifier(table, name, cells[name])
        ):
            level_count = len(np.unique(observed))
            report.left_out[name] = f"it is text with {level_count:,} different values"
            if 2 * level_count <= len(observed):
                columns[name] = column
        else:
            columns[name] = column
            report.messages += column.notes
    undeclared = {
        name: column
        for name, column in columns.items()
        if name not in declarations and column.type != "identifier"
    }
    for name, members in find_one_hot_sets(undeclared).items():
        indicators = np.column_stack([columns[member].values for member in members])
        merged = Column("nominal", indicators @ np.arange(1, len(members) + 1))
        columns = {
            name if key in members else key: merged if key in members else column
            for key, column in columns.items()
        }
        report.merged[name], report.column_types[name] = members, "nominal"
        report.messages.append(f"Read {format_names(members)} as the one variable {name!r}.")
    return columns


def build_sample(columns: Mapping[Hashable, Column], flags: Mapping[Hashable, Bools]) -> Sample:
    """Stack `columns`, with their intervention `flags`."""
    values = np.column_stack([column.values for column in columns.values()])
    is_nominal = np.array([column.type == "nominal" for column in columns.values()])
    if is_nominal.any():
        is_nominal &= count_levels(values) > 2
    intervened = np.column_stack([flags[name] for name in columns])
    return Sample(values, intervened, is_nominal, np.arange(len(columns)))


def is_evenly_spaced(values: Floats) -> bool:
    """Return whether the distinct values are evenly spaced, except for some gaps."""
    steps = np.diff(np.unique(values))
    return len(steps) > 0 and bool(np.isclose(steps, steps.min(), rtol=1e-6, atol=0).mean() > 0.7)


def exclude_uninformative_columns(
    columns: Mapping[Hashable, Column],
    flags: Mapping[Hashable, Bools],
    declarations: Mapping[Hashable, TypeDeclaration],
    report: CleaningReport,
) -> dict[Hashable, Column]:
    """Return `columns` without row counters and redundant columns."""
    counters = [
        name
        for name, column in columns.items()
        if name not in declarations
        and not (column.values % 1).any()
        and pd.Index(column.values).is_unique
        and is_evenly_spaced(column.values)
    ]
    if 0 < len(counters) < len(columns):
        sample = build_sample(columns, flags)
        is_other = np.array([name not in counters for name in columns])
        for index, name in enumerate(columns):
            if name in counters and _is_row_counter(sample, index, is_other):
                report.left_out[name] = "it numbers the rows"
    columns = {name: column for name, column in columns.items() if name not in report.left_out}
    report.left_out |= find_redundant_columns(columns)
    return {name: column for name, column in columns.items() if name not in report.left_out}


def _is_row_counter(sample: Sample, index: int, is_other: Bools) -> bool:
    """Tell a row counter from a dose grid, which also has distinct and evenly spaced values.

    No variable depends on a counter, unless the rows were sorted by it before they were numbered.
    """
    for column in sample.values[np.argsort(sample.values[:, index])].T[is_other]:
        steps = np.diff(column[~np.isnan(column)])
        level_count = pd.Series(column).nunique()
        is_blocked = np.count_nonzero(steps) + 1 == level_count <= len(steps) / 2
        if is_blocked or (steps >= 0).all() or (steps <= 0).all():
            return True
    is_observational = ~sample.intervened.any(1)
    if is_observational.sum() >= MIN_ROWS:  # experiments are often numbered one after another
        sample = sample.select_rows(is_observational)
    return bool(measure_dependence(sample).p_values[index, is_other].min() * is_other.sum() > 0.01)


def report_missing_cells(
    table: ParsedTable, names: list[Hashable], is_missing: Bools, report: CleaningReport
) -> None:
    """Record the number and the first row of each variable's flags in `is_missing`."""
    locations = []
    for index in np.flatnonzero(is_missing.any(0)):
        name, column = names[index], is_missing[:, index]
        report.missing[name] = count = int(column.sum())
        locations.append(f"{name!r} ({count:,}, first in {table.format_row(int(column.argmax()))})")
    if locations:
        report.messages.append(f"Kept the rows with missing cells in {format_names(locations)}.")
