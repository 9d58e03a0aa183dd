"""Convert a user's columns to numbers, with categories and missing cells as the stock models do."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from probekit.data.preprocessing import standardize
from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError

_UNSEEN_CATEGORY = -1


def _encode_column(column: pd.Series, train_row_count: int | None, missing: float) -> Floats:
    is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
    column = column.astype(object).where(column.notna(), np.nan)
    if not is_categorical and is_numeric_dtype(column := column.infer_objects()):
        return column.to_numpy(float)
    categories = pd.Categorical(column[:train_row_count]).categories
    codes = column.map({value: code for code, value in enumerate(categories)}).astype(float)
    return codes.fillna(_UNSEEN_CATEGORY).where(column.notna(), missing).to_numpy()


def convert_columns(
    table: Any, missing_category: float, train_row_count: int | None = None
) -> Floats:
    """Return [..., rows, columns], with NaN for a missing number.

    A category becomes its rank among those of the first `train_row_count` rows, or -1 if they lack
    it, or `missing_category` if it is missing.

    Raises:
        ProbekitError: If `table` is ragged, or has an infinite cell.
    """
    try:
        if not isinstance(table, pd.DataFrame) and np.asarray(table).dtype.kind in "biuf":
            numbers = np.asarray(table, float)
        else:
            columns = pd.DataFrame(table).items()
            numbers = np.column_stack(
                [_encode_column(each, train_row_count, missing_category) for _, each in columns]
            )
    except (TypeError, ValueError) as error:
        raise ProbekitError(f"Cannot read the table as [rows, columns]: {error}.") from error
    if np.isinf(numbers).any():
        index = tuple(np.argwhere(np.isinf(numbers))[0].tolist())
        raise ProbekitError(f"The table has {numbers[index]} at index {index}. Replace it by NaN.")
    return numbers


def fill_missing(values: Floats, train_row_count: int | None = None) -> tuple[Floats, Bools]:
    """Return `values` with each NaN replaced by its column's training mean, and where they were."""
    if not (is_missing := np.isnan(values)).any() or values.ndim < 2:
        return values, is_missing
    known = np.ma.masked_array(values, is_missing)[..., :train_row_count, :]
    # Clipping removes the rounding error that would make a constant column vary.
    limits = (limit(-2, keepdims=True) for limit in (known.min, known.max))
    means = np.ma.clip(known.mean(-2, keepdims=True), *limits).filled(0)
    return np.where(is_missing, means, values), is_missing


def standardize_by_train_rows(values: Floats, train_row_count: int) -> Floats:
    """Z-score finite `values` [rows, columns] by the mean and deviation of the first rows."""
    z_scores = standardize(values)
    train = z_scores[:train_row_count]
    return (z_scores - train.mean(0)) / np.where(np.ptp(train, axis=0) > 0, train.std(0), 1)
