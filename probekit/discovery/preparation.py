"""From a user's table to samples of independent rows."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probekit.data.tables import Bools
from probekit.discovery.cleaning import (
    MAX_VARIABLES,
    CleaningReport,
    build_sample,
    check_limits,
    check_minimum_size,
    exclude_uninformative_columns,
    infer_columns,
    report_missing_cells,
)
from probekit.discovery.column_types import TypeDeclaration
from probekit.discovery.dependent_rows import find_repeated_rows
from probekit.discovery.row_structure import (
    RowStructure,
    encode_groups,
    find_time_columns,
    make_rows_independent,
    select_group_column,
)
from probekit.discovery.sample import Sample
from probekit.discovery.series import measure_autocorrelation
from probekit.errors import ProbekitError
from probekit.io.cells import DecimalMark, ParsedTable, format_names
from probekit.io.interventions import find_intervention_column, read_targets
from probekit.io.parsing import parse_numbers
from probekit.io.readers import MAX_ROWS, expose_index, read_file
from probekit.io.summaries import remove_summary_rows

_MAX_COLUMNS = 3 * MAX_VARIABLES  # labels and indicator columns do not count as variables


@dataclass(frozen=True, eq=False)
class PreparedTable:
    """A table that is ready for inference.

    Attributes:
        names: The variables.
        samples: Each pair of variables is decided by the first sample that contains both.
        report: The changes that were made.
    """

    names: list[Hashable]
    samples: list[Sample]
    report: CleaningReport


def load_table(
    source: Any,
    origin: str = "The table",
    *,
    header_row: int | None = None,
    sheet: str | None = None,
    decimal: DecimalMark | None = None,
) -> ParsedTable:
    """Return the cells of a path, a DataFrame or an array. The options are `read_file`'s."""
    if isinstance(source, str | Path):
        return read_file(
            Path(source),
            header_row=header_row,
            sheet=sheet,
            decimal=decimal,
            max_columns=_MAX_COLUMNS,
        )
    if header_row is not None or sheet is not None:
        raise ProbekitError("`header_row` and `sheet` apply only to files. Omit them.")
    try:
        frame = source.to_pandas() if hasattr(source, "to_pandas") else pd.DataFrame(source)
    except (ValueError, TypeError) as error:
        raise ProbekitError(
            f"{origin} must be a DataFrame, a path, or an array [rows, variables]: {error}."
        ) from error
    return ParsedTable(frame, origin, decimal=decimal)


def _read_mask(mask: Any, table: ParsedTable, names: Sequence[Hashable]) -> Bools:
    """Return flags [rows, names]. A mask with column names may omit those without targets."""
    parsed = load_table(mask, "The mask")
    frame, row_labels = parsed.frame, table.frame.index
    if len(frame) != len(row_labels):
        raise ProbekitError(
            f"{parsed.origin} has {len(frame):,} rows, and the table {len(row_labels):,}. "
            "It needs one row of 0/1 flags for each row of the table."
        )
    is_frame = isinstance(mask, pd.DataFrame)
    if is_frame and not frame.index.equals(row_labels) and row_labels.isin(frame.index).all():
        raise ProbekitError(
            "The mask has the table's rows in another order. Pass mask.loc[frame.index] to match "
            "them by label, or mask.to_numpy() to match them by position."
        )
    is_numbered = frame.columns.equals(pd.RangeIndex(len(frame.columns)))
    if is_numbered and not (is_frame and set(frame) <= set(names)):
        if len(frame.columns) != len(names):
            raise ProbekitError(
                f"{parsed.origin} has {len(frame.columns)} columns, and the table {len(names)}. "
                "It needs one for each, or column names."
            )
        frame = frame.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    parsed = dataclasses.replace(parsed, frame=frame)
    flags = np.zeros((len(row_labels), len(names)), dtype=bool)
    for name, cells in parse_numbers(parsed).items():
        if name not in names:
            raise ProbekitError(
                f"{parsed.origin} has a column {name!r}, which the table lacks. "
                f"Use {format_names(names)}."
            )
        if (is_invalid := ~np.isin(cells.numbers, (0, 1))).any():
            location = parsed.format_cell(name, int(is_invalid.argmax()))
            raise ProbekitError(f"{location}; expected 0 or 1.")
        flags[:, names.index(name)] = cells.numbers
    return flags


