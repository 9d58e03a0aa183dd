"""The wide prior's mechanisms and noises.

A signal maps standardized parents [rows, parents] to a column, with newly sampled parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Floats
from probekit.priors.mechanisms import (
    ColumnFunction,
    NodeFunction,
    NodeSample,
    sample_fourier_function,
    sample_signed_uniform,
)

_WEIGHT_RANGES = ((0.5, 2.0), (0.1, 1.0), (1.0, 3.0), (0.25, 1.0), (0.5, 1.0))
_NONLINEARITIES: tuple[Callable[[Floats], Floats], ...] = (
    lambda x: x,
    np.tanh,
    np.sin,
    np.abs,
    np.square,
    lambda x: np.maximum(x, 0),
    lambda x: np.exp(x.clip(-4, 4) / 2),
    lambda x: np.tanh(3 * x),
)


def pick[Item](rng: Generator, items: Sequence[Item]) -> Item:
    return items[int(rng.integers(len(items)))]


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _standardize_with_std(values: Floats) -> tuple[Floats, Floats]:
    centered = values - values.sum(0) / len(values)
    std = np.sqrt((centered * centered).sum(0) / len(values) + 1e-20)
    return centered / std, std


def standardize_fast(values: Floats) -> Floats:
    """Return z-scores, without the overflow protection of `standardize`, which rounds otherwise."""
    return _standardize_with_std(values)[0]


def _sample_linear_weights(rng: Generator, count: int) -> Floats:
    return sample_signed_uniform(rng, 0.3, 1, count)


def _sample_linear(rng: Generator, parents: Floats) -> Floats:
    return parents @ _sample_linear_weights(rng, parents.shape[1])


def _sample_additive(rng: Generator, parents: Floats) -> Floats:
    inputs = parents * sample_signed_uniform(rng, 0.6, 1.8, parents.shape[1])
    terms = [pick(rng, _NONLINEARITIES)(column + rng.normal(0, 0.6)) for column in inputs.T]
    return _sample_linear(rng, standardize_fast(np.stack(terms, 1)))


def _sample_network(rng: Generator, parents: Floats) -> Floats:
    weights = rng.normal(0, rng.uniform(0.7, 2.5), (parents.shape[1], 12))
    hidden = parents @ weights / np.sqrt(parents.shape[1]) + rng.normal(0, 0.7, 12)
    return (np.tanh(hidden) if rng.random() < 0.6 else np.maximum(hidden, 0)) @ rng.normal(size=12)


def _sample_gaussian_process(rng: Generator, parents: Floats) -> Floats:
    length = rng.uniform(0.7, 2.5) * parents.shape[1] ** 0.25
    return sample_fourier_function(rng, parents, length_scale=length, output_scale=1)


def _sample_products(rng: Generator, parents: Floats) -> Floats:
    permuted = parents[:, rng.permutation(parents.shape[1])]
    return _sample_linear(rng, parents) + rng.random() * _sample_linear(
        rng, parents * np.tanh(permuted)
    )


SIGNALS: dict[str, ColumnFunction] = {
    "linear": _sample_linear,
    "additive": _sample_additive,
    "network": _sample_network,
    "gaussian_process": _sample_gaussian_process,
    "products": _sample_products,
}
NOISES: dict[str, Callable[[Generator, int], Floats]] = {
    "gaussian": lambda rng, rows: rng.normal(size=rows),
    "uniform": lambda rng, rows: rng.uniform(-1.7, 1.7, rows),
    "laplace": lambda rng, rows: rng.laplace(0, 0.7, rows),
    "student": lambda rng, rows: 0.7 * rng.standard_t(rng.uniform(2, 6), rows),
    "exponential": lambda rng, rows: rng.exponential(size=rows) - 1,
    "gumbel": lambda rng, rows: rng.gumbel(-0.45, 0.8, rows),
    "clusters": lambda rng, rows: rng.normal(rng.normal(size=3)[rng.integers(3, size=rows)], 0.5),
}
MIXED = "mixed"  # each node draws its own
UNSCALED = "unscaled_linear"  # variance grows along the graph, as in most linear benchmarks
_LINEAR = ("linear", UNSCALED)


@dataclass(frozen=True)
class MechanismConfig:
    """The settings that the nodes of one table share. Calling it samples one node."""

    mechanism: str
    noise: str
    noise_level: float  # relative to a signal with standard deviation 1
    log_noise_std: float  # the standard deviation of its logarithm between nodes
    weight_range: tuple[float, float]
    is_heteroscedastic: bool
    has_input_noise: bool  # the noise enters the mechanism, like a parent

    @classmethod
    def sample(cls, rng: Generator) -> MechanismConfig:
        return cls(
            mechanism=pick(rng, [*SIGNALS, "linear", UNSCALED, UNSCALED, MIXED]),
            noise=pick(rng, [*NOISES, *["gaussian"] * 4, MIXED, MIXED]),
            noise_level=sample_log_uniform(rng, 0.15, 1.6),
            log_noise_std=pick(rng, (0, 0.2, 0.5)),
            weight_range=pick(rng, _WEIGHT_RANGES),
            is_heteroscedastic=rng.random() < 0.15,
            has_input_noise=rng.random() < 0.15,
        )

    def __call__(self, rng: Generator, parents: Floats) -> NodeSample:
        row_count, parent_count = parents.shape
        noise_name = pick(rng, list(NOISES)) if self.noise == MIXED else self.noise
        noise = NOISES[noise_name](rng, row_count)
        noise *= np.exp(rng.normal(0, self.log_noise_std))
        if not parent_count:
            return NodeSample(noise, noise, np.empty(0) if self.mechanism in _LINEAR else None)
        if self.mechanism == UNSCALED:
            weights = sample_signed_uniform(rng, *self.weight_range, parent_count)
            return NodeSample(parents @ weights + noise, noise, weights)
        (inputs, parent_std), noise = _standardize_with_std(parents), noise * self.noise_level
        if self.is_heteroscedastic:
            noise *= np.exp(np.tanh(_sample_linear(rng, inputs)) * rng.random())
        if self.has_input_noise:
            inputs, noise = np.column_stack([inputs, noise]), 0.3 * noise
        name = pick(rng, list(SIGNALS)) if self.mechanism == MIXED else self.mechanism
        if name != "linear":
            values, std = _standardize_with_std(
                standardize_fast(SIGNALS[name](rng, inputs)) + noise
            )
            return NodeSample(values, noise / std)
        weights = _sample_linear_weights(rng, inputs.shape[1])
        signal, signal_std = _standardize_with_std(inputs @ weights)
        values, std = _standardize_with_std(signal + noise)
        coefficients = weights[:parent_count] / (parent_std * (signal_std * std))
        return NodeSample(values, noise / std, coefficients)


def discretize(rng: Generator, column: Floats, count: int) -> Floats:
    """Bin `column` into `count` ordered levels of unequal frequency."""
    quantiles = np.cumsum(rng.dirichlet(np.full(count, 3.0)))[:-1]
    cuts = np.sort(column)[(quantiles * (len(column) - 1)).astype(int)]
    return np.searchsorted(cuts, column).astype(float)


def _sample_categories(rng: Generator, parents: Floats) -> Floats:
    """Sample unordered categories, whose logits depend on each parent and on a sum of all."""
    (rows, count), levels = parents.shape, pick(rng, (2, 2, 2, 3, 3, 4, 5))
    inputs, logits = (
        standardize_fast(parents),
        rng.gumbel(size=(rows, levels)) + rng.normal(0, 0.6, levels),
    )
    strength = rng.uniform(1, 4) / np.sqrt(max(count, 1))
    for angle in [*inputs.T, inputs @ rng.normal(0, 0.7, (count,))] if count else []:
        phases = angle[:, None] * rng.normal(0, 1.2, levels) + rng.uniform(0, 2 * np.pi, levels)
        logits += strength * np.cos(phases.astype(np.float32))
    return logits.argmax(1).astype(float)


def sample_discrete_node(
    rng: Generator, parents: Floats, sample_continuous: NodeFunction, kind: str
) -> Floats:
    if kind == "categories":
        return _sample_categories(rng, parents)
    column = standardize_fast(sample_continuous(rng, parents).values)
    if kind == "counts":
        rates = np.exp(column.clip(-4, 4) * rng.uniform(0.4, 1.2) + rng.uniform(0, 3))
        return rng.poisson(rates).astype(float)
    return discretize(rng, column, pick(rng, (2, 2, 3, 4, 5, 7)))
