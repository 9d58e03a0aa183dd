"""Equations with plain coefficients, as in tutorials and simulation studies."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Floats
from probekit.priors.realistic.distributions import compress_tails, sample_sign
from probekit.priors.realistic.domains.base import Domain, Node
from probekit.priors.realistic.rows import IndependentRows
from probekit.priors.wide.mechanisms import pick, sample_log_uniform, standardize_fast

_WEIGHT_RANGES = ((0.5, 2), (0.5, 2), (0.5, 1.5), (0.3, 1), (0.6, 0.9), (1, 1), (0.2, 2))
_CURVES: tuple[Callable[[Floats], Floats], ...] = (
    np.tanh,
    np.sin,
    np.square,
    np.abs,
    lambda x: np.maximum(x, 0),
    lambda x: x**3 / 3,
)


class SimulationDomain(Domain):
    """Nodes are not rescaled, so neighbors late in an additive chain are almost collinear."""

    INTERVENTION_PROBABILITY = 0.1
    FACTOR_PROBABILITY = 0.03

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        if rng.random() < 0.5:
            self.noise = "gaussian"
        self.weight_range = pick(rng, _WEIGHT_RANGES)
        self.noise_level = pick(rng, (1, 1, sample_log_uniform(rng, 0.2, 1.5)))
        self.log_noise_std = pick(rng, (0, 0, 0.3))
        self.curve_probability = pick(rng, (0, 0, 0, 0.3, 1))
        self.binary_probability = pick(rng, (0, 0, 0, 0, 0.25, 0.7))
        self.count_probability = pick(rng, (0, 0, 0, 0, 0.3, 0.8))
        self.product_probability = pick(rng, (0, 0, 0, 0.4))

    def sample_root(self, *, is_hidden: bool) -> Node:
        rng, row_count = self.rng, self.rows.count
        if rng.random() < self.binary_probability:
            return Node(1.0 * (rng.random(row_count) < rng.uniform(0.15, 0.6)))
        if rng.random() < self.count_probability / 2:
            return Node(1.0 * rng.poisson(sample_log_uniform(rng, 0.7, 15), row_count))
        return Node(self.sample_noise())

    def sample_child(self, parents: Sequence[Node]) -> Node:
        rng, terms = self.rng, [self._sample_term(parent) for parent in parents]
        noise = self.sample_noise() * self.noise_level * np.exp(rng.normal(0, self.log_noise_std))
        if rng.random() < self.product_probability:  # a parent scales another's term, or the noise
            factor = compress_tails(standardize_fast(terms.pop(rng.integers(len(terms)))))
            if terms and rng.random() < 0.7:
                terms[0] = terms[0] * (factor + pick(rng, (0, 1, 3)))
            else:
                noise *= np.exp(factor * rng.uniform(0.3, 0.8))
                terms.append(factor * pick(rng, (0, 1)))
            return Node(np.sum(terms, 0) + noise)
        signal = np.sum(terms, 0)
        if rng.random() < self.binary_probability:
            return Node(1.0 * (standardize_fast(signal + noise) > rng.normal(0, 0.5)))
        if rng.random() < self.count_probability:
            log_rates = compress_tails(standardize_fast(signal)) * rng.uniform(0.3, 0.9)
            rates = np.exp((log_rates + rng.uniform(-0.3, 2.5)).clip(max=9))
            is_additive = 0 <= signal.min() <= signal.max() < 1e4 and rng.random() < 0.6
            return Node(1.0 * rng.poisson(signal + rng.uniform(0.2, 3) if is_additive else rates))
        return Node(signal + noise)

    def _sample_term(self, parent: Node) -> Floats:
        rng, term = self.rng, parent.values
        if rng.random() < self.curve_probability:
            z_scores = compress_tails(standardize_fast(term))
            term = pick(rng, _CURVES)(z_scores * rng.uniform(0.8, 1.6))
        return term * rng.uniform(*self.weight_range) * sample_sign(rng, 0.7)
