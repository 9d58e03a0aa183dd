"""Infer each column's type, and convert its cells to numbers."""

import re
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal, cast, get_args

import numpy as np
import pandas as pd
from pandas.api.types import is_datetime64_any_dtype, is_timedelta64_dtype

from probekit.data.tables import Floats
from probekit.discovery.categories import ZERO_WORDS, encode_levels, normalize_labels, sort_levels
from probekit.errors import ProbekitError
from probekit.io.cells import ParsedTable, format_names, get_cell_text
from probekit.io.interventions import check_not_targets
from probekit.io.labels import has_id_name, is_identifier
from probekit.io.parsing import NumericCells, find_sentinels

type ColumnType = Literal["continuous", "count", "ordinal", "nominal", "identifier", "time"]
type TypeDeclaration = ColumnType | Sequence[str]  # a sequence lists ordinal levels, ascending

COLUMN_TYPES = get_args(ColumnType.__value__)
MAX_LEVELS = 60
_MAX_DOSE_LEVELS, _MIN_ROWS_PER_LEVEL = 12, 3
_NUMBER_WITH_AFFIXES = r"[<>~(]?\s*[-+]?[\d, ]*\.?[\d,]*\d\)?\s*[a-zμ°/%*]{0,5}"
_DATE = (
    r"(?:\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{4}-\d\d|\d{4}-?q[1-4]|\d\d?:\d\d(?::\d\d)?"
    r"|(?:\d\d?[- ])?(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?[- ]"
    r"(?:\d\d?,? )?\d{2,4})(?:[t ].*)?"
)


@dataclass(frozen=True, eq=False)
class Column:
    """A typed column.

    Attributes:
        type: One of `COLUMN_TYPES`.
        values: Numbers or category codes [rows], with NaN for missing cells.
        notes: Descriptions of the interpretations that were applied.
    """

    type: ColumnType
    values: Floats
    notes: list[str] = field(default_factory=list)


def infer_column(
    table: ParsedTable, name: Hashable, cells: NumericCells, declared: TypeDeclaration | None
) -> Column:
    """Return the column `name` of `table` with the `declared` type, or else an inferred one.

    Raises:
        ProbekitError: A cell does not fit the type, or the type is ambiguous.
    """
    if isinstance(declared, str) and declared not in COLUMN_TYPES:
        raise ProbekitError(
            f"`column_types` gives {name!r} the type {declared!r}; expected one of "
            f"{', '.join(COLUMN_TYPES)}, or a list of ordered levels."
        )
    series = table.frame[name]
    if declared == "identifier" or (declared is None and is_identifier(table, name, cells)):
        labels = normalize_labels(get_cell_text(series))
        return Column("identifier", encode_levels(labels, sorted(labels.dropna().unique())))
    if is_timedelta64_dtype(series):
        return Column("continuous", series.dt.total_seconds().to_numpy(float))
    if declared is None and getattr(series.dtype, "ordered", False):
        declared = get_cell_text(pd.Series(series.cat.categories, dtype=object)).tolist()
    if declared is not None and not isinstance(declared, str):
        return _read_declared_levels(table, name, list(map(str, declared)))
    declared = cast(ColumnType | None, declared)
    if not cells.is_text.any() and declared != "nominal":
        column = _read_numbers(table, name, cells.numbers, declared)
        if declared is None and has_id_name(name) and column.type == "count":
            return Column("nominal", column.values)
        return column

    labels = normalize_labels(get_cell_text(series))
    filled = labels.dropna()
    is_date = is_datetime64_any_dtype(series) or (
        len(filled) and filled.head(100).str.lower().str.fullmatch(_DATE).mean() > 0.9
    )
    if declared == "time" or (is_date and declared is None):
        return Column("time", _parse_times(table, name, labels))
    return _read_text(table, name, cells, labels, declared)


def _read_numbers(
    table: ParsedTable, name: Hashable, numbers: Floats, declared: ColumnType | None
) -> Column:
    if (is_infinite := np.isinf(numbers)).any():
        raise ProbekitError(
            f"{table.format_cell(name, int(is_infinite.argmax()))}; expected a finite number. "
            "Correct the cell, or empty it."
        )
    notes = []
    if declared is None and (is_sentinel := find_sentinels(numbers)).any():
        codes = format_names([f"{code:g}" for code in np.unique(numbers[is_sentinel])])
        notes.append(f"Read {codes} in {name!r} as missing ({is_sentinel.sum():,} cells).")
        numbers = np.where(is_sentinel, np.nan, numbers)
    observed = numbers[~np.isnan(numbers)]
    if declared is None and (observed == 1).all() and 0.05 < len(observed) / len(numbers) < 0.95:
        notes.append(f"Read the empty cells of {name!r} as 0, because its only value is 1.")
        numbers = np.nan_to_num(numbers)
    is_count = not (observed % 1).any() and (observed >= 0).all()
    return Column(declared or ("count" if is_count else "continuous"), numbers, notes)


def _read_declared_levels(table: ParsedTable, name: Hashable, levels: list[str]) -> Column:
    text = get_cell_text(table.frame[name])
    if len({level.lower() for level in levels}) == len(levels):
        text, levels = text.str.lower(), [level.lower() for level in levels]
    codes = encode_levels(text, list(dict.fromkeys(levels)))
    if (is_unknown := np.isnan(codes) & normalize_labels(text).notna().to_numpy(bool)).any():
        raise ProbekitError(
            f"{table.format_cell(name, int(is_unknown.argmax()))}; expected one of the levels "
            f"{format_names(levels)} from `column_types`."
        )
    return Column("ordinal", codes)


