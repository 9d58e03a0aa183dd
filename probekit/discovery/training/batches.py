"""Draw the discovery model's training and validation batches. Loader workers run this."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from probekit.data.graphs import topological_order
from probekit.data.random_streams import RandomStream
from probekit.data.tables import Bools, Floats, Table, require_graphs
from probekit.discovery.canonical import canonicalize
from probekit.discovery.encoding import encode_samples
from probekit.discovery.model import DiscoveryRecipe
from probekit.discovery.network import NetworkInput
from probekit.discovery.sample import Sample, count_levels
from probekit.discovery.training.tables import append_weak_effect, mask_cells, sample_factor_table
from probekit.errors import ProbekitError
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior
from probekit.priors.realistic.prior import RealisticPrior, sample_realistic_table
from probekit.priors.wide.mechanisms import pick, sample_log_uniform
from probekit.probes.regression import MAX_EFFECTIVE_ROWS

MAX_BATCH_FACTOR = 3  # a batch has at most this many times `batch_size` tables
_SHAPES_PER_STEP, _MAX_BLOCK_DRAWS = 2, 1000
_LONG_FRACTION, _PAPER_FRACTION, _FACTOR_FRACTION = 0.1, 0.14, 0.16  # of the batches
_SPARSE_FRACTION, _INCOMPLETE_FRACTION = 0.3, 0.1
_SPARSE_SOURCES = (*["simulation"] * 6, "network", "network", "empirical", "formula", "regulation")
_KNOWLEDGE_FRACTION = 0.12  # of the tables


class DiscoveryBatch(NamedTuple):
    """The network's input, the true flags [B, V, V], and the weights [B] of the tables' losses."""

    inputs: NetworkInput
    adjacency: Tensor
    confounded: Tensor
    weights: Tensor


def _estimate_cost(row_count: int, variable_count: int) -> float:
    """Return a table's training time, in units of the time for one cell."""
    cells = min(row_count, MAX_EFFECTIVE_ROWS) * variable_count
    return 500 + cells * (1 + variable_count / 50) + 12 * variable_count**2


def _count_affordable_tables(recipe: DiscoveryRecipe, shape: tuple[int, int]) -> float:
    """Return how many tables of `shape` fit the budget of one batch."""
    factor = _estimate_cost(400, 15) / _estimate_cost(*shape) / _SHAPES_PER_STEP
    return min(factor, MAX_BATCH_FACTOR) * recipe.batch_size


def _sample_knowledge(rng: Generator, adjacency: Bools) -> Floats:
    """Return true tiers, or else some forbidden and required edges, as in `NetworkInput`."""
    if rng.random() < 0.5:
        ranks = np.argsort(topological_order(adjacency)) / len(adjacency)
        tiers = np.digitize(ranks, np.sort(rng.random(rng.integers(1, 5))))
        return np.where((tiers[:, None] > tiers) & ~adjacency, -1.0, 0.0)
    is_required = adjacency & (rng.random(adjacency.shape) < rng.uniform(0, 0.4))
    is_reversed = adjacency.T & (rng.random(adjacency.shape) < rng.uniform(0, 0.4))
    is_forbidden = is_required.T | is_reversed | (rng.random(adjacency.shape) < rng.uniform(0, 0.2))
    return np.asarray(is_required, float) - (is_forbidden & ~adjacency)


def _convert_table(table: Table) -> Sample:
    variable_count = table.shape[1]
    is_nominal = np.array(table.column_types or [""] * variable_count) == "nominal"
    if is_nominal.any():
        is_nominal &= count_levels(table.values) > 2
    return canonicalize(
        Sample(table.values, table.intervened, is_nominal, np.arange(variable_count))
    )


def collate_tables(
    tables: Sequence[Table], weight: float, rng: Generator | None = None
) -> DiscoveryBatch:
    """Stack tables of one shape. With `rng`, some get background knowledge."""
    require_graphs(tables)
    samples, graphs, confounded, knowledge = [], [], [], []
    for table in tables:
        assert table.adjacency is not None
        samples.append(sample := _convert_table(table))
        order = np.ix_(sample.variables, sample.variables)
        graphs.append(graph := table.adjacency[order])
        hidden = table.confounded
        confounded.append(np.zeros_like(graph) if hidden is None else hidden[order])
        if rng is not None and rng.random() < _KNOWLEDGE_FRACTION:
            knowledge.append(_sample_knowledge(rng, graph))
        else:
            knowledge.append(np.zeros(graph.shape))
    return DiscoveryBatch(
        encode_samples(samples, np.array(knowledge), MAX_EFFECTIVE_ROWS),
        torch.from_numpy(np.array(graphs)),
        torch.from_numpy(np.array(confounded)),
        torch.full((len(tables),), weight),
    )


