"""Remove rows that summarize other rows: totals, subtotals, means and similar statistics."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from probekit.data.tables import Floats
from probekit.io.cells import ParsedTable, get_cell_text
from probekit.io.parsing import NumericCells

_TOTAL = r"(?:sub-?)?totals?|totale|summe|gesamt|sum|итого|合計"
_LABEL = rf"(?:grand |column |overall )?(?:{_TOTAL}|means?|average|avg|mittelwert|moyenne)"
_LABEL_PATTERN = rf"{_LABEL}\s*(?:\(.*\))?:?"
_SUBTOTAL_PATTERN = rf"(?:.*\s)?(?:{_TOTAL})(?:[\s:].*)?"
_MAX_TRAILING_ROWS, _MIN_BODY_ROWS, _MAX_SUBTOTALS = 10, 5, 1000

type Statistic = Callable[[Floats], Any]

_compute_sum: Statistic = partial(np.nansum, axis=0)
_SUMS = (_compute_sum,)
_SUMS_AND_MEANS = (*_SUMS, partial(np.nanmean, axis=0))
_STATISTICS: tuple[Statistic, ...] = (
    *_SUMS_AND_MEANS,
    *(partial(function, axis=0) for function in (np.nanmin, np.nanmax, np.nanstd)),
    *(partial(function, axis=0, ddof=1) for function in (np.nanstd, np.nanvar)),
    lambda body: np.nanstd(body, 0, ddof=1) / np.sqrt(np.isfinite(body).sum(0)),
    lambda body: np.isfinite(body).sum(0).astype(float),
    partial(np.nanmedian, axis=0),
)


def remove_summary_rows(
    table: ParsedTable, columns: dict[Hashable, NumericCells]
) -> tuple[ParsedTable, dict[Hashable, NumericCells]]:
    """Return `table` and its parsed `columns` without summary rows, with a note for each.

    A label such as "Total" suffices unless it could be a category of its column. Any other row
    must equal a statistic of the rows that it summarizes.
    """
    row_count = len(table.frame)
    if row_count <= _MIN_BODY_ROWS or not columns:
        return table, columns
    values = np.column_stack([column.numbers for column in columns.values()])
    is_summary, has_label = np.zeros((2, row_count), dtype=bool)
    for name, column in columns.items():
        if column.is_text.any():
            text = get_cell_text(table.frame[name]).str.lower()
            is_label = text.str.fullmatch(_LABEL_PATTERN).to_numpy(bool)
            has_label |= is_label | text.str.fullmatch(_SUBTOTAL_PATTERN).to_numpy(bool)
            others = text[column.is_text & ~is_label]
            is_categorical = 2 * others.nunique() < len(others)
            if not is_categorical and is_label.sum() <= _MAX_TRAILING_ROWS:
                is_summary |= is_label

    block_start = 0
    for index in np.flatnonzero(has_label)[:_MAX_SUBTOTALS].tolist():
        is_summary[index] |= _equals_any(values[index], values[block_start:index], _SUMS, 1)
        block_start = index + 1 if is_summary[index] else block_start
    is_summary[0] |= _equals_any(values[0], values[1:], _SUMS, 2)

    # A trailing block needs a sum or a mean, because an ordinary row can equal a median or maximum.
    for start in range(max(_MIN_BODY_ROWS, row_count - _MAX_TRAILING_ROWS), row_count):
        body, block = values[:start][~is_summary[:start]], range(start, row_count)
        has_anchor = (is_summary | has_label)[start:].any() or row_count - start <= 3
        if (
            has_anchor
            and any(
                is_summary[index]
                or _equals_any(values[index], body, _SUMS_AND_MEANS, 1 if has_label[index] else 2)
                for index in block
            )
            and all(
                is_summary[index] or _equals_any(values[index], body, _STATISTICS, 1)
                for index in block
            )
        ):
            is_summary[start:] = True
            break
    if not is_summary.any():
        return table, columns
    notes = [
        f"Left out {table.format_row(index)}: it summarizes other rows."
        for index in np.flatnonzero(is_summary).tolist()
    ]
    table = dataclasses.replace(table, frame=table.frame[~is_summary], notes=(*table.notes, *notes))
    return table, {name: column.select_rows(~is_summary) for name, column in columns.items()}


def _equals_any(row: Floats, body: Floats, statistics: Sequence[Statistic], min_count: int) -> bool:
    """Return whether `row` equals one statistic of `body` in at least `min_count` columns.

    It must do so in three quarters of the columns that vary, up to the rounding of its cells.
    """
    if len(body) < 2:
        return False
    is_filled = np.isfinite(row)
    row, body = row[is_filled], body[:, is_filled]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for empty columns
        std = np.nanstd(body, 0)
        if not (varies := std > 0).any():
            return False
        decimals = np.array([len(f"{value:.6f}".rstrip("0").partition(".")[2]) for value in row])
        for statistic in statistics:
            expected = statistic(body)
            rounding = np.maximum(0.51 * 10.0**-decimals, 1e-9 * np.abs(expected))
            tolerance = np.minimum(rounding, 0.05 * std)
            is_informative = np.full(len(row), min_count == 1 or varies.sum() > 3)
            if statistic is _compute_sum:  # it is evidence only outside the range of the values
                tolerance = np.maximum(rounding, 1e-3 * np.abs(expected))
                is_informative = (row > np.nanmax(body, 0)) | (row < np.nanmin(body, 0))
            matches = varies & (np.abs(row - expected) <= tolerance)
            is_informative = is_informative | (rounding < 0.02 * std)
            if (
                matches & is_informative
            ).sum() >= min_count and 4 * matches.sum() >= 3 * varies.sum():
                return True
    return False
