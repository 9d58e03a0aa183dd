"""Regulatory networks: hubs act through saturating kinetics, and an assay measures the levels."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats
from probekit.priors.realistic.distributions import compress_tails, sample_cause, sample_levels
from probekit.priors.realistic.domains.base import Domain, Node
from probekit.priors.realistic.rows import IndependentRows
from probekit.priors.wide.mechanisms import pick, sample_log_uniform


class RegulationDomain(Domain):
    """Non-negative levels with Hill kinetics. Hidden cell types may set the roots' levels."""

    GRAPH_FAMILIES = ("hubs", "hubs", "hubs", "scale_free_out", "tiers", "local")
    FACTOR_PROBABILITY = 0.45

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.is_single_cell = rng.random() < 0.5
        noise_range = (0.15, 0.7) if self.is_single_cell else (0.02, 0.3)
        self.noise_level = sample_log_uniform(rng, *noise_range)
        # The fraction of a node's fluctuation that lasts long enough to reach its children.
        self.transmission = min(1.0, rng.uniform(0.1, 1.3))
        self.additive_probability = pick(rng, (0, 0.5, 1, 1))
        self.activation_probability = rng.uniform(0.5, 0.95)
        self.max_hill_exponent = pick(rng, (1.5, 2, 3, 6))

    def sample_factor_edges(self, adjacency: Bools) -> Bools:
        return ~adjacency.any(0, keepdims=True)

    def sample_root(self, *, is_hidden: bool) -> Node:
        rng = self.rng
        if is_hidden and rng.random() < (0.9 if self.is_single_cell else 0.3):
            return Node(sample_levels(rng, self.rows.count, int(rng.integers(2, 13)), 8), True)
        if rng.random() < 0.4:
            return self._add_fluctuations(rng.uniform(0.01, 1, self.rows.count))
        z_scores = compress_tails(sample_cause(rng, self.rows.count))
        return self._add_fluctuations(np.exp(z_scores * rng.uniform(0.3, 1)))

    def sample_child(self, parents: Sequence[Node]) -> Node:
        rng = self.rng
        responses = np.stack([self._sample_response(parent) for parent in parents])
        if rng.random() < self.additive_probability:
            rates = rng.uniform(0.25, 1, len(parents)) @ responses
        else:
            floors = rng.uniform(0, 0.6, (len(parents), 1)) ** 2
            rates = (floors + (1 - floors) * responses).prod(0)
        return self._add_fluctuations(rates + rates.mean() * sample_log_uniform(rng, 0.003, 0.3))

    def _sample_response(self, parent: Node) -> Floats:
        """Return the parent's activation or repression of one child, from 0 to 1."""
        rng, levels = self.rng, parent.values
        if parent.is_nominal:
            return rng.uniform(0.05, 1, int(levels.max()) + 1)[levels.astype(np.int64)]
        half_response = levels.mean() * np.exp(rng.normal(0, 0.5)) + 1e-12
        occupancy = (levels / half_response) ** rng.uniform(1, self.max_hill_exponent)
        return (occupancy if rng.random() < self.activation_probability else 1) / (1 + occupancy)

    def _add_fluctuations(self, rates: Floats) -> Node:
        rng, rates = self.rng, rates / (rates.mean() + 1e-12)
        noise_level = self.noise_level * np.exp(rng.normal(0, 0.3))
        if self.is_single_cell:  # birth and death: the variance is proportional to the mean
            levels = rng.gamma(rates / noise_level**2, noise_level**2)
        else:
            levels = rates * rng.lognormal(0, noise_level, len(rates))
        return Node(rates + self.transmission * (levels - rates), readout=levels)

    def record(self, values: Floats) -> tuple[Floats, bool]:
        """Sequence some tables: library sizes, dropout of low levels, and Poisson counts."""
        rng, has_library_sizes = self.rng, False
        if rng.random() < (0.4 if self.is_single_cell else 0.1):
            rates = (
                values * sample_log_uniform(rng, 2, 100) * rng.lognormal(0, 0.7, values.shape[1])
            )
            if has_library_sizes := rng.random() < 0.4:
                rates *= rng.lognormal(0, rng.uniform(0.25, 0.6), (len(values), 1))
            if rng.random() < 0.5:
                half_detection = rates.mean() * sample_log_uniform(rng, 0.03, 0.5)
                rates *= rng.random(rates.shape) * (rates + half_detection) < rates
            values = rng.poisson(rates).astype(float)
        if rng.random() < 0.2:
            values = np.log1p(values * pick(rng, (1, 10, 100)))
        return values, has_library_sizes
