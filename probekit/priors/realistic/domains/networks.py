"""Discrete Bayesian networks: probability tables, logical gates and unreliable copies."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from probekit.priors.realistic.distributions import sample_levels, sample_sign
from probekit.priors.realistic.domains.base import Domain, Node
from probekit.priors.realistic.rows import IndependentRows
from probekit.priors.wide.mechanisms import pick, sample_log_uniform, standardize_fast

Codes = NDArray[np.int64]


class NetworkDomain(Domain):
    """Every node has 2 to 8 levels, of which some may be rare."""

    GRAPH_FAMILIES = ("local", "local", "tiers", "hubs", "erdos_renyi", "scale_free_out")
    INTERVENTION_PROBABILITY = 0.08
    FACTOR_PROBABILITY = 0.03

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.level_counts = pick(rng, ((2,), (2, 2, 3), (2, 2, 3, 3, 4), (2, 3, 4, 4, 5, 6, 8)))
        self.concentration = sample_log_uniform(rng, 0.25, 4)
        self.noise_level = sample_log_uniform(rng, 0.15, 1.2)
        self.mechanism_weights = rng.dirichlet((1, 1.5, 0.6, 0.6))

    def sample_root(self, *, is_hidden: bool) -> Node:
        level_count = pick(self.rng, self.level_counts)
        levels = sample_levels(self.rng, self.rows.count, level_count, self.concentration)
        return Node(levels, self.rng.random() < 0.3)

    def sample_child(self, parents: Sequence[Node]) -> Node:
        rng, level_count = self.rng, pick(self.rng, self.level_counts)
        mechanisms: list[Callable[[Sequence[Node], int], Codes]] = [
            self._sample_table,
            self._sample_monotone,
            self._sample_gate,
            self._sample_copy,
        ]
        index = int(np.searchsorted(self.mechanism_weights.cumsum()[:-1], rng.random()))
        levels = mechanisms[index](parents, level_count)
        if rng.random() < 0.75:
            is_random = rng.random(len(levels)) < self.noise_level * rng.uniform(0.1, 0.55) ** 2
            levels = np.where(is_random, rng.integers(levels.max() + 1, size=len(levels)), levels)
        return Node(levels.astype(float), index == 0 or rng.random() < 0.15)

    def _sample_table(self, parents: Sequence[Node], level_count: int) -> Codes:
        """Each configuration of the parents has its own Dirichlet-distributed probabilities."""
        configurations = np.zeros(self.rows.count, dtype=np.int64)
        for parent in parents:
            codes = parent.values.astype(np.int64)
            configurations = configurations * (codes.max() + 1) + codes
            if configurations.max() > len(configurations):
                configurations = np.unique(configurations, return_inverse=True)[1]
        base_rates = self.rng.dirichlet(np.full(level_count, 2 * self.concentration)) + 0.08
        concentrations = base_rates * level_count * self.noise_level * self.rng.uniform(0.7, 1.5)
        cumulative = self.rng.dirichlet(concentrations, configurations.max() + 1).cumsum(1)
        return (self.rng.random((self.rows.count, 1)) > cumulative[configurations, :-1]).sum(1)

    def _sample_monotone(self, parents: Sequence[Node], level_count: int) -> Codes:
        """Thresholds on the noisy sum, minimum or maximum of the parents."""
        rng = self.rng
        terms = np.stack(
            [self.encode_parent(parent) * sample_sign(rng, 0.75) for parent in parents]
        )
        terms = terms.clip(-3, 3) * rng.uniform(0.4, 1, (len(parents), 1))
        scores = standardize_fast(pick(rng, (np.add, np.add, np.minimum, np.maximum)).reduce(terms))
        low, high = scores.min(), scores.max()
        scores += rng.logistic(0, 0.6 * self.noise_level * rng.uniform(0.4, 1.5), len(scores))
        fractions = rng.dirichlet(np.full(level_count, 3.0)).cumsum()[:-1]
        return np.searchsorted(
            max(low, -2.5) + fractions * (min(high, 2.5) - max(low, -2.5)), scores
        )

    def _sample_condition(self, parent: Node) -> NDArray[np.bool_]:
        """Return a threshold test of the parent, which most often selects the rarer outcome."""
        inputs = self.encode_parent(parent)
        condition = inputs > self.rng.uniform(inputs.min(), inputs.max())
        return condition ^ ((condition.mean() > 0.5) == (self.rng.random() < 0.85))

    def _sample_gate(self, parents: Sequence[Node], level_count: int) -> Codes:
        """OR, noisy OR, a count or parity. AND is OR with negated inputs and output."""
        rng = self.rng
        conditions = np.stack([self._sample_condition(parent) for parent in parents])
        if len(parents) == 1 or rng.random() < 0.5:
            conditions &= rng.random(conditions.shape) < rng.uniform(0.4, 1, (len(parents), 1))
        counts = conditions.sum(0)
        if len(parents) == 2 and rng.random() < 0.08:
            return counts % 2
        return np.minimum(counts, pick(rng, (1, level_count - 1)))

    def _sample_copy(self, parents: Sequence[Node], level_count: int) -> Codes:
        """A noisy reading of one parent, which a condition on each other parent overrides."""
        rng = self.rng
        source, *others = (parents[index] for index in rng.permutation(len(parents)).tolist())
        levels = source.values.astype(np.int64)
        level_count = max(int(levels.max()) + 1, 2)
        is_shifted = rng.random(len(levels)) < self.noise_level * rng.uniform(0.03, 0.3)
        shifts = is_shifted * rng.choice((-1, 1), len(levels))
        levels = (levels + shifts).clip(0, level_count - 1)
        for parent in others:
            is_active = self._sample_condition(parent) & (
                rng.random(len(levels)) < rng.uniform(0.5, 1.2)
            )
            levels = np.where(is_active, rng.integers(level_count), levels)
        return levels
