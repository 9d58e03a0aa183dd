"""The interface of a prior."""

import dataclasses

import numpy as np
from numpy.random import Generator
from pydantic import NonNegativeInt, PositiveInt

from probekit.config import Config
from probekit.data.random_streams import RandomStream
from probekit.data.tables import SPLITS, Split, Table, validate_arrays, validate_table_key
from probekit.errors import ProbekitError

_SIZE_SAMPLE_COUNT = 32


class BasePrior(Config):
    """Infinite, reproducible sequences of train, val and test tables.

    A subclass implements `sample`, and declares its settings as annotated fields.

    Attributes:
        seed: Of all tables.
        block: The number of consecutive training tables that a built-in prior gives one shape.
    """

    seed: NonNegativeInt = 0
    block: PositiveInt = 8

    def sample(self, rng: Generator) -> Table:
        """Return one table, using no other source of randomness than `rng`."""
        raise ProbekitError(f"{type(self).__name__} must implement sample(rng) or table().")

    def table(self, split: Split, index: int) -> Table:
        """Return a table, as a pure function of the settings, `split` and `index`.

        Raises:
            ProbekitError: If `sample` returns an invalid table.
        """
        validate_table_key(split, index)
        seeds = [self.seed, RandomStream.USER_TABLES, SPLITS.index(split), index]
        table, subject = self.sample(np.random.default_rng(seeds)), f"{type(self).__name__}.sample"
        if not isinstance(table, Table) or np.ndim(table.values) != 2:
            raise ProbekitError(f"{subject} must return a probekit.Table of [rows, variables].")
        values, flags = validate_arrays(table.values, table.intervened, f"The table of {subject}")
        adjacency = None if table.adjacency is None else np.asarray(table.adjacency, dtype=bool)
        if adjacency is not None and adjacency.shape != (expected := values.shape[1:] * 2):
            raise ProbekitError(
                f"{subject} gave `adjacency` of shape {adjacency.shape}; expected {expected}."
            )
        return dataclasses.replace(table, values=values, intervened=flags, adjacency=adjacency)

    def shape(self, split: Split, index: int) -> tuple[int, int]:
        """Return a table's row and variable counts. Override it if sampling is slow."""
        return self.table(split, index).shape

    @property
    def most_variables(self) -> int:
        """The largest variable count, by default among the first tables of each split."""
        return max(self.shape(s, index)[1] for s in SPLITS for index in range(_SIZE_SAMPLE_COUNT))