def _read_text(
    table: ParsedTable,
    name: Hashable,
    cells: NumericCells,
    labels: pd.Series,
    declared: ColumnType | None,
) -> Column:
    filled = labels.dropna()
    levels = sorted(filled.unique())
    numbers = cells.numbers[np.isfinite(cells.numbers)]
    words = set(labels[cells.is_text].dropna())
    if len(numbers) and len(words) == 1 and words <= set(ZERO_WORDS) and declared != "nominal":
        return _read_zero_word(table, name, cells, declared)

    is_categorical = len(levels) <= min(MAX_LEVELS, max(2, len(labels) // _MIN_ROWS_PER_LEVEL))
    if declared == "ordinal" or (declared is None and is_categorical and len(levels) > 1):
        is_censored = len(np.unique(numbers)) > _MAX_DOSE_LEVELS and declared is None
        if not is_censored and (ordered := sort_levels(levels)):
            note = f"Read {name!r} as the ordered categories {format_names(ordered)}."
            return Column("ordinal", encode_levels(labels, ordered), [note])
    if declared == "ordinal":
        raise ProbekitError(
            f"The order of the levels of {name!r} ({format_names(levels)}) is unknown. "
            f"List them in ascending order in `column_types={name}=LEVEL<LEVEL<…`."
        )
    pattern = r"[-+]?[\d.,]+" if is_categorical else _NUMBER_WITH_AFFIXES
    is_numeric = 2 * max(len(numbers), filled.str.lower().str.fullmatch(pattern).sum()) >= len(
        filled
    )
    if declared != "nominal" and (declared or is_numeric):
        raise ProbekitError(
            f"{table.format_cell(name, int(cells.is_text.argmax()))}, which is not a number. "
            "Write a number there or empty the cell. If the column holds categories, pass "
            f"`column_types={name}=nominal`."
        )
    codes = encode_levels(labels, levels)
    if declared is None:
        check_not_targets(table, name)
        if not is_categorical:
            return Column("identifier", codes)
    elif len(levels) > MAX_LEVELS:
        raise ProbekitError(
            f"Column {name!r} has {len(levels):,} categories; the limit is {MAX_LEVELS}. "
            "Merge some, or pass it as `group_column`."
        )
    if len(levels) == 1 and 0.05 < len(filled) / len(labels) < 0.95:
        note = f"Read {name!r} as 1 where it is {levels[0]!r}, and 0 where it is empty."
        return Column("ordinal", labels.notna().to_numpy(float), [note])
    notes = [f"Read {name!r} as the categories {format_names(levels)}."] if len(levels) > 1 else []
    return Column("nominal", codes, notes)


def _read_zero_word(
    table: ParsedTable, name: Hashable, cells: NumericCells, declared: ColumnType | None
) -> Column:
    """Read a numeric column with a word such as "none", which means zero or missing."""
    row_index = int(cells.is_text.argmax())
    word = str(table.frame[name].iloc[row_index]).strip()
    numbers = np.unique(cells.numbers[np.isfinite(cells.numbers)])
    is_dose = len(numbers) <= _MAX_DOSE_LEVELS and numbers.min() > 0
    if declared or is_dose:
        column = _read_numbers(table, name, np.where(cells.is_text, 0, cells.numbers), declared)
        return Column(column.type, column.values, [f"Read {word!r} in {name!r} as 0."])
    is_measurement = len(numbers) > _MAX_DOSE_LEVELS and (numbers % 1).any()
    if word.lower() == "none" and (numbers.min() < 0 or (word == "None" and is_measurement)):
        return _read_numbers(table, name, cells.numbers, None)
    raise ProbekitError(
        f"{table.format_cell(name, row_index)}, which could mean 0 or a missing value. "
        f"Pass `column_types={name}=continuous` for 0, or empty those cells."
    )


def _parse_times(table: ParsedTable, name: Hashable, labels: pd.Series) -> Floats:
    """Return the rank of each cell's date or time. Only their order is used."""
    levels = pd.Series(labels.dropna().unique(), dtype=object).str.upper()
    is_year_first = levels.str.match(r"\d{4}").all()
    readings = []
    for is_day_first in [False] if is_year_first else [False, True]:
        for time_format in "ISO8601" if is_year_first else None, "mixed":
            with warnings.catch_warnings(action="ignore"):
                times = pd.to_datetime(
                    levels, errors="coerce", dayfirst=is_day_first, format=time_format, utc=True
                )
            if times.notna().all():
                readings.append((time_format == "mixed", times))
                break
    if not readings:
        invalid = labels.dropna().unique()[int(times.isna().argmax())]
        raise ProbekitError(
            f"{table.format_cell(name, int(labels.eq(invalid).fillna(False).argmax()))}; expected "
            f"a date such as 2020-12-31. Correct it, or pass `column_types={name}=identifier`."
        )
    # Of day-first and month-first, prefer a consistent format, and then the shorter period.
    _, times = min(readings, key=lambda reading: (reading[0], np.ptp(reading[1])))
    ranks = dict(zip(labels.dropna().unique(), times.rank(method="dense"), strict=True))
    return np.asarray(labels.map(ranks).to_numpy(float, na_value=np.nan))


def has_time_name(name: Hashable) -> bool:
    pattern = r"(t|time|timestamp|date|year|quarter|month|week|day|hour|period|wave|visit|step)s?"
    return bool(
        re.fullmatch(rf"{pattern}([-_ .]?(index|point|step|no|number))?", str(name).lower())
    )
