"""Read CSV, TSV, Parquet and workbook files into named columns of cells."""

import csv
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count, islice
from pathlib import Path
from statistics import mode

import chardet
import pandas as pd
import pyarrow.parquet
from clevercsv import Detector
from python_calamine import (
    CalamineSheet,
    CalamineWorkbook,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from probekit.errors import ProbekitError
from probekit.io.cells import (
    DecimalMark,
    ParsedTable,
    find_name_index,
    format_value,
    unescape_cell,
)
from probekit.io.headers import find_header, is_number

MAX_BYTES, MAX_CELLS, MAX_ROWS, MAX_COLUMNS = 250_000_000, 12_000_000, 500_000, 1000
WORKBOOK_SUFFIXES, PARQUET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
_SAMPLE_ROW_COUNT = 100
_MAX_XML_BYTES = 60 * MAX_CELLS
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252", "cp1251", "cp932", "gb18030", "cp949")
# A single high byte, as in °C, and accented letters in a word, as in créé, both fit cp1252.
_ENCODING_EVIDENCE = re.compile(
    rb"[\x81-\x9f]|[\x80-\xbf][\x80-\xff]|[\x80-\xff][\x80-\xbf]"
    rb"|(?<![A-Za-z\xc0-\xff])([\xc0-\xff])\1*+[\xc0-\xff]++(?![A-Za-z])"  # a word without ASCII
    rb"|([\xc0-\xff])(?!\2)[\xc0-\xff]{3}"
)
_NON_ASCII_WORD = re.compile(rb"[A-Za-z]{0,20}[\x80-\xff][^,;\t\r\n]*")

type NumberedRow = tuple[int, list[str]]
type ShapeCheck = Callable[[int, int], None]  # raises for too many rows or columns


def read_file(
    path: Path,
    *,
    header_row: int | None = None,
    sheet: str | None = None,
    decimal: DecimalMark | None = None,
    max_rows: int = MAX_ROWS,
    max_columns: int = MAX_COLUMNS,
) -> ParsedTable:
    """Read the table in a file, without interpreting its cells.

    Args:
        path: A delimited text file, a Parquet file or a workbook.
        header_row: The 1-based row with the column names, or 0 for none. Default: detected.
        sheet: A workbook's sheet. Default: its only visible sheet with a table.
        decimal: The decimal mark. Default: detected for each column.
        max_rows: Longer files are rejected before they are parsed.
        max_columns: Wider files are rejected before they are parsed.

    Raises:
        ProbekitError: The file is absent, too large, malformed or ambiguous.
    """
    if not path.is_file():
        raise ProbekitError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise ProbekitError(f"{path} is over {MAX_BYTES // 10**6} MB. Use fewer rows.")
    if header_row is not None and header_row not in range(MAX_ROWS):
        raise ProbekitError(f"`header_row` is {header_row!r}; expected a row number, or 0.")

    def check_shape(row_count: int, column_count: int) -> None:
        for size, limit, unit in (
            (row_count - _SAMPLE_ROW_COUNT, max_rows, "rows"),  # allows for title rows
            (column_count, max_columns, "columns"),
            (row_count * column_count, MAX_CELLS, "cells"),
        ):
            if size > limit:
                raise ProbekitError(f"{path} has over {limit:,} {unit}. Use fewer rows or columns.")

    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        worksheet = _open_sheet(path, sheet)
        check_shape(worksheet.height, worksheet.width)
        cells = ([format_value(cell, decimal) for cell in row] for row in worksheet.to_python())
        first_row = (worksheet.start or (0, 0))[0] + 1
        frame, notes = _build_frame(path, enumerate(cells, first_row), header_row)
        return ParsedTable(frame, str(path), "row", decimal, notes=notes)
    if sheet is not None:
        raise ProbekitError(f"`sheet` applies to workbooks, and {path} is not one. Omit it.")
    if suffix in PARQUET_SUFFIXES:
        return ParsedTable(_read_parquet(path, check_shape), str(path), decimal=decimal)
    return _read_text(path, header_row, decimal, check_shape)


def _read_text(
    path: Path, header_row: int | None, decimal: DecimalMark | None, check_shape: ShapeCheck
) -> ParsedTable:
    with path.open(encoding="latin-1") as file:  # any encoding's line ends and digits are visible
        lines = filter(re.compile("[0-9A-Za-z]").search, file)
        row_count = sum(1 for _ in islice(lines, 2 * MAX_ROWS))
    check_shape(row_count, 1)
    detected = chardet.detect(
        _sample_words(path), include_encodings=_ENCODINGS, empty_input_encoding="cp1252"
    )
    try:
        with path.open(encoding=detected["encoding"] or "utf-8") as file:
            sample = list(islice(file, _SAMPLE_ROW_COUNT // 2))
            if "\0" in (text := "".join(sample)):
                raise UnicodeError
            dialect = Detector().detect(text[:30_000], list(",;\t|"), method="consistency")
            delimiter = (dialect and dialect.delimiter) or ","
            widths = (re.sub('"[^"]*"', "", line).count(delimiter) + 1 for line in sample)
            check_shape(row_count, max(widths, default=0))
            rows = _parse_lines(path, chain(sample, file), delimiter)
            frame, notes = _build_frame(path, rows, header_row)
    except UnicodeError as error:
        raise ProbekitError(
            f"{path} is not text. Save the table as CSV in UTF-8, Parquet or xlsx."
        ) from error
    return ParsedTable(frame, str(path), "line", decimal, delimiter == ",", notes)


@contextmanager
def convert_parser_error(path: Path, file_format: str) -> Iterator[None]:
    """Raise `ProbekitError` for a damaged file, on which libraries raise errors of any type."""
    try:
        yield
    except ProbekitError, MemoryError, PermissionError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:120]
        raise ProbekitError(f"{path} is not {file_format} ({cause}). Save it again.") from error


def _read_parquet(path: Path, check_shape: ShapeCheck) -> pd.DataFrame:
    with convert_parser_error(path, "a valid Parquet file"):
        metadata = pyarrow.parquet.read_metadata(path)
        check_shape(metadata.num_rows, metadata.num_columns)
        frame = pd.read_parquet(path)
    return expose_index(frame).set_axis(range(1, len(frame) + 1))


def expose_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Copy the index levels that are named or hold dates into columns, as saving to CSV does."""
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and isinstance(values, pd.DatetimeIndex | pd.PeriodIndex):
            name = "date"
        if name is not None and name not in frame.columns:
            frame = frame.copy(deep=False)
            frame[name] = values
    return frame


def _open_sheet(path: Path, sheet_name: str | None) -> CalamineSheet:
    with convert_parser_error(path, "a workbook"):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > _MAX_XML_BYTES:
                    raise ProbekitError(
                        f"{path} expands to over {_MAX_XML_BYTES // 10**6} MB. Use fewer rows."
                    )
        with CalamineWorkbook.from_path(path) as workbook:
            if sheet_name is None:
                names = [
                    metadata.name
                    for metadata in workbook.sheets_metadata
                    if metadata.visible == SheetVisibleEnum.Visible
                    and metadata.typ == SheetTypeEnum.WorkSheet
                ]
            else:
                names = workbook.sheet_names
                names = [names[find_name_index(sheet_name, names, "`sheet`", "a sheet")]]
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in names]
    if not sheets:
        raise ProbekitError(f"{path} has no visible worksheet. Pass `sheet`.")
    sheet, *others = sorted(sheets, key=lambda sheet: -sheet.height * sheet.width)
    for other in others:
        # Cover pages and notes are much smaller than the table, and have few numeric rows.
        numeric_rows = (
            any(isinstance(cell, float) for cell in row) for row in other.to_python(nrows=50)
        )
        is_large = 4 * other.height * other.width > sheet.height * sheet.width
        if is_large or (other.width > 1 and sum(numeric_rows) >= 20):
            raise ProbekitError(
                f"{path} has tables on the sheets {sheet.name!r} and {other.name!r}. "
                "Select one with `sheet`."
            )
    return sheet


def _sample_words(path: Path) -> bytes:
    """Return a file's non-ASCII words, which its digits would outweigh in encoding detection."""
    with path.open("rb") as file:
        if b"\0" in (start := file.read(1024)):  # UTF-16 cannot be split at single bytes
            return start
        file.seek(0)
        lines = (line for line in file if not line.isascii() and _ENCODING_EVIDENCE.search(line))
        return b" ".join(islice(chain.from_iterable(map(_NON_ASCII_WORD.findall, lines)), 1000))


def _parse_lines(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[NumberedRow]:
    reader, start_line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    try:
        for row in reader:
            if reader.line_num > start_line and _contains_rows(row, delimiter):
                raise csv.Error(f"a quoted cell extends over the rows up to line {reader.line_num}")
            yield start_line, row
            start_line = reader.line_num + 1
    except csv.Error as error:
        raise ProbekitError(
            f"{path}, line {start_line}, is not valid CSV: {error}. "
            'Remove the stray quote ("), or close it.'
        ) from error


def _contains_rows(row: list[str], delimiter: str) -> bool:
    """Return whether a multi-line cell has the delimiters of a whole row, unlike a comment."""
    for cell in row:
        if "\n" in cell and cell.count(delimiter) >= max(1, len(row) - 1):
            fields = cell.replace("\n", delimiter).split(delimiter)
            is_prose = delimiter + " " in cell and not any(map(is_number, fields))
            if not is_prose:
                return True
    return False


def _build_frame(
    path: Path, numbered_rows: Iterable[NumberedRow], header_row: int | None
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return the data rows under their column names, and notes on the rows that were skipped."""
    filled_rows = ((number, row) for number, row in numbered_rows if "".join(row).strip())
    sample = dict(islice(filled_rows, _SAMPLE_ROW_COUNT + (header_row or 0)))
    header_number, first_data_row = find_header(sample, header_row, str(path))
    notes, repeated_header = [], None
    if header_number is None:
        header = [f"x{index}" for index in range(len(sample[first_data_row]))]
        notes.append(f"Named the columns x0, x1, …, because row {first_data_row} is data.")
    else:
        header = list(map(unescape_cell, sample[header_number]))
        if not all(map(is_number, filter(None, header))):  # a data row can equal a numeric header
            repeated_header = sample[header_number]  # as in concatenated files
        if first_data_row > header_number + 1:
            notes.append(f"Left out row {first_data_row - 1}: it holds units.")
    all_rows = chain(sample.items(), filled_rows)
    rows = {n: row for n, row in all_rows if n >= first_data_row and row != repeated_header}
    for number in list(islice(reversed(rows), _SAMPLE_ROW_COUNT)):
        first_cell, *other_cells = rows[number]
        if is_number(first_cell) or "".join(other_cells).strip():
            break
        notes.append(f"Left out row {number}: it is a footnote.")
        del rows[number]
    min_width = min(mode(map(len, rows.values())), len(header)) if rows else 0
    for number, row in rows.items():
        if len(row) < min_width or "".join(row[len(header) :]).strip():
            raise ProbekitError(
                f"{path}, line {number}, has {len(row)} cells under {len(header)} column names. "
                "Write one cell per column in every row, or pass `header_row`."
            )
        row[len(header) :] = [""] * (len(header) - len(row))  # truncates or pads
    unused_names = (f"Unnamed: {n}" for n in count() if f"Unnamed: {n}" not in header)
    names = [name or next(unused_names) for name in header]
    frame = pd.DataFrame(list(rows.values()), index=list(rows), columns=names, dtype="string")
    # A trailing delimiter or a margin leaves a column with neither a name nor cells.
    is_used = [
        bool(name or (frame.iloc[:, index].str.strip() != "").any())
        for index, name in enumerate(header)
    ]
    return frame.loc[:, is_used], tuple(notes)
