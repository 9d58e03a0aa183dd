"""A table together with what is known about the process behind it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from probekit.config import compute_digest
from probekit.errors import ProbekitError

Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Split = Literal["train", "val", "test"]
ColumnType = Literal["continuous", "count", "ordinal", "nominal"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
FAMILY_KINDS = ("graph", "mechanism", "noise")
UNKNOWN = "unknown"
MAX_ROWS, MAX_VARIABLES = 10_000, 500  # TabPFN v2's own limits


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Raw values and intervention flags, both [rows, variables].

    `adjacency[i, j]` is true for an edge i → j, and None if the graph is not known.
    `graph`, `mechanism` and `noise` name the families that the table was drawn from.
    `names` are its columns' names, and `origin` is the file that it came from.
    `ground_truth` holds further numeric arrays for targets to read. The built-in priors give
    `residuals` [rows, variables] and `coefficients` [variables, variables], NaN where undefined.
    `column_types` has one type per column, or is empty if they are not known. Nominal values are
    integer codes in arbitrary order. `confounded[i, j]` is true if a hidden variable is a common
    cause of i and j, and None if that is not known. The realistic prior gives both, and NaN for a
    missing cell.
    """

    values: Floats
    intervened: Bools
    adjacency: Bools | None = None
    graph: str = UNKNOWN
    mechanism: str = UNKNOWN
    noise: str = UNKNOWN
    names: tuple[str, ...] = ()
    origin: str = ""
    ground_truth: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    column_types: tuple[ColumnType, ...] = ()
    confounded: Bools | None = None

    def __repr__(self) -> str:
        parts = [" × ".join(map(str, np.shape(self.values))), self.origin]
        parts += [] if self.adjacency is None else [f"{np.count_nonzero(self.adjacency)} edges"]
        parts += [name for kind in FAMILY_KINDS if (name := getattr(self, kind)) != UNKNOWN]
        return f"<Table {', '.join(filter(None, parts))}>"

    @property
    def shape(self) -> tuple[int, int]:
        rows, variables = self.values.shape
        return rows, variables

    @property
    def columns(self) -> tuple[str, ...]:
        return self.names or tuple(f"x{index}" for index in range(self.shape[1]))


def validate_split(split: Split) -> Split:
    if split not in SPLITS:
        raise ProbekitError(f"There is no split {split!r}. Use train, val or test.")
    return split


def validate_table_key(split: Split, index: int) -> None:
    validate_split(split)
    if not (isinstance(index, Integral) and index >= 0):
        raise ProbekitError(f"`index` is {index!r}; expected a non-negative integer.")


def check_size(rows: int, variables: int, subject: str) -> None:
    if not (2 <= rows <= MAX_ROWS and 2 <= variables <= MAX_VARIABLES):
        raise ProbekitError(
            f"{subject} has {rows:,} rows and {variables:,} variables. "
            f"Give 2 to {MAX_ROWS:,} rows and 2 to {MAX_VARIABLES} variables."
        )


def validate_arrays(
    values: ArrayLike, intervened: ArrayLike | None, subject: str = "The table"
) -> tuple[Floats, Bools]:
    """Return finite values and 0/1 flags of one shape, [..., rows, variables]."""
    try:
        numbers = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ProbekitError(f"{subject} must hold only numbers: {error}.") from error
    if numbers.ndim < 2 or not numbers.size:
        raise ProbekitError(f"{subject} has shape {numbers.shape}, not [..., rows, variables].")
    check_size(numbers.shape[-2], numbers.shape[-1], subject)
    if not np.isfinite(numbers).all():
        index = tuple(np.argwhere(~np.isfinite(numbers))[0].tolist())
        raise ProbekitError(
            f"{subject} has {numbers[index]} at index {index}. Drop that row or fill in the value."
        )
    flags = np.zeros(numbers.shape, dtype=bool) if intervened is None else np.asarray(intervened)
    if flags.shape != numbers.shape or not ((flags == 0) | (flags == 1)).all():
        raise ProbekitError(
            f"{subject} needs `intervened` as true/false flags of shape {numbers.shape}, "
            f"but it has {flags.dtype} of shape {flags.shape}."
        )
    return numbers, flags.astype(bool)


def require_graphs(tables: Iterable[Table]) -> None:
    for table in tables:
        if table.adjacency is None:
            raise ProbekitError(
                f"{table.origin or 'A table'} has no true graph to score against. "
                "Give its edges with `truth`, or as `adjacency` in an .npz file."
            )


def digest_tables(tables: Iterable[Table]) -> str:
    """Return a digest of the tables' shapes, column names, values, flags and graphs."""
    parts = []
    for table in tables:
        arrays = table.values, table.intervened, table.adjacency
        parts += [repr((table.shape, table.columns)).encode()]
        parts += [array.tobytes() for array in arrays if array is not None]
    return compute_digest(*parts)
