"""Locate the header among a file's first rows."""

import re
from collections.abc import Callable, Mapping
from itertools import pairwise

from probekit.errors import ProbekitError
from probekit.io.cells import MISSING_MARKERS, format_names, unescape_cell

type Rows = Mapping[int, list[str]]  # the non-empty rows, by their 1-based number in the file

_NUMBER = re.compile(r"'?[-+−]?[$€£]?\s?(\d[\d.,'’\s]*|[.,]\d+)([eE][-+]?\d+)?\s?[%$€£]?")
_UNIT = re.compile(r"[(\[].*[)\]]|")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def _is_text(cell: str) -> bool:
    return cell.lower() not in MISSING_MARKERS and not is_number(cell)


def _approximate_number(cell: str) -> float:
    """Return the cell's magnitude, reading its first mark as the decimal mark."""
    match = re.search(r"-?\d*[.,]?\d+", cell.replace("−", "-"))
    return float(match[0].replace(",", ".")) if match else 0.0


def find_header(sample: Rows, header_row: int | None, origin: str) -> tuple[int | None, int]:
    """Return the row number of the header, or None if it has none, and of the first data row.

    Args:
        sample: The file's first rows. Its second half defines which columns are numeric.
        header_row: The header's row number if the user specified it, or 0 for no header.
        origin: The file name that messages show.

    Raises:
        ProbekitError: The rows are not a table, or more than one reading is plausible.
    """
    width = max(map(len, sample.values()), default=0)
    rows = {
        number: [*map(unescape_cell, row), *[""] * (width - len(row))]
        for number, row in sample.items()
    }
    wide_rows = [row for row in rows.values() if sum(map(bool, row)) > 1]
    if not wide_rows:
        raise ProbekitError(
            f"{origin} is not a table. Separate two or more columns by commas, semicolons or tabs."
        )
    body = zip(*wide_rows[len(wide_rows) // 2 :], strict=True)
    used = {index: cells for index, cells in enumerate(body) if any(cells)}
    numeric = [
        index
        for index, cells in used.items()
        if sum(map(is_number, cells)) > 4 * sum(map(_is_text, cells))
    ]
    coverage = {number: sum(bool(row[index]) for index in used) for number, row in rows.items()}

    def count_cells(number: int, predicate: Callable[[str], bool]) -> int:
        return sum(predicate(rows[number][index]) for index in numeric)

    table_rows = [
        number
        for number, (first_cell, *_) in rows.items()
        if 2 * coverage[number] > len(used)
        and not (first_cell.startswith("# ") or first_cell.endswith(":"))  # metadata
    ]
    data_rows = (n for n in table_rows if count_cells(n, is_number) > count_cells(n, _is_text))
    first_data_row = next(data_rows, max(rows) + 1)

    def is_bracketed(number: int) -> bool:
        return 0 < len(numeric) == count_cells(number, lambda cell: bool(_UNIT.fullmatch(cell)))

    def skip_units(header: int) -> int:
        """Return the row after the header, or after a row of units that follows the header."""
        following = next((number for number in rows if number > header), header)
        is_text = count_cells(following, _is_text) and not count_cells(following, is_number)
        has_units = is_text and (header_row or is_bracketed(following))
        return (following if has_units else header) + 1

    if header_row == 0:
        return None, min(table_rows or rows)
    if header_row is not None:
        if header_row not in rows:
            raise ProbekitError(
                f"`header_row` is {header_row}, which is not a non-empty row of {origin}. "
                "Count rows from 1, or pass 0 if there is no header."
            )
        return header_row, skip_units(header_row)

    # A header may leave one cell empty, above an index. A title fills fewer cells.
    def rank_header(number: int) -> tuple[int, bool]:
        has_index = not rows[number][min(used)]
        return coverage[number] + has_index, not rows[number][0].startswith("#")

    candidates = [
        number
        for number in rows
        if number < first_data_row
        and coverage[number] >= max(2, len(used) - 1)
        and not is_bracketed(number)
        and not rows[number][0].endswith(":")
    ] or [n for n in rows if n == first_data_row - 1 and 2 * coverage[n] > len(used) > 2]
    if not candidates:
        if first_data_row not in rows:
            raise ProbekitError(f"{origin} has no row that names its columns. Pass `header_row`.")
        others = [row for number, row in rows.items() if number > first_data_row]
        if _is_numeric_header(rows[first_data_row], others, numeric, first_data_row, origin):
            return first_data_row, first_data_row + 1
        return None, first_data_row

    best_rank = max(map(rank_header, candidates))
    candidates = [number for number in candidates if rank_header(number) == best_rank]
    header = candidates[-1 if numeric else 0]
    if not numeric:
        repeat_count = sum(rows[header][index] in cells for index, cells in used.items())
        is_headerless = len(wide_rows) > 4 and 2 * repeat_count > len(used)
        return (None, header) if is_headerless else (header, header + 1)
    # A row with numbers under a row of names is data, such as "none,1.5" under "dose,response".
    candidates = [n for n in candidates if not count_cells(n, is_number)] or candidates[:1]
    header = candidates[-1]
    if header - 1 in candidates:
        raise ProbekitError(
            f"{origin} could have its column names in row {header - 1} "
            f"({format_names(sample[header - 1])}) or in row {header} "
            f"({format_names(sample[header])}). Pass `header_row={header - 1}` or "
            f"`header_row={header}`."
        )
    return header, skip_units(header)


def _is_numeric_header(
    row: list[str], others: list[list[str]], numeric: list[int], row_number: int, origin: str
) -> bool:
    """Return whether a first row that is mostly numbers holds names, such as years."""
    indices = [index for index in numeric if is_number(row[index])]
    numbers = [_approximate_number(row[index]) for index in indices]
    steps = {round(after - before, 9) for before, after in pairwise(numbers)}
    text_indices = [index for index, cell in enumerate(row) if _is_text(cell)]
    if any(row[index] == other[index] for index in text_indices for other in others):
        return False  # it contains a category of a later row
    outlier_count = 0
    for index, number in zip(indices, numbers, strict=True):
        column = [_approximate_number(other[index]) for other in others if is_number(other[index])]
        if column:
            margin = (max(column) - min(column)) / 2
            is_only_integer = number.is_integer() and not any(map(float.is_integer, column))
            is_in_range = min(column) - margin <= number <= max(column) + margin
            outlier_count += is_only_integer or not is_in_range
    is_atypical = 2 * outlier_count > len(indices) or (outlier_count and len(others) < 10)
    is_sequence = len(steps) == 1 and min(steps) > 0 and (len(numbers) > 2 or steps == {1})
    is_integer_sequence = is_sequence and all(row[index].isdecimal() for index in indices)
    if is_integer_sequence and (is_atypical or (numbers[0] == 0 and len(numbers) > 2)):
        return True
    is_atypical = is_atypical and len(others) >= 10 and len(set(numbers)) == len(numbers)
    if is_atypical and text_indices:
        return True
    if is_atypical or (is_sequence and len(numbers) > 2):
        raise ProbekitError(
            f"{origin}, row {row_number} ({format_names(row)}), could be column names or data. "
            f"Pass `header_row={row_number}` for names, or `header_row=0` for data."
        )
    return False