def prepare_table(
    table: ParsedTable,
    intervened: Any = None,
    *,
    intervention_column: Hashable | None = None,
    group_column: Hashable | None = None,
    time_column: Hashable | None = None,
    column_types: Mapping[Hashable, TypeDeclaration] | None = None,
) -> PreparedTable:
    """Type, clean and transform `table`. The arguments and errors are those of `discover`."""
    if table.frame.shape[1] > _MAX_COLUMNS or len(table.frame) > MAX_ROWS:
        check_limits(table.origin, *table.frame.shape)
    target_column = find_intervention_column(table, intervention_column)
    masked_names = [name for name in table.frame if name != target_column]
    table = dataclasses.replace(table, frame=expose_index(table.frame))
    table, cells = remove_summary_rows(table, parse_numbers(table))
    report = CleaningReport(messages=list(table.notes))
    check_minimum_size(table.origin, (len(table.frame), min(len(masked_names), 2)), report)

    flag_matrix = np.zeros((len(table.frame), len(masked_names)), dtype=bool)
    if target_column is not None:
        flag_matrix |= read_targets(table, target_column, masked_names)
        del cells[target_column]
    if intervened is not None:
        flag_matrix |= _read_mask(intervened, table, masked_names)
    flags = dict.fromkeys(cells, np.zeros(len(table.frame), dtype=bool))
    flags |= zip(masked_names, flag_matrix.T, strict=True)

    declarations = {
        table.find_column(name, "column_types"): declared
        for name, declared in (column_types or {}).items()
    }
    if group_column is not None:
        group_column = table.find_column(group_column, "group_column")
        declarations[group_column] = "identifier"
    if time_column is not None:
        time_column = table.find_column(time_column, "time_column")
        declarations[time_column] = "time"
    if group_column is not None and group_column == time_column:
        raise ProbekitError(f"`group_column` and `time_column` are both {time_column!r}.")
    columns = infer_columns(table, cells, declarations, report)
    for name, members in report.merged.items():
        flags[name] = np.any([flags[member] for member in members], 0)

    group_column = select_group_column(columns, group_column, declarations)
    groups = encode_groups(columns.get(group_column), len(table.frame))
    time_names = find_time_columns(columns, groups, time_column, declarations)
    times = {name: columns[name].values for name in time_names}
    for name, column in columns.items():
        if name == group_column:
            report.left_out[name] = "it identifies the groups of rows"
            report.column_types[name] = "identifier"
        elif name in times or column.type == "time":
            report.left_out[name] = "it is a date or time"
            report.column_types[name] = "time"
        elif column.type == "identifier":
            report.left_out.setdefault(name, "it labels the rows")
    columns = {name: column for name, column in columns.items() if name not in report.left_out}
    check_minimum_size(table.origin, (len(table.frame), len(columns)), report)
    columns = exclude_uninformative_columns(columns, flags, declarations, report)
    check_limits(table.origin, len(table.frame), len(columns))
    check_minimum_size(table.origin, (len(table.frame), len(columns)), report)
    names, sample = list(columns), build_sample(columns, flags)

    is_used = ~find_repeated_rows(sample.values, sample.intervened)
    if not is_used.all():
        report.messages.append(f"Left out {(~is_used).sum():,} rows that repeat other rows.")
    if times:
        time_column = max(times, key=lambda n: measure_autocorrelation(sample, times[n], groups))
        if (is_undated := np.isnan(times[time_column])).any():
            report.messages.append(f"Left out {is_undated.sum():,} rows with no {time_column!r}.")
            is_used &= ~is_undated
    is_missing = np.isnan(sample.values)
    is_used &= ~is_missing.all(1)
    report_missing_cells(table, names, is_missing & is_used[:, None], report)
    sample, groups = sample.select_rows(is_used), groups[is_used]
    check_minimum_size(table.origin, sample.values.shape, report)

    structure = RowStructure(group_column, groups, time_column)
    if times:
        structure = dataclasses.replace(structure, times=times[time_column][is_used])
    samples = make_rows_independent(sample, structure, names, report)

    analyzed = sorted({index for part in samples for index in part.variables.tolist()})
    for index, name in enumerate(names):
        if index not in analyzed:
            report.left_out.setdefault(name, "it does not vary in the analyzed rows")
    check_minimum_size(table.origin, (len((samples or [sample])[0].values), len(analyzed)), report)
    samples = [
        dataclasses.replace(part, variables=np.searchsorted(analyzed, part.variables))
        for part in samples
        if len(part.variables) > 1
    ]
    return PreparedTable([names[index] for index in analyzed], samples, report)
