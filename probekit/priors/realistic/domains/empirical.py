"""Noisy, mostly monotone relations between mixed types, as in surveys, records and experiments."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats
from probekit.priors.realistic.distributions import (
    apply_monotone_curve,
    apply_nonmonotone_curve,
    compress_tails,
    sample_cause,
    sample_grid,
    sample_setting,
    sample_sign,
)
from probekit.priors.realistic.domains.base import GRID_ROOT_PROBABILITY, Domain, Node
from probekit.priors.realistic.rows import IndependentRows
from probekit.priors.wide.mechanisms import (
    SIGNALS,
    discretize,
    pick,
    sample_log_uniform,
    standardize_fast,
)


class EmpiricalDomain(Domain):
    """A node is a link function of a signal plus noise. Roots draw the same links as children."""

    INTERVENTION_PROBABILITY = 0.12
    SERIES_PROBABILITY = 0.15

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.noise_level = sample_log_uniform(rng, 0.17, 2)
        self.log_noise_std = rng.uniform(0.1, 0.7)
        self.min_weight = pick(rng, (0.06, 0.15, 0.3, 0.5))
        self.positive_probability = pick(rng, (0.5, 0.7, 0.9, 1))
        self.curve_probability = pick(rng, (0.1, 0.4, 0.7, 1))
        self.interaction_probability = pick(rng, (0, 0.2, 0.5))
        self.heteroscedastic_probability = pick(rng, (0, 0.3, 0.7))
        self.near_copy_probability = pick(rng, (0, 0, 0.1, 0.3))
        self.discrete_probability = pick(rng, (0, 0, 0, 0.15, 0.3, 0.5, 0.8))
        self.skew_probability = pick(rng, (0, 0.2, 0.4, 0.8))
        self.log_std = sample_log_uniform(rng, 0.35, 1.6)

    def sample_root(self, *, is_hidden: bool) -> Node:
        node = self._sample_exogenous_node()
        return node._replace(strength=sample_log_uniform(self.rng, 0.7, 3)) if is_hidden else node

    def _sample_exogenous_node(self) -> Node:
        rng, rows = self.rng, self.rows
        if rng.random() < GRID_ROOT_PROBABILITY:
            return Node(rows.correlate(rng, sample_grid(rng, rows.count)))
        return self._apply_link(rows.correlate(rng, sample_cause(rng, rows.count)), [])

    def sample_child(self, parents: Sequence[Node]) -> Node:
        rng, inputs = self.rng, [self.encode_parent(parent) for parent in parents]
        signal = self._sample_signal(inputs, [parent.strength for parent in parents])
        noise_level = self.noise_level * float(np.exp(rng.normal(0, self.log_noise_std)))
        if rng.random() < self.near_copy_probability:
            noise_level = sample_log_uniform(rng, 0.02, 0.2)
        noise = self.sample_noise() * min(noise_level, 3.5)
        if rng.random() < self.heteroscedastic_probability:
            driver = signal if rng.random() < 0.6 else pick(rng, inputs) * sample_sign(rng)
            noise *= np.exp(rng.uniform(0.3, 1.4) * np.tanh(driver / 2))
        return self._apply_link(standardize_fast(signal + noise), inputs)

    def _sample_signal(self, inputs: Sequence[Floats], strengths: Sequence[float]) -> Floats:
        rng, terms = self.rng, []
        for term, strength in zip(inputs, strengths, strict=True):
            if rng.random() < self.curve_probability:
                curve = apply_monotone_curve if rng.random() < 0.8 else apply_nonmonotone_curve
                term = curve(rng, term)
            weight = strength * sample_log_uniform(rng, self.min_weight, 1)
            terms.append(term * (weight * sample_sign(rng, self.positive_probability)))
        signal = standardize_fast(np.sum(terms, 0))
        if len(inputs) > 1 and rng.random() < self.interaction_probability:
            if rng.random() < 0.3:
                interaction = standardize_fast(SIGNALS["network"](rng, np.stack(inputs, 1)))
            else:
                first, second = rng.permutation(len(inputs))[:2].tolist()
                interaction = compress_tails(inputs[first]) * np.tanh(inputs[second])
            signal = standardize_fast(signal + rng.normal(0, 0.8) * interaction)
        return signal

    def _apply_link(self, z_scores: Floats, inputs: Sequence[Floats]) -> Node:
        rng = self.rng
        if rng.random() < self.discrete_probability:
            return self._apply_discrete_link(z_scores, inputs)
        if rng.random() >= self.skew_probability:
            return Node(z_scores)
        match int(rng.integers(6)):
            case 0:
                values = 1 + np.tanh(z_scores * rng.uniform(0.4, 1.2) + rng.normal(0, 0.7))
            case 1:  # a point mass at zero
                threshold = min(rng.normal(-0.3, 0.6), z_scores.max() / 2)
                values = np.expm1(compress_tails(np.maximum(z_scores - threshold, 0)) * 0.7)
            case _:
                values = np.exp(compress_tails(z_scores) * self.log_std * rng.uniform(0.6, 1.5))
        # Children respond either to the recorded scale or to the scale before the link.
        return Node(values) if rng.random() < 0.5 else Node(z_scores, readout=values)

    def _apply_discrete_link(self, z_scores: Floats, inputs: Sequence[Floats]) -> Node:
        rng = self.rng
        match int(rng.integers(6)):
            case 0:
                log_rates = compress_tails(z_scores) * rng.uniform(0.4, 1.2) + rng.uniform(-0.5, 3)
                return Node(rng.poisson(np.exp(log_rates.clip(max=12))).astype(float))
            case 1:
                level_count = round(sample_log_uniform(rng, 3, 12))
                logits = rng.gumbel(size=(self.rows.count, level_count))
                logits += rng.normal(0, 0.7, level_count)
                drivers = np.stack([z_scores, *inputs], 1).clip(-3, 3)
                weights = rng.normal(0, 0.5, (drivers.shape[1], level_count))
                weights[0] *= rng.uniform(2, 6)
                return Node((logits + drivers @ weights).argmax(1).astype(float), True)
            case 2 | 3:
                levels = discretize(rng, z_scores, 2)
            case _:
                levels = discretize(rng, z_scores, pick(rng, (3, 3, 4, 5, 5, 7, 10)))
        return Node(levels) if rng.random() < 0.7 else Node(z_scores, readout=levels)


class LinearDomain(EmpiricalDomain):
    """Linear equations with Gaussian noise in most tables, recorded directly or exponentiated."""

    INTERVENTION_PROBABILITY = 0.25
    FACTOR_PROBABILITY = 0.15
    GRAPH_FAMILIES = (*Domain.GRAPH_FAMILIES, "hubs", "hubs")

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.curve_probability = self.interaction_probability = 0
        self.heteroscedastic_probability = self.discrete_probability = self.skew_probability = 0
        if rng.random() < 0.6:
            self.noise = "gaussian"

    def _sample_exogenous_node(self) -> Node:
        return Node(self.sample_noise())

    def record(self, values: Floats) -> tuple[Floats, bool]:
        if self.rng.random() < 0.7:
            return values, False
        log_stds = self.rng.uniform(0.4, 1.5, values.shape[1])
        return np.exp(compress_tails(standardize_fast(values)) * log_stds), False


class ExperimentDomain(EmpiricalDomain):
    """Randomized factors act on outcomes, which hidden differences between subjects confound."""

    GRAPH_FAMILIES = ("bipartite", "bipartite", "tiers")
    INTERVENTION_PROBABILITY = SERIES_PROBABILITY = 0
    FACTOR_PROBABILITY, ROOT_FACTOR_PROBABILITY = 0.6, 0

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.effect_size = sample_log_uniform(rng, 0.15, 1.5)
        self.log_std = sample_log_uniform(rng, 0.4, 2.2)
        self.noise_level = sample_log_uniform(rng, 0.15, 1.3)
        self.design_indices, self.cell_count = rng.permutation(rows.count), 1
        self.skew_probability = pick(rng, (0, 0.5, 1))

    def sample_root(self, *, is_hidden: bool) -> Node:
        if is_hidden or self.rng.random() < 0.15:
            return super().sample_root(is_hidden=is_hidden)
        levels = sample_setting(self.rng, self.rows.count, max_level_count=6)
        if self.cell_count * (level_count := int(levels.max()) + 1) <= self.rows.count / 4:
            # Cross the factor with the earlier ones, while each cell has several replicates.
            levels = (self.design_indices // self.cell_count % level_count).astype(float)
            self.cell_count *= level_count
        return Node(levels, self.rng.random() < 0.3, strength=self.effect_size)

    def sample_factor_edges(self, adjacency: Bools) -> Bools:
        return super().sample_factor_edges(adjacency) & adjacency.any(0)