def _draw_tables(prior: BasePrior, recipe: DiscoveryRecipe, rng: Generator) -> list[Table]:
    """Return tables from one block of `prior`, as many as fit the budget of one batch."""
    for start in (rng.integers(2**40, size=_MAX_BLOCK_DRAWS) * prior.block).tolist():
        shape = prior.shape("train", start)
        table_count = _count_affordable_tables(recipe, shape)
        if shape[1] <= recipe.max_variables and rng.random() < 3 * table_count:
            indices = range(start, start + max(1, int(table_count + rng.random())))
            tables = (prior.table("train", index) for index in indices)
            return [table for table in tables if table.shape[1] <= recipe.max_variables]
    raise ProbekitError("The prior's tables are too large. Raise `max_variables` or `batch_size`.")


def _draw_sparse_tables(recipe: DiscoveryRecipe, rng: Generator) -> list[Table]:
    """Return tables with about one edge per variable.

    In the prior's denser graphs, strongly correlated variables are usually linked even where the
    data show no direct effect. A model that sees only those adds shortcuts to chains.
    """
    variables = round(sample_log_uniform(rng, 3, min(24, recipe.max_variables)))
    rows = round(sample_log_uniform(rng, 80, 2500))
    sample = partial(sample_realistic_table, rng, variables=variables, rows=rows, family="sparse")
    return [
        sample(pick(rng, _SPARSE_SOURCES), missing_share=0.15)
        for _ in range(math.ceil(_count_affordable_tables(recipe, (rows, variables))))
    ]


def _draw_mixture(prior: BasePrior, recipe: DiscoveryRecipe, rng: Generator) -> list[Table]:
    choice, settings = rng.random(), {"seed": recipe.seed, "block": prior.block}
    if choice < _LONG_FRACTION:
        long_prior = RealisticPrior(
            min_rows=2500, max_rows=60_000, max_variables=12, max_cells=200_000, **settings
        )
        tables = _draw_tables(long_prior, recipe, rng)
        for _ in range(rng.integers(1, 3)):
            tables = [append_weak_effect(rng, table) for table in tables]
        return tables
    if choice > 1 - _FACTOR_FRACTION:
        shape = round(sample_log_uniform(rng, 100, 1200)), round(sample_log_uniform(rng, 2, 10))
        table_count = math.ceil(_count_affordable_tables(recipe, shape))
        return [sample_factor_table(rng, *shape) for _ in range(table_count)]
    if choice > 1 - _FACTOR_FRACTION - _SPARSE_FRACTION:
        return _draw_sparse_tables(recipe, rng)
    if choice < _LONG_FRACTION + _PAPER_FRACTION:
        prior = Prior(train_rows=2 * int(rng.integers(100, 350)), observational_share=0, **settings)
    return _draw_tables(prior, recipe, rng)


def sample_batches(prior: BasePrior, recipe: DiscoveryRecipe, step: int) -> list[DiscoveryBatch]:
    """Return the batches of a step, as a pure function of the arguments.

    Besides the prior's tables, some batches hold long tables with weak effects, tables with a
    discrete cause or outcome, sparse graphs, or the paper's interventional tables.
    """
    rng = np.random.default_rng([recipe.seed, RandomStream.DISCOVERY_BATCHES, step])
    by_shape = defaultdict(list)
    for _ in range(_SHAPES_PER_STEP):
        is_incomplete = rng.random() < _INCOMPLETE_FRACTION
        for table in _draw_mixture(prior, recipe, rng):
            by_shape[table.shape].append(mask_cells(rng, table) if is_incomplete else table)
    # A batch of many small tables would otherwise outweigh one of a few large tables.
    scale = (recipe.batch_size / _SHAPES_PER_STEP) ** -0.25 / _SHAPES_PER_STEP
    return [collate_tables(each, scale * len(each) ** -0.75, rng) for each in by_shape.values()]


def list_validation_indices(prior: BasePrior, recipe: DiscoveryRecipe) -> list[int]:
    """Return the indices of the first validation tables that are within `max_variables`."""
    candidates = range(_MAX_BLOCK_DRAWS * recipe.validation_tables)
    indices = (i for i in candidates if prior.shape("val", i)[1] <= recipe.max_variables)
    return list(islice(indices, recipe.validation_tables))
