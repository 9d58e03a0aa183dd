"""Parse the cells of a table as numbers."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import is_complex_dtype, is_numeric_dtype

from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError
from probekit.io.cells import MISSING_MARKERS, DecimalMark, ParsedTable, get_cell_text

_BOOLEANS = {"yes": "1", "true": "1", "y": "1", "no": "0", "false": "0", "n": "0"}
_PLAIN_NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
_UNIT = r"[%$€£¥]|[a-zµμ°][a-zµμ°/²³]{0,7}"
_CERTAIN_POINT = r"\d\.(?:\d{1,2}|\d{4,})$"
_GROUP_SPACES = " '’\u00a0\u202f"
_MARKS: dict[DecimalMark, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}


@dataclass(frozen=True, eq=False)
class NumericCells:
    """A column's numbers [rows], with NaN where a cell is missing or `is_text`."""

    numbers: Floats
    is_text: Bools

    def select_rows(self, is_selected: Bools) -> NumericCells:
        return NumericCells(self.numbers[is_selected], self.is_text[is_selected])


def parse_numbers(table: ParsedTable) -> dict[Hashable, NumericCells]:
    """Parse every column. Columns with an unambiguous decimal mark decide it for the others.

    Raises:
        ProbekitError: A mark could be a decimal mark or a thousands separator.
    """
    parsed: dict[Hashable, NumericCells] = {}
    ambiguous: dict[Hashable, tuple[pd.Series, dict[DecimalMark, NumericCells]]] = {}
    observed_marks: set[DecimalMark] = set()
    for name, cells in table.frame.items():
        if is_numeric_dtype(cells) and not is_complex_dtype(cells):
            numbers = cells.to_numpy(float, na_value=np.nan)
            parsed[name] = NumericCells(numbers, np.zeros(len(cells), dtype=bool))
            continue
        text = _normalize_number_text(get_cell_text(cells, table.decimal))
        if table.decimal or not text.str.contains("[.,]").any():
            parsed[name] = _parse_column(text, table.decimal or "point")
            continue
        readings: dict[DecimalMark, NumericCells] = {"point": _parse_column(text, "point")}
        if text.str.contains(",").any() or not text.str.contains(_CERTAIN_POINT).any():
            readings["comma"] = _parse_column(text, "comma")
        text_counts = {mark: reading.is_text.sum() for mark, reading in readings.items()}
        marks = [mark for mark in readings if text_counts[mark] == min(text_counts.values())]
        parsed[name] = readings[marks[0]]
        if len(marks) > 1:
            ambiguous[name] = text, readings
        elif 2 * text_counts[marks[0]] < (text != "").sum():
            observed_marks.add(marks[0])
    for name, (text, readings) in ambiguous.items():
        parsed[name] = readings[_select_mark(table, name, text, readings, observed_marks)]
    return parsed


def _normalize_number_text(text: pd.Series) -> pd.Series:
    """Return lowercase cells without units or grouping spaces, and "" for missing cells."""
    text = text.str.lower()
    text = text.mask(text.isin(MISSING_MARKERS), "")
    if text.str.fullmatch(f"{_PLAIN_NUMBER}|").all():
        return text
    if text.isin([*_BOOLEANS, "0", "1", ""]).all():
        return text.replace(_BOOLEANS)
    text = text.str.removeprefix("'").str.replace("−", "-")
    text = text.str.replace(r"^\(([$€£¥]?[\d.,]+)\)$", r"-\1", regex=True)  # accounting format
    text = text.str.replace(r"^(-?)([$€£¥])\s*(.*)$", r"\1\3\2", regex=True)
    with_digits = text[text.str.contains(r"\d") & (text != "0")]
    unit_pattern = rf"^([-+]?[\d.,{_GROUP_SPACES}]*\d)[{_GROUP_SPACES}]*({_UNIT})$"
    if (
        with_digits.str.fullmatch(unit_pattern).all()
        and with_digits.str.replace(unit_pattern, r"\2", regex=True).nunique() == 1
    ):
        text = text.str.replace(unit_pattern, r"\1", regex=True)
    is_spaced = text.str.fullmatch(_get_grouped_pattern(_GROUP_SPACES, ".,"))
    return text.mask(is_spaced, text.str.replace(f"[{_GROUP_SPACES}]", "", regex=True))


