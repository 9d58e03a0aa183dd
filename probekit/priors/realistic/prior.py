"""The realistic prior: a mixture of domains, the wide prior and the paper's prior."""

import dataclasses
from typing import Literal, Self

import numpy as np
from numpy.random import Generator
from pydantic import Field, model_validator

from probekit.data.random_streams import RandomStream
from probekit.data.tables import MAX_VARIABLES, SPLITS, Split, Table, validate_table_key
from probekit.priors.base import BasePrior
from probekit.priors.paper import check_sampler_version
from probekit.priors.realistic import measurement
from probekit.priors.realistic.feedback import sample_feedback_table
from probekit.priors.realistic.scm import DOMAINS, sample_domain_table
from probekit.priors.wide.mechanisms import sample_log_uniform
from probekit.priors.wide.prior import sample_paper_table, sample_wide_table

SAMPLER_VERSION = 1  # increment it when the same settings would give other tables
# The probability of each source for tables of 3 or more variables, and for pairs.
SOURCE_PROBABILITIES = {
    "paper": (0.12, 0.02),
    "wide": (0.16, 0.08),
    "empirical": (0.2, 0.54),
    "linear": (0.07, 0.04),
    "experiment": (0.04, 0.02),
    "network": (0.12, 0.02),
    "regulation": (0.1, 0.04),
    "formula": (0.09, 0.2),
    "device": (0.08, 0.04),
    "feedback": (0.02, 0),
}
_SORTED_ROWS_PROBABILITY = 0.08
_BENCHMARK_SAMPLERS = {"paper": sample_paper_table, "wide": sample_wide_table}


class RealisticPrior(BasePrior):
    """Tables that resemble real data, with `column_types`, `confounded` and NaN for missing cells.

    Training tables come in blocks of one shape. `adjacency` may have cycles, but never both
    directions of a pair. A pair may have an edge and be confounded.

    Attributes:
        pair_share: The probability that a table has 2 variables.
        min_variables: The lower bound of the variable count of the other tables.
        max_variables: Its upper bound.
        size_exponent: A variable count has a probability proportional to (count + 8) to the power
            of minus this value. A larger value gives cheaper tables.
        min_rows: The lower bound of the row count, which is log-uniform.
        max_rows: Its upper bound.
        max_cells: Lowers `max_rows` to this value divided by the variable count, but not below
            `min_rows`.
        missing_share: The probability that a table of a domain may have missing cells.
    """

    name: Literal["realistic"] = "realistic"
    pair_share: float = Field(0.15, ge=0, le=1)
    min_variables: int = Field(3, ge=3)
    max_variables: int = Field(200, le=MAX_VARIABLES)
    size_exponent: float = Field(2, ge=-10, le=10)
    min_rows: int = Field(60, ge=16)
    max_rows: int = 5000
    max_cells: int = Field(200_000, ge=1)
    missing_share: float = Field(0.15, ge=0, le=1)
    sampler_version: int = SAMPLER_VERSION

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for axis in "variables", "rows":
            if (low := getattr(self, f"min_{axis}")) > (high := getattr(self, f"max_{axis}")):
                raise ValueError(f"`min_{axis}` is {low}, which exceeds `max_{axis}` of {high}")
        return self

    @property
    def most_variables(self) -> int:
        return 2 if self.pair_share == 1 else self.max_variables

    def shape(self, split: Split, index: int) -> tuple[int, int]:
        """Return a table's row and variable counts, without sampling it."""
        block = index // self.block if split == "train" else index
        seeds = [self.seed, RandomStream.REALISTIC_SHAPES, SPLITS.index(split), block]
        rng, variables = np.random.default_rng(seeds), 2
        if rng.random() >= self.pair_share:
            counts = np.arange(self.min_variables, self.max_variables + 1)
            weights = (counts + 8.0) ** -self.size_exponent
            variables = int(rng.choice(counts, p=weights / weights.sum()))
        max_rows = max(self.min_rows, min(self.max_rows, self.max_cells // variables))
        return round(sample_log_uniform(rng, self.min_rows, max_rows)), variables

    def table(self, split: Split, index: int) -> Table:
        """Sample a table, as a pure function of the settings, `split` and `index`."""
        validate_table_key(split, index)
        check_sampler_version(self.sampler_version, SAMPLER_VERSION)
        seeds = [self.seed, RandomStream.REALISTIC_TABLES, SPLITS.index(split), index]
        rng, (rows, variables) = np.random.default_rng(seeds), self.shape(split, index)
        probabilities = [pair[variables == 2] for pair in SOURCE_PROBABILITIES.values()]
        source = str(rng.choice(list(SOURCE_PROBABILITIES), p=probabilities))
        return sample_realistic_table(
            rng, source, variables=variables, rows=rows, missing_share=self.missing_share
        )


def sample_realistic_table(
    rng: Generator,
    source: str,
    *,
    variables: int,
    rows: int,
    missing_share: float = 0,
    family: str | None = None,
) -> Table:
    """Sample one table of this shape from `source`, a key of `SOURCE_PROBABILITIES` or `DOMAINS`.

    `family` replaces a domain's own graph families.
    """
    if source in DOMAINS:
        table = sample_domain_table(rng, source, variables=variables, rows=rows, family=family)
    else:
        sample = _BENCHMARK_SAMPLERS.get(source, sample_feedback_table)
        table = sample(rng, variables=variables, rows=rows)
    types = np.array(table.column_types or ("continuous",) * variables)
    values, is_continuous = np.array(table.values), types == "continuous"
    is_measured = source not in (*_BENCHMARK_SAMPLERS, "simulation")
    if is_continuous.any():
        columns = values[:, is_continuous]
        if is_measured:
            columns = measurement.add_measurement_errors(rng, columns)
        columns = measurement.randomize_units(rng, columns)
        if is_measured:
            columns = measurement.round_columns(rng, columns)
        values[:, is_continuous] = columns
    values, column_types = measurement.declare_types(rng, values, types == "nominal")
    intervened = table.intervened
    if rng.random() < _SORTED_ROWS_PROBABILITY:
        order = values[:, rng.integers(variables)].argsort(kind="stable")
        values, intervened = values[order], intervened[order]
    if source not in _BENCHMARK_SAMPLERS and rng.random() < missing_share:
        values[measurement.sample_missing_mask(rng, values)] = np.nan
    table = dataclasses.replace(
        table, values=values, intervened=intervened, column_types=column_types, ground_truth={}
    )
    return _shuffle_columns(rng, table)


def _shuffle_columns(rng: Generator, table: Table) -> Table:
    """Permute the columns, and clear the labels of constant ones, which cannot show an effect."""
    assert table.adjacency is not None
    order = rng.permutation(table.shape[1])
    values, pairs = table.values.take(order, 1), np.ix_(order, order)
    is_varying = np.nanmin(values, 0) < np.nanmax(values, 0)
    is_labelled = is_varying & is_varying[:, None]
    confounded = np.zeros_like(is_labelled) if table.confounded is None else table.confounded
    return dataclasses.replace(
        table,
        values=values,
        intervened=table.intervened.take(order, 1),
        adjacency=table.adjacency[pairs] & is_labelled,
        confounded=confounded[pairs] & is_labelled,
        column_types=tuple(table.column_types[index] for index in order),
    )
