"""Training tables of kinds that are rare in the prior."""

import dataclasses

import numpy as np
from numpy.random import Generator

from probekit.data.preprocessing import standardize
from probekit.data.tables import ColumnType, Floats, Table
from probekit.discovery.sample import standardize_observed
from probekit.priors.wide.mechanisms import pick, sample_log_uniform


def _sample_noise(rng: Generator, shape: tuple[int, int]) -> Floats:
    family = pick(rng, ("normal", "normal", "laplace", "uniform", "exponential"))
    return standardize(getattr(rng, family)(size=shape))


def append_weak_effect(rng: Generator, table: Table) -> Table:
    """Append a variable that may have a strong cause, and causes with t statistics of 5 to 50."""
    assert table.adjacency is not None and table.confounded is not None
    row_count, variable_count = table.shape
    z_scores = standardize_observed(table.values)
    slopes = np.zeros(variable_count)
    causes = rng.permutation(np.flatnonzero(np.nan_to_num(z_scores).any(0)))
    for cause in causes[: rng.choice(3, p=[0.25, 0.55, 0.2])]:
        slopes[cause] = sample_log_uniform(rng, 5, 50) / np.sqrt(row_count)
    if len(causes) and rng.random() < 0.5:
        slopes[rng.choice(causes)] = rng.uniform(0.4, 1.5)
    slopes *= rng.choice([-1, 1], variable_count)
    effect = np.nan_to_num(z_scores) @ slopes[:, None]
    effect += _sample_noise(rng, (row_count, 1))
    adjacency = np.pad(table.adjacency, (0, 1))
    adjacency[:-1, -1] = slopes != 0
    return dataclasses.replace(
        table,
        values=np.column_stack([table.values, effect]),
        intervened=np.pad(table.intervened, ((0, 0), (0, 1))),
        adjacency=adjacency,
        confounded=np.pad(table.confounded, (0, 1)),
        column_types=(*table.column_types, "continuous"),
    )


def mask_cells(rng: Generator, table: Table) -> Table:
    """Make 5% to 35% of the cells missing at random, which is more than the prior's usual share."""
    is_missing = rng.random(table.shape) < rng.uniform(0.05, 0.35)
    return dataclasses.replace(table, values=np.where(is_missing, np.nan, table.values))


def sample_factor_table(rng: Generator, row_count: int, variable_count: int) -> Table:
    """Sample a linear model with one discrete variable: a site, a treatment, a dose or an outcome.

    An ordered one is as often a cause as an effect, so that its type does not give the direction.
    """
    is_nominal, level_count = rng.random() < 0.25, pick(rng, (2, 2, 2, 2, 3, 4, 5, 10))
    position = 0 if is_nominal or rng.random() < 0.5 else int(rng.integers(1, variable_count))
    if is_nominal:
        level_count = round(sample_log_uniform(rng, 3, min(25, row_count / 10)))
    frequencies = rng.dirichlet(np.full(level_count, sample_log_uniform(rng, 2, 100)))
    codes = rng.choice(level_count, row_count, p=frequencies)
    doses = np.arange(level_count) ** (1 if position else pick(rng, (1, 1, 1.5)))
    densities = np.full((variable_count,) * 2, rng.uniform(0, 1.5) ** 2 / variable_count)
    densities[position] = densities[:, position] = rng.uniform(0.3, 1.1)
    adjacency = np.triu(rng.random(densities.shape) < densities, 1)
    values = _sample_noise(rng, (row_count, variable_count))
    for index, is_parent in enumerate(adjacency.T):
        slopes = rng.uniform(0.4, 1.5, variable_count) * rng.choice([-1, 1], variable_count)
        if index > position:
            effects = rng.normal(size=level_count) if is_nominal else doses / doses.std()
            values[:, position] = effects[codes] - effects.mean()
            slopes[position] *= sample_log_uniform(rng, 0.5, 2.5)
        noise_level = sample_log_uniform(rng, 0.4, 2) if index == position else 1
        values[:, index] = noise_level * values[:, index] + values @ (slopes * is_parent)
        values[:, index] /= values[:, index].std()
        if index == position > 0:  # thresholds with the same frequencies
            codes = np.sort(codes)[values[:, index].argsort().argsort()]
    values[:, position] = codes if is_nominal else doses[codes]
    types: list[ColumnType] = ["continuous"] * variable_count
    types[position] = "nominal" if is_nominal else "ordinal"
    return Table(values, np.zeros(values.shape, dtype=bool), adjacency, column_types=tuple(types))
