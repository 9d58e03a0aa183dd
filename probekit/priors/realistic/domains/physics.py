"""Nearly deterministic systems: physical formulas, and devices with actuators and sensors."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats
from probekit.priors.realistic.distributions import (
    apply_monotone_curve,
    compress_tails,
    sample_cause,
    sample_grid,
    sample_setting,
    sample_sign,
)
from probekit.priors.realistic.domains.base import GRID_ROOT_PROBABILITY, Domain, Node
from probekit.priors.realistic.rows import IndependentRows
from probekit.priors.wide.mechanisms import pick, sample_log_uniform, standardize_fast

_EXPONENTS = (1, 1, 1, 1, -1, -1, 2, 0.5, 0.5, -0.5, -2)


class FormulaDomain(Domain):
    """Positive quantities, related by products, ratios, sums and bounds with relative errors."""

    GRAPH_FAMILIES = ("local", "local", "tiers", "converging", "converging", "erdos_renyi")
    SERIES_PROBABILITY = 0.35
    FACTOR_PROBABILITY = 0.35

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.log_std = sample_log_uniform(rng, 0.1, 1.4)
        self.noise_level = sample_log_uniform(rng, 0.06, 1.2)
        self.exact_probability = pick(rng, (0, 0, 0.3, 0.7))
        self.sum_probability = pick(rng, (0.1, 0.4, 0.9))

    def sample_root(self, *, is_hidden: bool) -> Node:
        rng = self.rng
        if rng.random() < GRID_ROOT_PROBABILITY:
            return Node(self.rows.correlate(rng, sample_grid(rng, self.rows.count)))
        z_scores = self.rows.correlate(rng, sample_cause(rng, self.rows.count))
        log_std = self.log_std * rng.uniform(0.6, 1.5)
        if rng.random() < 0.5:
            return Node(np.exp(compress_tails(z_scores) * log_std))
        return Node(np.maximum(1, -1.2 * log_std * z_scores.min()) + log_std * z_scores)

    def sample_child(self, parents: Sequence[Node]) -> Node:
        rng = self.rng
        inputs = np.stack([self.rows.delay(rng, parent.values) for parent in parents])
        log_values = np.log(self._apply_formula(inputs / inputs.mean(1, keepdims=True)))
        log_values -= log_values.mean()
        log_std = float(log_values.std()) + 1e-9
        if log_std > 1.5:  # keeps long chains of products finite
            log_values, log_std = log_values * (1.5 / log_std), 1.5
        noise_level = self.noise_level * float(np.exp(rng.normal(0, 0.6)))
        if rng.random() < self.exact_probability:
            noise_level = sample_log_uniform(rng, 0.002, 0.05)
        noise = compress_tails(self.sample_noise()) * min(noise_level, 1.5)
        values = np.exp((log_values + log_std * noise).clip(-12, 12))
        if rng.random() < 0.3:  # an absolute error
            exact = np.exp(log_values.clip(-12, 12))
            values = np.abs(exact + noise * min(exact.std(), np.median(exact))) + 1e-9
        return Node(values)

    def _apply_formula(self, inputs: Floats) -> Floats:
        """Combine positive `inputs` [parents, rows] with mean 1 into a positive column."""
        rng, count = self.rng, len(inputs)
        weights = rng.uniform(0.3, 1, count)
        if rng.random() < self.sum_probability:
            if rng.random() < 0.75:
                return weights @ inputs
            differences = (weights * rng.choice((-1, 1), count)) @ inputs
            return (
                differences - differences.min() + (differences.std() + 1e-9) * rng.uniform(0.1, 2)
            )
        match int(rng.integers(0 if count > 1 else 3, 9)):
            case 0:
                return pick(rng, (np.min, np.max))(inputs, 0)
            case 1:  # a harmonic or Euclidean sum
                exponent = pick(rng, (-1, 2))
                return (weights @ inputs**exponent) ** (1 / exponent)
            case 2:  # a product plus an offset, or a share of a total
                first, *others = rng.permutation(inputs)
                rest = np.mean(others, 0)
                return first / (first + rest) if rng.random() < 0.5 else first * (rest + weights[0])
            case 3:
                terms = [apply_monotone_curve(rng, standardize_fast(row)) for row in inputs]
                signal = standardize_fast(
                    (weights * rng.choice((-1, 1, 1), count)) @ np.stack(terms)
                )
                return np.exp(compress_tails(signal) * self.log_std)
            case 4:  # growth that saturates
                doses = inputs * rng.uniform(0.5, 3, (count, 1))
                return np.tanh(doses ** rng.uniform(0.8, 2)).prod(0) + rng.uniform(0.005, 0.2)
            case _:
                return np.exp((rng.choice(_EXPONENTS, count) @ np.log(inputs)).clip(-30, 30))


class DeviceDomain(Domain):
    """Independently set actuators, read by precise, nearly linear sensors.

    An actuator adds to a sensor's signal, scales it, or sets the sensor's noise level. Sensors of
    the same actuators are strongly correlated, without an edge between them.
    """

    GRAPH_FAMILIES = ("bipartite", "bipartite", "bipartite", "tiers")
    SERIES_PROBABILITY = 0.1
    FACTOR_PROBABILITY, ROOT_FACTOR_PROBABILITY = 0.15, 0

    def __init__(self, rng: Generator, rows: IndependentRows) -> None:
        super().__init__(rng, rows)
        self.noise_level = sample_log_uniform(rng, 0.02, 0.5)
        self.min_weight = pick(rng, (0.05, 0.15, 0.4))
        self.positive_probability = pick(rng, (0.5, 0.9, 1))
        self.gain_probability = pick(rng, (0, 0.15, 0.4))
        self.switch_probability = pick(rng, (0, 0.3, 0.6))

    def sample_factor_edges(self, adjacency: Bools) -> Bools:
        return super().sample_factor_edges(adjacency) & adjacency.any(0)

    def sample_root(self, *, is_hidden: bool) -> Node:
        rng, row_count = self.rng, self.rows.count
        if is_hidden:  # an ambient condition
            values = self.rows.correlate(rng, sample_cause(rng, row_count))
            return Node(values, strength=sample_log_uniform(rng, 0.2, 1))
        if rng.random() < self.switch_probability:
            values = sample_setting(rng, row_count, max_level_count=5)
        elif rng.random() < 0.2:
            values = sample_cause(rng, row_count)
        else:
            values = np.floor(rng.random(row_count) * sample_log_uniform(rng, 20, 2000))
        return Node(self.rows.correlate(rng, values), strength=sample_log_uniform(rng, 0.3, 1))

    def sample_child(self, parents: Sequence[Node]) -> Node:
        rng = self.rng
        noise = self.sample_noise()
        signal, gain = np.zeros_like(noise), np.ones_like(noise)
        for position, index in enumerate(rng.permutation(len(parents)).tolist()):
            inputs = self.encode_parent(parents[index])
            if position and rng.random() < self.gain_probability:
                gain = gain * self._sample_gain(inputs)
            elif position and rng.random() < 0.06:
                noise *= np.exp(np.tanh(inputs) * rng.uniform(0.4, 1) * sample_sign(rng))
            else:
                if rng.random() < 0.3:
                    inputs = inputs + rng.random() * apply_monotone_curve(rng, inputs)
                weight = parents[index].strength * sample_log_uniform(rng, self.min_weight, 1)
                signal += inputs * (weight * sample_sign(rng, self.positive_probability))
        signal = (signal - signal.min() + signal.std() * rng.random()) * gain
        if rng.random() < 0.3:  # shot noise
            noise *= np.sqrt(signal / (signal.mean() + 1e-12) + 0.05)
        noise_level = self.noise_level * float(np.exp(rng.normal(0, 0.8)))
        values = standardize_fast(signal) + noise * min(noise_level, 2)
        if rng.random() < 0.1:  # the sensor saturates
            values = np.minimum(values, rng.uniform(0.8, 2.5))
        return Node(values)

    def _sample_gain(self, inputs: Floats) -> Floats:
        """Return a positive factor that is periodic or monotone in the z-scores `inputs`."""
        rng = self.rng
        if rng.random() < 0.3:
            phases = inputs * rng.uniform(0.7, 3.5) + rng.uniform(0, 2 * np.pi)
            return 1 + rng.uniform(0.3, 1) * np.cos(phases)
        return np.exp(compress_tails(inputs) * sample_log_uniform(rng, 0.1, 0.8) * sample_sign(rng))
