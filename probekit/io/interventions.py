"""Read intervention targets from a column of variable names."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from probekit.data.tables import Bools
from probekit.errors import ProbekitError
from probekit.io.cells import (
    MISSING_MARKERS,
    ParsedTable,
    find_name_index,
    fold_name,
    unescape_cell,
)

INTERVENTION_COLUMN = "intervention"
_NO_TARGET = (*MISSING_MARKERS, "none", "obs", "observational", "observed", "control", "[]")


def _format_targets(cell: Any) -> str:
    if is_list_like(cell):
        return "|".join(map(_format_targets, cell))
    if pd.isna(cell):
        return ""
    return unescape_cell(f"{cell:g}" if isinstance(cell, float) else str(cell))


def _get_target_text(table: ParsedTable, column: Hashable) -> pd.Series:
    return pd.Series(map(_format_targets, table.frame[column]), dtype=object)


def _get_named_fraction(table: ParsedTable, column: Hashable) -> float:
    """Return the fraction of non-empty cells that start with a column name, or NaN if none."""
    names = {fold_name(name) for name in table.frame if name != column}
    cells = _get_target_text(table, column).map(fold_name)
    cells = cells[~cells.isin(_NO_TARGET)]
    first_targets = cells.replace(r"(?s)\s*[|;,].*", "", regex=True)
    return float((cells.isin(names) | first_targets.isin(names)).mean())


def check_not_targets(table: ParsedTable, column: Hashable) -> None:
    """Raise `ProbekitError` if a text column mostly contains the names of other columns."""
    if _get_named_fraction(table, column) > 0.5:
        raise ProbekitError(
            f"Column {column!r} of {table.origin} names other columns. If it lists each row's "
            "intervention targets, pass it as `intervention_column`. Otherwise remove it."
        )


def find_intervention_column(table: ParsedTable, requested: Hashable | None) -> Hashable | None:
    """Return `requested`, or else a column named `intervention` that is empty or names columns.

    A column of that name with other content, such as 0/1 or drug/placebo, is a variable.
    """
    if requested is not None:
        return table.find_column(requested, "intervention_column")
    for name in table.frame:
        if fold_name(name) == INTERVENTION_COLUMN:
            is_numeric = _get_target_text(table, name).str.fullmatch(r"[-\d.]+").all()
            return None if is_numeric or _get_named_fraction(table, name) == 0 else name
    return None


def read_targets(table: ParsedTable, column: Hashable, variables: Sequence[Hashable]) -> Bools:
    """Return flags [rows, variables] from cells that list targets separated by |, ; or commas.

    Raises:
        ProbekitError: A target is not one of `variables`.
    """
    names = [str(name).strip() for name in variables]
    codes, cells = pd.factorize(_get_target_text(table, column))
    first_rows = np.unique(codes, return_index=True)[1].tolist()
    flags = np.zeros((len(cells), len(names)), dtype=bool)
    for cell_flags, row_index, cell in zip(flags, first_rows, cells, strict=True):
        if cell in names or cell.lower() not in _NO_TARGET:
            location = table.format_location(column, row_index)
            for part in [cell] if cell in names else cell.split("|"):
                for target in [part] if part in names else re.split("[;,]", part):
                    if target.strip():
                        cell_flags[find_name_index(target.strip(), names, location)] = True
    return flags[codes]
