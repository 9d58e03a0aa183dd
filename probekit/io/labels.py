"""Recognize columns that label rows instead of measuring them."""

import re
from collections.abc import Hashable

import numpy as np

from probekit.errors import ProbekitError
from probekit.io.cells import MISSING_MARKERS, UNNAMED, ParsedTable, get_cell_text
from probekit.io.parsing import NumericCells

_ID_NAME = re.compile(r"(?i:index|idx|id|id[_ .].*|.*[-_ .]id|row|no\.?|nr\.?|#|obs)|.*[a-z]I[Dd]")
_ENTITY_NAME = re.compile(
    r"(subject|subj|participant|patient|person|individual|respondent|animal|mouse|rat|firm|company"
    r"|user|customer|student|donor|sample|record|row|case)"
    r"[-_ .]?(id|no\.?|nr|num|number|code|name)?",
    re.IGNORECASE,
)
MAX_CATEGORY_IDS = 10  # a column such as site_id with this many values or fewer is a variable
_MIN_ENTITY_COUNT = 5


def has_id_name(name: Hashable) -> bool:
    return bool(_ID_NAME.fullmatch(str(name).strip()))


def is_identifier(table: ParsedTable, name: Hashable, cells: NumericCells) -> bool:
    """Return whether a column is a saved index, or has an identifier's name and content.

    Raises:
        ProbekitError: A column has measurements but no name.
    """
    is_unnamed = bool(UNNAMED.fullmatch(str(name)))
    is_entity = bool(_ENTITY_NAME.fullmatch(str(name).strip())) or str(name).lower() == "id"
    if not (is_unnamed or is_entity or has_id_name(name)):
        return False
    text = get_cell_text(table.frame[name])
    is_fractional = bool((cells.numbers[np.isfinite(cells.numbers)] % 1).any())
    if not is_unnamed:
        min_count = _MIN_ENTITY_COUNT if is_entity else MAX_CATEGORY_IDS + 1
        return not is_fractional and text.nunique() >= min(min_count, len(text))
    is_first = name == table.frame.columns[0]
    if not (is_first or text.str.lower().isin(MISSING_MARKERS).all()) and (
        is_fractional or not text.is_unique
    ):
        number = table.frame.columns.get_loc(name) + 1
        raise ProbekitError(
            f"Column {number} of {table.origin} has no name. Name it, or delete it."
        )
    return True
