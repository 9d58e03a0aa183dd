"""Marginal distributions of causes, and response curves. Each call samples new parameters."""

import numpy as np
from numpy.random import Generator

from probekit.data.tables import Floats
from probekit.priors.wide.mechanisms import NOISES, pick, sample_log_uniform, standardize_fast

NOISE_NAMES = (*NOISES, *["gaussian"] * 8, "student", "gumbel")


def sample_sign(rng: Generator, positive_probability: float = 0.5) -> int:
    return 1 if rng.random() < positive_probability else -1


def compress_tails(z_scores: Floats) -> Floats:
    """Leave values within about ±3 almost unchanged, and grow logarithmically beyond."""
    return 4 * np.arcsinh(z_scores / 4)


def sample_levels(rng: Generator, row_count: int, level_count: int, concentration: float) -> Floats:
    """Return codes below `level_count`. A small `concentration` gives unequal frequencies."""
    cumulative = (rng.dirichlet(np.full(level_count, concentration)) + 0.01).cumsum()
    return np.searchsorted(cumulative, rng.random(row_count) * cumulative[-1]).astype(float)


def _sample_clusters(rng: Generator, row_count: int) -> Floats:
    count = int(rng.integers(2, 7))
    cluster = sample_levels(rng, row_count, count, 2).astype(int)
    stds = sample_log_uniform(rng, 0.15, 0.9) * np.exp(rng.normal(0, 0.5, count))
    return rng.normal(size=count)[cluster] + stds[cluster] * rng.normal(size=row_count)


def sample_grid(rng: Generator, row_count: int) -> Floats:
    """Return positive integers, such as ages, years or doses."""
    shape = (1, 1) if rng.random() < 0.4 else rng.uniform(1, 4, 2)
    return 1 + np.floor(rng.beta(shape[0], shape[1], row_count) * sample_log_uniform(rng, 6, 80))


_CAUSES = (
    *[NOISES["gaussian"]] * 3,
    NOISES["uniform"],
    NOISES["student"],
    _sample_clusters,
    _sample_clusters,
    lambda rng, row_count: rng.lognormal(0, rng.uniform(0.2, 1.1), row_count),
    lambda rng, row_count: rng.gamma(sample_log_uniform(rng, 0.7, 10), size=row_count),
    lambda rng, row_count: rng.beta(rng.uniform(0.6, 5), rng.uniform(0.6, 5), row_count),
)


def sample_cause(rng: Generator, row_count: int) -> Floats:
    """Return z-scores from a symmetric, skewed, bounded or clustered distribution."""
    return standardize_fast(pick(rng, _CAUSES)(rng, row_count))


def sample_setting(rng: Generator, row_count: int, *, max_level_count: int) -> Floats:
    """Return the integer codes of a factor that is randomized independently of all others."""
    level_count = round(sample_log_uniform(rng, 2, max_level_count))
    return rng.integers(level_count, size=row_count).astype(float)


def apply_monotone_curve(rng: Generator, z_scores: Floats) -> Floats:
    """Return the z-scores of a random increasing function: convex, concave, sigmoid or kinked."""
    sign = sample_sign(rng)
    match int(rng.integers(5)):
        case 0:
            curve = sign * np.exp(sign * rng.uniform(0.2, 0.9) * compress_tails(z_scores))
        case 1:
            curve = np.tanh(rng.uniform(0.4, 1.8) * (z_scores - rng.normal(0, 0.7)))
        case 2:
            hinge = np.logaddexp(0, sign * rng.uniform(1, 5) * (z_scores - rng.normal(0, 0.6)))
            curve = sign * hinge
        case 3:
            exponent = pick(rng, (-1, -0.3, 0.1, 0.3, 0.5, 1.5, 2))
            distances = z_scores - z_scores.min() + sample_log_uniform(rng, 0.1, 2)
            curve = distances**exponent / exponent
        case _:
            knots = np.linspace(z_scores.min(), z_scores.max() + 1e-9, 6)
            curve = np.interp(z_scores, knots, rng.gamma(1.5, size=6).cumsum())
    return standardize_fast(curve)


def apply_nonmonotone_curve(rng: Generator, z_scores: Floats) -> Floats:
    """Return the z-scores of a random U-shaped, peaked or periodic function."""
    centered = z_scores - rng.normal(0, 0.8)
    match int(rng.integers(3)):
        case 0:
            curve = compress_tails(centered) ** 2
        case 1:
            curve = np.exp(-((centered * rng.uniform(0.4, 1.2)) ** 2))
        case _:
            curve = np.sin(centered * rng.uniform(0.7, 2.2) + rng.uniform(0, np.pi))
    return standardize_fast(curve)
