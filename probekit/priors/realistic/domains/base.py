"""The interface of a domain: a kind of system, with its own graphs and mechanisms."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats
from probekit.priors.realistic.distributions import NOISE_NAMES, sample_sign
from probekit.priors.realistic.rows import IndependentRows
from probekit.priors.wide.mechanisms import MIXED, NOISES, pick, standardize_fast

GRID_ROOT_PROBABILITY = 0.2


class Node(NamedTuple):
    """A sampled variable.

    Attributes:
        values: What acts on its children, [rows].
        is_nominal: The values are non-negative integer codes without an order.
        readout: What is recorded [rows], if that differs from `values`.
        strength: A factor of its weight in its children's equations.
    """

    values: Floats
    is_nominal: bool = False
    readout: Floats | None = None
    strength: float = 1

    @property
    def recorded(self) -> Floats:
        return self.values if self.readout is None else self.readout


class Domain(ABC):
    """An instance holds the settings that the nodes of one table share."""

    GRAPH_FAMILIES: ClassVar[tuple[str, ...]] = (
        *("local", "local", "hubs", "tiers", "tiers", "converging", "erdos_renyi"),
        *("erdos_renyi", "scale_free_in", "scale_free_out", "stochastic_block"),
    )
    INTERVENTION_PROBABILITY: ClassVar[float] = 0
    SERIES_PROBABILITY: ClassVar[float] = 0
    FACTOR_PROBABILITY: ClassVar[float] = 0.2
    ROOT_FACTOR_PROBABILITY: ClassVar[float] = 0.5  # that the factors act on roots only

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        self.rng, self.rows = rng, rows
        self.noise = MIXED if rng.random() < 0.5 else pick(rng, NOISE_NAMES)

    @abstractmethod
    def sample_root(self, *, is_hidden: bool) -> Node: ...

    @abstractmethod
    def sample_child(self, parents: Sequence[Node]) -> Node: ...

    def sample_factor_edges(self, adjacency: Bools) -> Bools:
        """Return the edges [factors, nodes] of hidden causes of many nodes, such as a batch."""
        count = pick(self.rng, (1, 1, 2))
        edges = self.rng.random((count, len(adjacency))) < self.rng.uniform(0.3, 1.4)
        return (
            edges & ~adjacency.any(0) if self.rng.random() < self.ROOT_FACTOR_PROBABILITY else edges
        )

    def record(self, values: Floats) -> tuple[Floats, bool]:
        """Apply the domain's instrument to the observed `values` [rows, variables].

        Returns:
            The recorded values, and whether the instrument is a common cause of all columns.
        """
        return values, False

    def sample_noise(self) -> Floats:
        """Return a noise term [rows] with a standard deviation near 1."""
        name = pick(self.rng, NOISE_NAMES) if self.noise == MIXED else self.noise
        noise = NOISES[name](self.rng, self.rows.count) * sample_sign(self.rng, 0.75)
        return self.rows.correlate(self.rng, noise)

    def encode_parent(self, parent: Node) -> Floats:
        """Return the z-scores of a parent's input to a child. Nominal levels get random effects."""
        values = parent.values
        if parent.is_nominal:
            values = self.rng.normal(size=int(values.max()) + 1)[values.astype(np.int64)]
        return standardize_fast(self.rows.delay(self.rng, values))
