"""Write CSV whose text cells a spreadsheet does not evaluate."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd


def _escape_cell(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def format_csv(
    rows: Sequence[Mapping[str, Any]] | pd.DataFrame, columns: Sequence[str] | None = None
) -> str:
    """Return `rows` as CSV text with a header. `columns` selects and orders the columns."""
    frame = pd.DataFrame(rows, columns=columns)
    for name in frame.select_dtypes(exclude="number"):
        frame[name] = frame[name].map(_escape_cell)
    return str(frame.rename(columns=_escape_cell).to_csv(index=False, lineterminator="\n"))
