"""Z-scores, and the detection of linearly dependent columns."""

import dataclasses

import numpy as np

from probekit.data.tables import Floats, Table

# In standard deviations. Causal data often has correlations above 0.9999, and those are not exact.
_MAX_EXACT_RESIDUAL = 1e-10


def standardize(values: Floats) -> Floats:
    """Z-score each column over its rows. A constant column becomes exactly zero.

    A missing cell (NaN) counts as the mean of its column.
    """
    values = fill_missing_cells(values)
    # Scaling by a power of two is exact, and keeps squares from overflowing or underflowing.
    scaled = np.ldexp(values, -np.frexp(np.abs(values).max(-2, keepdims=True))[1])
    centered = scaled - scaled[..., :1, :]
    centered -= centered.mean(-2, keepdims=True)
    std = np.sqrt(np.square(centered).mean(-2, keepdims=True))
    return centered / np.where(std > 0, std, 1)


def fill_missing_cells(values: Floats) -> Floats:
    """Replace each NaN in `values` [..., rows, variables] with the mean of its column."""
    if not (is_missing := np.isnan(values)).any():
        return values
    counts = np.maximum((~is_missing).sum(-2, keepdims=True), 1)
    means = np.nansum(values / counts, -2, keepdims=True)
    # The rounding error of a mean would make a constant column vary.
    means = np.fmin(means, np.fmax.reduce(values, -2, keepdims=True))
    means = np.fmax(means, np.fmin.reduce(values, -2, keepdims=True))
    return np.where(is_missing, means, values)


def impute_table(table: Table) -> Table:
    """Return `table` with its missing cells filled as they are for an encoder."""
    return dataclasses.replace(table, values=fill_missing_cells(table.values))


def find_redundancy(values: Floats) -> tuple[int, list[int]] | None:
    """Return a column that is an exact linear function of others, and those columns, or None.

    It returns the column with the largest weight, such as a sum and not one of its terms, and the
    later one in a tie. A constant column is a function of no other column.
    """
    factor = np.asarray(np.linalg.qr(standardize(values), mode="r"))
    residual_std = np.zeros(values.shape[1])
    residual_std[: len(factor)] = np.abs(np.diagonal(factor)) / np.sqrt(len(values))
    if residual_std.min() >= _MAX_EXACT_RESIDUAL:
        return None
    last = int(np.argmax(residual_std < _MAX_EXACT_RESIDUAL))
    weights = np.abs([*np.linalg.lstsq(factor[:, :last], factor[:, last], rcond=None)[0], 1])
    column = int(np.flatnonzero(weights > (1 - 1e-6) * weights.max())[-1])
    involved = np.flatnonzero(weights > 1e-7 * weights.max()).tolist()
    return column, [index for index in involved if index != column]
