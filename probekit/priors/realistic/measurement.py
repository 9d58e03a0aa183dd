"""From true values to a recorded table. No step here reads the graph."""

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, ColumnType, Floats
from probekit.priors.column_types import infer_column_types
from probekit.priors.wide.corruptions import corrupt_table
from probekit.priors.wide.mechanisms import pick, sample_log_uniform, standardize_fast

_MIN_OBSERVED_COUNT = 8
_DECLARED_TYPES: tuple[ColumnType | None, ...] = (
    None,
    None,
    "count",
    "count",
    "ordinal",
    "nominal",
)


def _sample_column_indices(rng: Generator, count: int, probability: float) -> list[int]:
    """Return a random subset of the columns with `probability`, and otherwise none."""
    if rng.random() >= probability:
        return []
    return np.flatnonzero(rng.random(count) < rng.uniform(0.2, 1.3)).tolist()


def _compute_typical_deviation(column: Floats) -> float:
    return float(np.abs(column - column.mean()).mean())


def add_measurement_errors(rng: Generator, values: Floats) -> Floats:
    """Return continuous `values` [rows, columns] with noise, zero inflation and corruptions."""
    values, (row_count, column_count) = values.copy(order="F"), values.shape
    error_level = sample_log_uniform(rng, 0.03, 0.5)
    for index in _sample_column_indices(rng, column_count, 0.25):
        column, errors = (
            values[:, index],
            rng.normal(0, error_level * rng.uniform(0.3, 1.5), row_count),
        )
        if column.min() >= 0:
            column *= np.exp(errors * min(column.std() / (column.mean() + 1e-12), 1))
        else:
            column += errors * _compute_typical_deviation(column)
    for index in _sample_column_indices(rng, column_count, 0.05):
        if values[:, index].min() >= 0:
            values[rng.random(row_count) < rng.uniform(0.15, 0.75) ** 2, index] = 0
    return corrupt_table(rng, values)[0] if rng.random() < 0.2 else values


def round_columns(rng: Generator, values: Floats) -> Floats:
    """Round some continuous columns to integer multiples of a random resolution."""
    values = values.copy(order="F")
    for index in _sample_column_indices(rng, values.shape[1], 0.45):
        column = values[:, index]
        if column.min() < column.max():
            deviation = _compute_typical_deviation(column)
            steps = (column - min(column.min(), 0)) * (
                sample_log_uniform(rng, 1.5, 100) / deviation
            )
            values[:, index] = np.rint(steps)
    return values


def randomize_units(rng: Generator, values: Floats) -> Floats:
    """Give each continuous column a random scale, and each signed one a random origin.

    Otherwise variances or means would grow along the graph, and reveal the causal order.
    """
    column_count = values.shape[1]
    scaled = values / np.where(np.ptp(values, axis=0) > 0, values.std(0), 1)
    is_signed = values.min(0) < 0
    origins = rng.normal(size=column_count) + rng.choice((0, 5, 30), column_count)
    scaled += is_signed * (origins - scaled.mean(0))
    return scaled * 10 ** rng.uniform(-2, 3, column_count)


def declare_types(
    rng: Generator, values: Floats, is_nominal: Bools
) -> tuple[Floats, tuple[ColumnType, ...]]:
    """Return the values with discrete columns recoded, and the types that a reader would assign.

    A file often has integers for unordered levels and text for ordered ones, so some tables
    declare one type for all of them. The binary columns of a table always share one type.
    Any other integer column may have a fractional unit, whatever made it discrete.
    """
    values, types = values.copy(), list(infer_column_types(values, is_nominal))
    table_type = pick(rng, _DECLARED_TYPES)
    binary_type = table_type or pick(rng, _DECLARED_TYPES[2:])
    reversal_probability, fractional_probability = (
        pick(rng, (0, 0.3, 0.5, 1)),
        pick(rng, (0, 0.3, 0.6)),
    )
    for index, true_type in enumerate(types):
        is_numeric = true_type in ("count", "ordinal") and np.ptp(values[:, index]) > 4
        if is_numeric and rng.random() < fractional_probability:
            values[:, index] *= sample_log_uniform(rng, 0.001, 10)
            types[index] = "continuous"
        elif true_type in ("ordinal", "nominal"):
            levels, codes = np.unique(values[:, index], return_inverse=True)
            declared_type = binary_type if len(levels) <= 2 else table_type
            types[index] = declared_type or true_type
            if "nominal" in (true_type, declared_type):
                codes = rng.permutation(len(levels))[codes]
            elif rng.random() < reversal_probability:
                codes = len(levels) - 1 - codes
            values[:, index] = codes
    return values, tuple(types)


def sample_missing_mask(rng: Generator, values: Floats) -> Bools:
    """Return the missing cells [rows, variables].

    A cell's absence depends on nothing, on another column, on its own value, or on a score of
    its row that several columns share.
    """
    (row_count, column_count), is_missing = values.shape, np.zeros(values.shape, dtype=bool)
    max_fraction, row_scores = sample_log_uniform(rng, 0.03, 0.6), rng.normal(size=row_count)
    patterns = pick(rng, ((0,), (1,), (2,), (3,), (0, 1, 2, 3)))
    for index in _sample_column_indices(rng, column_count, 1):
        other = values[:, rng.integers(column_count)]
        drivers = np.stack([np.zeros(row_count), other, values[:, index], row_scores])
        scores = standardize_fast(drivers[pick(rng, patterns)]) * rng.normal(0, 3) + rng.logistic(
            size=row_count
        )
        count = min(int(row_count * max_fraction * rng.random()), row_count - _MIN_OBSERVED_COUNT)
        is_missing[scores.argsort()[: max(count, 0)], index] = True
    return is_missing
