"""The label that an encoder is given for each row."""

import zlib
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError

Label = Literal["constant", "random", "variable"]
LABEL_BINS = 5


def make_labels(
    values: Floats, intervened: Bools, label: Label
) -> tuple[NDArray[np.int64], int | None]:
    """Return one table's class per row and, for `label=variable`, the binned variable's index.

    Random choices are seeded by the order of the table's values, so that they depend on neither
    the batch nor the units.
    """
    if label not in get_args(Label):
        raise ProbekitError(f"There is no label {label!r}. Use constant, random or variable.")
    if label == "constant":
        return np.zeros(len(values), dtype=np.int64), None
    rng = np.random.default_rng(
        zlib.crc32(values.argsort(0, kind="stable").astype("<i8").tobytes())
    )
    if label == "random":
        return rng.integers(2, size=len(values)), None
    # The target token has no flag, so prefer a variable that needs none.
    unflagged = np.flatnonzero(~intervened.any(0))
    variable = int(rng.choice(unflagged) if len(unflagged) else rng.integers(values.shape[1]))
    column = values[:, variable]
    cuts = np.quantile(column, np.arange(1, LABEL_BINS) / LABEL_BINS)
    return np.searchsorted(cuts, column), variable
