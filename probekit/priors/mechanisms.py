"""The structural equations of the paper's prior.

Each function samples one node's parameters, and applies them to its parents [rows, parents].
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Bools, Floats

FOURIER_FEATURE_COUNT = 100


class NodeSample(NamedTuple):
    """A node's values [rows], and the terms of its structural equation. NaN means undefined."""

    values: Floats
    residuals: Floats | float = np.nan  # the additive noise [rows]
    coefficients: Floats | None = None  # of the parents, if the equation is linear


NodeFunction = Callable[[Generator, Floats], NodeSample]
ColumnFunction = Callable[[Generator, Floats], Floats]


def sample_signed_uniform(rng: Generator, low: float, high: float, size: int) -> Floats:
    """Return values with a magnitude from `low` to `high`, and a random sign."""
    return rng.uniform(low, high, size) * (2 * rng.integers(2, size=size) - 1)


def sample_fourier_function(
    rng: Generator, parents: Floats, *, length_scale: float, output_scale: float
) -> Floats:
    """Evaluate one sample of an approximate Gaussian process with an RBF kernel at `parents`."""
    frequencies = rng.normal(0, 1 / length_scale, (parents.shape[1], FOURIER_FEATURE_COUNT))
    phases = parents @ (frequencies / (2 * np.pi)) + rng.random(FOURIER_FEATURE_COUNT)
    # Range reduction in float64 makes the much faster float32 cosine accurate enough.
    phases -= np.rint(phases)
    features = np.cos(phases.astype(np.float32) * np.float32(2 * np.pi))
    std = output_scale * np.sqrt(2 / FOURIER_FEATURE_COUNT)
    return features @ rng.normal(0, std, FOURIER_FEATURE_COUNT)


def _sample_linear(rng: Generator, parents: Floats) -> tuple[Floats, Floats | None]:
    coefficients = sample_signed_uniform(rng, 0.25, 4, parents.shape[1])
    return parents @ coefficients + rng.uniform(-3, 3), coefficients


def _sample_rff(rng: Generator, parents: Floats) -> tuple[Floats, Floats | None]:
    scales = {"length_scale": rng.uniform(5, 12), "output_scale": rng.uniform(8, 22)}
    return sample_fourier_function(rng, parents, **scales) + rng.uniform(-3, 3), None


def _sample_noise_scale(rng: Generator, parents: Floats) -> Floats:
    log_variance = sample_fourier_function(rng, parents, length_scale=10, output_scale=2)
    return np.sqrt(np.logaddexp(0, log_variance))


def _sample_gaussian(rng: Generator, parents: Floats) -> Floats:
    return rng.normal(0, rng.uniform(0.2, 2), len(parents))


def _sample_laplace(rng: Generator, parents: Floats) -> Floats:
    return _sample_noise_scale(rng, parents) * rng.laplace(size=len(parents))


def _sample_cauchy(rng: Generator, parents: Floats) -> Floats:
    return _sample_noise_scale(rng, parents) * rng.standard_cauchy(len(parents))


MECHANISMS = {"linear": _sample_linear, "rff": _sample_rff}
NOISES: dict[str, ColumnFunction] = {
    "gaussian": _sample_gaussian,
    "laplace": _sample_laplace,
    "cauchy": _sample_cauchy,
}


def sample_node(rng: Generator, parents: Floats, *, mechanism: str, noise: str) -> NodeSample:
    """Sample a node as a key of `MECHANISMS` plus a key of `NOISES`."""
    signal, coefficients = MECHANISMS[mechanism](rng, parents)
    residuals = NOISES[noise](rng, parents)
    return NodeSample(signal + residuals, residuals, coefficients)


class EquationRecorder:
    """Collects the terms of a table's structural equations, for `Table.ground_truth`."""

    def __init__(self, row_count: int, variable_count: int) -> None:
        self.residuals = np.empty((variable_count, row_count)).T
        self.coefficients = np.zeros((variable_count, variable_count))

    def record(self, node: int, is_parent: Bools, sample: NodeSample) -> None:
        """Coefficients beyond those of the observed parents belong to latent inputs."""
        self.residuals[:, node] = sample.residuals
        if sample.coefficients is None:
            self.coefficients[:, node] = np.nan
        else:
            self.coefficients[is_parent, node] = sample.coefficients[: np.count_nonzero(is_parent)]

    def get_ground_truth(self, intervened: Bools) -> dict[str, Floats]:
        """An intervened cell does not follow its equation, so its residual is NaN."""
        self.residuals[intervened] = np.nan
        return {"residuals": self.residuals, "coefficients": self.coefficients}
