"""Dependence between rows: time series, and groups of repeated measurements."""

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Floats
from probekit.priors.wide.mechanisms import pick, sample_log_uniform, standardize_fast


class IndependentRows:
    """Rows that are independent samples. A subclass overrides `sample_process`."""

    def __init__(self, row_count: int) -> None:
        self.count = row_count

    def sample_process(self, rng: Generator) -> Floats | None:
        """Return a series [rows] with this dependence, or None for independent values."""
        return None

    def correlate(self, rng: Generator, values: Floats) -> Floats:
        """Reorder independent `values` [rows] by the ranks of a process, keeping their marginal."""
        if (process := self.sample_process(rng)) is None:
            return values
        reordered = np.empty_like(values)
        reordered[process.argsort()] = np.sort(values)
        return reordered

    def delay(self, rng: Generator, values: Floats) -> Floats:
        """Return the history of a parent [rows] that acts on its child in each row."""
        return values


class SeriesRows(IndependentRows):
    """Stationary, periodically extended series. Causes may act with a lag, or accumulate."""

    def __init__(self, rng: Generator, row_count: int) -> None:
        super().__init__(row_count)
        self.time_constant = sample_log_uniform(rng, 1, max(2, row_count / 25))
        self.lag_probability = pick(rng, (0, 0.3, 0.7))
        self._unit_delay = np.exp(-2j * np.pi * np.fft.rfftfreq(row_count))

    def _smooth(self, values: Floats, time_constant: float) -> Floats:
        decay = np.exp(-1 / time_constant)
        response = (1 - decay) / (1 - decay * self._unit_delay)
        return np.fft.irfft(np.fft.rfft(values) * response, self.count)

    def sample_process(self, rng: Generator) -> Floats | None:
        if rng.random() < 0.2:
            return None
        time_constant = self.time_constant * sample_log_uniform(rng, 0.3, 2)
        process = standardize_fast(self._smooth(rng.normal(size=self.count), time_constant))
        if rng.random() < 0.2:
            cycles = np.linspace(0, sample_log_uniform(rng, 1, 30), self.count) + rng.random()
            process += rng.uniform(0.5, 3) * np.sin(2 * np.pi * cycles)
        return process

    def delay(self, rng: Generator, values: Floats) -> Floats:
        if rng.random() >= self.lag_probability:
            return values
        # Longer lags than the time constant would leave no dependence within a row.
        duration = self.time_constant * sample_log_uniform(rng, 0.05, 0.8)
        if rng.random() < 0.5:
            return np.roll(values, round(duration))
        return self._smooth(values, 2 * duration).clip(values.min(), values.max())


class GroupedRows(IndependentRows):
    """Rows from one subject or site share a part of each noise term, independently per term."""

    def __init__(self, rng: Generator, row_count: int) -> None:
        super().__init__(row_count)
        self.group_count = round(sample_log_uniform(rng, 12, max(13, row_count / 3)))
        self.groups = rng.integers(self.group_count, size=row_count)

    def sample_process(self, rng: Generator) -> Floats | None:
        within_group = rng.normal(0, sample_log_uniform(rng, 0.1, 3), self.count)
        return rng.normal(size=self.group_count)[self.groups] + within_group