def _get_grouped_pattern(separators: str, decimal_marks: str) -> str:
    groups = rf"(?:(?:[{separators}]\d{{3}})+|(?:[{separators}]\d\d)+[{separators}]\d{{3}})"
    return rf"[-+]?[1-9]\d{{0,2}}{groups}(?:[{decimal_marks}]\d*)?"


def _parse_column(text: pd.Series, mark: DecimalMark) -> NumericCells:
    decimal_mark, separator = _MARKS[mark]
    has_separator = text.str.contains(separator, regex=False)
    if has_separator.any():
        is_grouped = text.str.fullmatch(_get_grouped_pattern(separator, decimal_mark))
        text = text.str.replace(separator, "").mask(has_separator & ~is_grouped, "text")
    text = text.str.replace(decimal_mark, ".")
    is_number = text.str.fullmatch(_PLAIN_NUMBER)
    numbers = text.where(is_number, "nan").astype("float64[pyarrow]")
    return NumericCells(
        numbers.to_numpy(float, na_value=np.nan), (~is_number & (text != "")).to_numpy(bool)
    )


def _select_mark(
    table: ParsedTable,
    name: Hashable,
    text: pd.Series,
    readings: dict[DecimalMark, NumericCells],
    observed_marks: set[DecimalMark],
) -> DecimalMark:
    """Select the decimal mark of a column that is equally valid under both."""
    point, comma = readings["point"].numbers, readings["comma"].numbers
    differs = (point != comma) & ~(np.isnan(point) & np.isnan(comma))
    if not differs.any() or 2 * readings["point"].is_text.sum() > len(text):
        return "point"
    marked = text[differs]
    fractional: DecimalMark = "comma" if marked.str.contains(",").all() else "point"
    has_integers = text.str.fullmatch(r"[-+]?[1-9]\d*").any()
    # A program that writes 850 without decimals would write 1.25, not 1.250.
    looks_grouped = text.str.fullmatch(r"[-+]?\d{3}").any() and marked.str.endswith("0").any()
    mark: DecimalMark | None = None
    if len(observed_marks) == 1:
        (mark,) = observed_marks
    elif table.prefers_point and (fractional == "point" or not has_integers):
        mark = "point"
    elif not has_integers:
        mark = fractional  # the two readings differ only in their unit
    if mark and not (mark == fractional and looks_grouped):
        return mark
    row_index = int(differs.argmax())
    raise ProbekitError(
        f"{table.format_cell(name, row_index)}, which could be {point[row_index]:g} "
        f"(`decimal=point`) or {comma[row_index]:g} (`decimal=comma`). Pass one of them."
    )


def find_sentinels(numbers: Floats) -> Bools:
    """Flag missing-value codes such as -999 or 99 that lie far outside the other values."""
    magnitudes = np.abs(numbers)
    nines = 10.0 ** np.arange(2, 10)
    codes = np.append(nines - [[1], [2], [3], [0.1], [0.01]], (nines - 1) / 9 * [[7], [8]])
    is_code = np.isin(magnitudes, codes)
    is_sentinel = np.zeros(len(numbers), dtype=bool)
    others = numbers[np.isfinite(numbers) & ~is_code]
    for code in np.unique(numbers[is_code | (magnitudes == 1) | (magnitudes == 9)]):
        is_match, rest = numbers == code, others[others != code]
        if not len(rest) or (value_range := np.ptp(rest)) == 0:
            continue
        gap, is_repeated = max(rest.min() - code, code - rest.max()), is_match.sum() > 1
        has_opposite_sign = (rest * code <= 0).all() and is_repeated
        if abs(code) < 10:
            is_isolated = has_opposite_sign and gap > 1 and len(np.unique(rest)) > 2
            is_isolated = is_isolated and (abs(code) == 9 or len(np.unique(rest)) > 10)
        else:
            is_isolated = has_opposite_sign or gap > value_range * (1 if is_repeated else 5)
        is_sentinel |= is_match & is_isolated
    return is_sentinel
