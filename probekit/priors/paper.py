"""The paper's prior: three infinite, reproducible sequences of SCM tables."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from probekit.data.random_streams import RandomStream
from probekit.data.tables import MAX_ROWS, MAX_VARIABLES, SPLITS, Split, Table, validate_table_key
from probekit.errors import ProbekitError
from probekit.priors.base import BasePrior
from probekit.priors.graphs import GRAPHS
from probekit.priors.mechanisms import MECHANISMS, NOISES
from probekit.priors.scm import sample_table

SAMPLER_VERSION = 1  # increment it when the same settings would give other tables
_FAMILIES: dict[str, Any] = {"graphs": GRAPHS, "mechanisms": MECHANISMS, "noises": NOISES}
_Rows = Annotated[int, Field(ge=2, le=MAX_ROWS)]
_Sizes = Annotated[tuple[Annotated[int, Field(ge=2, le=MAX_VARIABLES)], ...], Field(min_length=1)]


def check_sampler_version(stored: int, current: int) -> None:
    if stored != current:
        raise ProbekitError(
            "These tables came from another version of the prior, which this probekit "
            "cannot continue. Train on the cache alone (`cache_only`), or build a new one."
        )


class Prior(BasePrior):
    """The defaults are the paper's prior.

    Half of a table's rows are interventional.

    Attributes:
        train_variables: The variable counts of training tables. Each block of `block` tables draws
            one, with a probability proportional to the count.
        train_rows: The row count of training tables.
        observational_share: The fraction of training tables that have no interventional row.
        test_variables: The variable counts that validation and test tables take in turn.
        test_rows: Their row count.
        graphs: The graph families, of which each table draws one.
        mechanisms: Likewise, of `linear` and `rff`.
        noises: Likewise, of `gaussian`, `laplace` and `cauchy`.
        sampler_version: Identifies the sampling code. Only the default can sample tables.
    """

    V1_FIELDS = (
        "seed train_variables train_rows observational_share block test_variables test_rows "
        "graphs mechanisms noises sampler_version"
    )

    train_variables: _Sizes = tuple(range(4, 21))
    train_rows: _Rows = 200
    observational_share: float = Field(0.25, ge=0, le=1)
    test_variables: _Sizes = (5, 7, 10, 15, 20)
    test_rows: _Rows = 600
    graphs: tuple[str, ...] = tuple(GRAPHS)
    mechanisms: tuple[str, ...] = tuple(MECHANISMS)
    noises: tuple[str, ...] = tuple(NOISES)
    sampler_version: int = SAMPLER_VERSION

    @field_validator("graphs", "mechanisms", "noises")
    @classmethod
    def _validate_families(cls, names: tuple[str, ...], info: Any) -> tuple[str, ...]:
        families = _FAMILIES[info.field_name]
        if not names or not set(names) <= set(families):
            raise ValueError(f"choose from {', '.join(families)}")
        return names

    @property
    def most_variables(self) -> int:
        return max(*self.train_variables, *self.test_variables)

    def shape(self, split: Split, index: int) -> tuple[int, int]:
        """Return a table's row and variable counts, without sampling it."""
        if split != "train":
            return self.test_rows, self.test_variables[index % len(self.test_variables)]
        sizes = np.array(self.train_variables)
        rng = np.random.default_rng([self.seed, RandomStream.PAPER_SHAPES, index // self.block])
        return self.train_rows, int(rng.choice(sizes, p=sizes / sizes.sum()))

    def table(self, split: Split, index: int) -> Table:
        """Sample a table, as a pure function of the settings, `split` and `index`."""
        validate_table_key(split, index)
        check_sampler_version(self.sampler_version, SAMPLER_VERSION)
        rows, variables = self.shape(split, index)
        rng = np.random.default_rng([self.seed, SPLITS.index(split), index])
        observational = split == "train" and rng.random() < self.observational_share
        return sample_table(
            rng,
            variables=variables,
            rows=rows,
            interventional_rows=0 if observational else rows // 2,
            graphs=self.graphs,
            mechanisms=self.mechanisms,
            noises=self.noises,
        )
