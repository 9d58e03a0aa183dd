"""Measurement errors. Each corruption maps one column to another."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats
from probekit.priors.wide.mechanisms import discretize, pick, standardize_fast


def _add_noise(rng: Generator, column: Floats) -> Floats:
    mean_deviation = np.abs(column - column.mean()).mean()
    return column + rng.normal(0, mean_deviation * rng.uniform(0, 0.5), len(column))


def _skew(rng: Generator, column: Floats) -> Floats:
    z_scores = np.arcsinh(standardize_fast(column) / 4) * 4
    if rng.random() < 0.25:
        return np.tanh(z_scores * rng.uniform(0.3, 1.2) + rng.normal(0, 0.5))
    return np.exp(z_scores * rng.uniform(0.2, 1.4) * pick(rng, (1, 1, 1, -1)))


def _bin(rng: Generator, column: Floats) -> Floats:
    return discretize(rng, column, pick(rng, (2, 3, 5, 7, 10, 20, 50)))


def _censor(rng: Generator, column: Floats) -> Floats:
    return np.maximum(column, np.sort(column)[int(len(column) * rng.uniform(0, 0.6) ** 2 * 2)])


def _add_outliers(rng: Generator, column: Floats) -> Floats:
    is_outlier = rng.random(len(column)) < rng.uniform(0, 0.03)
    return column + is_outlier * rng.standard_t(2, len(column)) * 4 * column.std()


def _impute_median(rng: Generator, column: Floats) -> Floats:
    return np.where(rng.random(len(column)) < rng.uniform(0, 0.5) ** 2, np.median(column), column)


# The probability that a table has each corruption.
_CORRUPTIONS: dict[Callable[[Generator, Floats], Floats], float] = {
    _add_noise: 0.25,
    _skew: 0.3,
    _bin: 0.15,
    _censor: 0.1,
    _add_outliers: 0.1,
    _impute_median: 0.08,
}


def corrupt_table(rng: Generator, values: Floats) -> tuple[Floats, Bools]:
    """Apply random corruptions to random columns. Return the values, and which columns changed."""
    corrupted, is_corrupted = values.copy(order="F"), np.zeros(values.shape[1], dtype=bool)
    for corrupt, probability in _CORRUPTIONS.items():
        if rng.random() < probability:
            is_selected = rng.random(values.shape[1]) < rng.uniform(0.2, 1.4)
            is_corrupted |= is_selected
            for column in np.flatnonzero(is_selected):
                corrupted[:, column] = corrupt(rng, corrupted[:, column])
    return np.ascontiguousarray(corrupted), is_corrupted
