"""The column types of synthetic tables."""

import numpy as np

from probekit.data.tables import Bools, ColumnType, Floats

MAX_ORDINAL_LEVELS = 10


def infer_column_types(values: Floats, is_nominal: Bools) -> tuple[ColumnType, ...]:
    """Return the type of each column of finite `values` [rows, variables].

    Apart from `is_nominal`, a type depends on the values alone, as it does for a user's table.
    It therefore carries no information about the mechanism that the values do not.
    """
    types: list[ColumnType] = ["nominal" if flag else "continuous" for flag in is_nominal]
    for index in np.flatnonzero((values == np.rint(values)).all(0) & ~is_nominal):
        levels = np.unique(values[:, index])
        if len(levels) <= MAX_ORDINAL_LEVELS:
            types[index] = "ordinal"
        elif levels[0] >= 0:
            types[index] = "count"
    return tuple(types)
