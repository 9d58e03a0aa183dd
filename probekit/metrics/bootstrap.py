"""Percentile bootstrap intervals over tables and seeds."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from probekit.config import Config
from probekit.data.tables import Floats

RESAMPLE_COUNT = 2000
_INTERVAL_QUANTILES = (0.025, 0.975)
_COUNTS_PER_CHUNK = 2_000_000


class Estimate(Config):
    """A mean and its 95% bootstrap interval.

    Attributes:
        mean: None if no table has the score.
        low: The interval's lower bound. None for a single table.
        high: Its upper bound.
    """

    mean: float | None = None
    low: float | None = None
    high: float | None = None

    def text(self, digits: int = 3) -> str:
        """Return `mean [low, high]` with `digits` decimals, or `-` if there is no mean."""
        if self.mean is None:
            return "-"
        interval = "" if self.low is None else f" [{self.low:z.{digits}f}, {self.high:z.{digits}f}]"
        return f"{self.mean:z.{digits}f}{interval}"


@lru_cache(maxsize=64)
def _sample_counts(item_count: int, stream: int) -> NDArray[np.uint8]:
    """Return how often each resample draws each item, as [resamples, items]."""
    rng = np.random.default_rng([stream, item_count])
    counts = np.empty((RESAMPLE_COUNT, item_count), np.uint8)
    for row in counts:
        row[:] = np.bincount(rng.integers(item_count, size=item_count), minlength=item_count)
    return counts


def _resample_means(scores: Floats, table_stream: int, seed_stream: int) -> Floats:
    seed_count, table_count = scores.shape
    table_counts = _sample_counts(table_count, table_stream)
    chunks = np.array_split(table_counts, 1 + table_counts.size // _COUNTS_PER_CHUNK)
    sums_by_seed = np.concatenate([chunk @ scores.T for chunk in chunks])
    return (sums_by_seed * _sample_counts(seed_count, seed_stream)).sum(1) / scores.size


def bootstrap_sum(terms: Sequence[Floats], *, paired: bool = True) -> Estimate:
    """Estimate the sum of the terms' means, resampling both seeds and tables.

    Edges are never resampled, because the edges of one table are not independent.

    Args:
        terms: Scores without NaN, each [seeds, tables]. Negate a term to subtract it.
        paired: Whether all terms have the same tables, which are then resampled together.
    """
    if not all(term.size for term in terms):
        return Estimate()
    mean = sum(term.mean() for term in terms)
    if any(term.shape[1] < 2 for term in terms):
        return Estimate(mean=mean)
    resampled = [
        _resample_means(term, 0 if paired else 2 * index, 2 * index + 1)
        for index, term in enumerate(terms)
    ]
    low, high = np.quantile(np.sum(resampled, 0), _INTERVAL_QUANTILES)
    return Estimate(mean=mean, low=low, high=high)


def bootstrap_function(
    columns: Mapping[str, Floats], function: Callable[[dict[str, Floats]], dict[str, Floats]]
) -> dict[str, Estimate]:
    """Estimate functions of the columns' means, resampling the tables.

    Args:
        columns: One value per table, by name.
        function: Maps the means by name to metrics, elementwise. Non-finite results are omitted.
    """
    values = np.column_stack(list(columns.values()))
    resampled_means = _sample_counts(len(values), 0) @ values / len(values)
    means = np.vstack([values.mean(0), resampled_means])
    estimates = {}
    for name, results in function(dict(zip(columns, means.T, strict=True))).items():
        resampled = results[1:][np.isfinite(results[1:])]
        estimates[name] = Estimate(mean=results[0]) if np.isfinite(results[0]) else Estimate()
        if estimates[name].mean is not None and len(values) > 1 and len(resampled):
            low, high = np.quantile(resampled, _INTERVAL_QUANTILES)
            estimates[name] = Estimate(mean=results[0], low=low, high=high)
    return estimates
