"""A table of unparsed cells, and the text operations that every reader and parser shares."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pandas as pd

from probekit.errors import ProbekitError

type DecimalMark = Literal["point", "comma"]

UNNAMED = re.compile(r"Unnamed: [\d.]+")  # pandas' name for a column with an empty header
MISSING_MARKERS = (
    *("", "na", "n/a", "n.a.", "#n/a", "nan", "<na>", "null", "nat", "missing"),
    *("?", "-", "--", "–", "—", ".", "#div/0!", "#value!", "#num!", "#null!"),
)
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """Cells under unique column names.

    Attributes:
        frame: The cells. Its index holds the row numbers that messages show.
        origin: The file name or description that messages show.
        row_term: "line" for a text file, otherwise "row".
        decimal: The decimal mark that the user specified.
        prefers_point: Whether the format implies a decimal point, as comma-separated text does.
        notes: Descriptions of the rows that the reader removed.
    """

    frame: pd.DataFrame
    origin: str = "The table"
    row_term: str = "row"
    decimal: DecimalMark | None = None
    prefers_point: bool = True
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, "point", "comma"):
            raise ProbekitError(f"`decimal` is {self.decimal!r}; expected 'point' or 'comma'.")
        names = self.frame.columns.map(str)
        if names.has_duplicates:
            name = names[names.duplicated()][0]
            raise ProbekitError(f"{self.origin} has two columns named {name!r}. Rename one.")

    def format_row(self, row_index: int) -> str:
        return f"{self.row_term} {self.frame.index[row_index]}"

    def format_location(self, column: Hashable, row_index: int) -> str:
        return f"{self.origin}, {self.format_row(row_index)}, column {column!r},"

    def format_cell(self, column: Hashable, row_index: int) -> str:
        """Return the start of an error message: a cell's location and its text."""
        text = str(self.frame[column].iloc[row_index]).strip()
        content = repr(text[:40]) if text else "no value"
        return f"{self.format_location(column, row_index)} has {content}"

    def find_column(self, name: Hashable, parameter: str) -> Hashable:
        """Return the column that the value `name` of `parameter` refers to."""
        columns = self.frame.columns
        return columns[find_name_index(name, list(columns), f"`{parameter}`", "a column")]


def strip_control_characters(name: Hashable) -> str:
    """Replace the characters that are legal in neither XML nor a terminal with spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(name))


def format_names(names: Sequence[Hashable] | pd.Index) -> str:
    listed = ", ".join(map(strip_control_characters, names[:_MAX_LISTED_NAMES]))
    return listed + (", …" if len(names) > _MAX_LISTED_NAMES else "")


def fold_name(name: Hashable) -> str:
    """Return a key that ignores padding, case, and whether accents are separate characters."""
    return unicodedata.normalize("NFC", str(name)).strip().lower()


def find_name_index(
    name: Hashable, names: Sequence[Hashable], source: str, kind: str = "a variable"
) -> int:
    """Return the index of `name`, or of the only name with the same `fold_name`.

    Raises:
        ProbekitError: There is no such name. The message starts with `source`.
    """
    if name in names:
        return names.index(name)
    matches = [index for index, other in enumerate(names) if fold_name(other) == fold_name(name)]
    if len(matches) != 1:
        raise ProbekitError(
            f"{source} names {name!r}, which is not {kind}. Use one of {format_names(names)}."
        )
    return matches[0]


def unescape_cell(cell: str) -> str:
    """Remove padding, and the apostrophe that stops a spreadsheet from evaluating the cell."""
    cell = cell.strip()
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def format_value(value: Any, decimal: DecimalMark | None) -> str:
    """Convert a typed cell to text. A float never has 3 decimals, which could be a digit group."""
    if not isinstance(value, float):
        return str(value)
    text = re.sub(r"\.\d{3}$", r"\g<0>0", str(value).removesuffix(".0"))
    return text.replace(".", ",") if decimal == "comma" else text


def get_cell_text(cells: pd.Series, decimal: DecimalMark | None = None) -> pd.Series:
    """Return the cells as stripped strings, with "" for null values."""
    if cells.dtype == object or isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object).map(partial(format_value, decimal=decimal), "ignore")
    text = cells.astype("string").fillna("").str.strip()
    return text.str.replace(r"^'([-+=@])", r"\1", regex=True)
