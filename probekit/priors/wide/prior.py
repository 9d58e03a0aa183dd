"""The wide prior: discrete variables, latent confounders, soft interventions and corruptions."""

from functools import partial
from typing import Literal

import numpy as np
from numpy.random import Generator

from probekit.data.graphs import find_confounded_pairs, topological_order
from probekit.data.random_streams import RandomStream
from probekit.data.tables import SPLITS, Bools, Split, Table, validate_table_key
from probekit.priors import mechanisms
from probekit.priors.base import BasePrior
from probekit.priors.column_types import infer_column_types
from probekit.priors.graphs import GRAPHS, sample_graph
from probekit.priors.mechanisms import EquationRecorder, NodeFunction, NodeSample
from probekit.priors.paper import check_sampler_version
from probekit.priors.scm import sample_table
from probekit.priors.wide.corruptions import corrupt_table
from probekit.priors.wide.interventions import InterventionDesign
from probekit.priors.wide.mechanisms import (
    MechanismConfig,
    pick,
    sample_discrete_node,
    sample_log_uniform,
)

SAMPLER_VERSION = 1  # increment it when the same settings would give other tables
_VARIABLES, _ROWS = np.arange(2, 51), (50, 2000)
_DISCRETE_KINDS = ("levels", "categories", "counts")


class WidePrior(BasePrior):
    """2 to 50 variables and 50 to 2,000 rows. Training tables come in blocks of one shape."""

    V1_FIELDS = "name seed block sampler_version"

    name: Literal["wide"] = "wide"
    sampler_version: int = SAMPLER_VERSION

    @property
    def most_variables(self) -> int:
        return int(_VARIABLES[-1])

    def shape(self, split: Split, index: int) -> tuple[int, int]:
        """Return a table's row and variable counts, without sampling it."""
        block = index // self.block if split == "train" else index
        rng = np.random.default_rng(
            [self.seed, RandomStream.WIDE_SHAPES, SPLITS.index(split), block]
        )
        weights = _VARIABLES**-0.5
        return round(sample_log_uniform(rng, *_ROWS)), int(
            rng.choice(_VARIABLES, p=weights / weights.sum())
        )

    def table(self, split: Split, index: int) -> Table:
        """Sample a table, as a pure function of the settings, `split` and `index`."""
        validate_table_key(split, index)
        check_sampler_version(self.sampler_version, SAMPLER_VERSION)
        rng = np.random.default_rng(
            [self.seed, RandomStream.WIDE_TABLES, SPLITS.index(split), index]
        )
        rows, variables = self.shape(split, index)
        return sample_wide_table(rng, variables=variables, rows=rows)


def sample_paper_table(rng: Generator, *, variables: int, rows: int) -> Table:
    """Sample a table of the paper's prior with this shape. 25% of them are observational."""
    interventional_count = pick(rng, (0, rows // 2, rows // 2, rows // 2))
    return sample_table(
        rng, variables=variables, rows=rows, interventional_rows=interventional_count
    )


def sample_wide_table(rng: Generator, *, variables: int, rows: int) -> Table:
    """Sample one table of this shape. 22% of the tables come from the paper's prior."""
    if rng.random() < 0.22:
        return sample_paper_table(rng, variables=variables, rows=rows)

    family = pick(rng, [*GRAPHS, "erdos_renyi", "erdos_renyi"])
    graph = sample_graph(rng, family, variables)
    if family != "geometric" and rng.random() < 0.5:
        graph &= rng.random(graph.shape) < rng.uniform(0.35, 0.9)
    mechanism, noise, sample_continuous = _sample_node_function(rng)
    is_discrete = rng.random(variables) < pick(rng, (0,) * 14 + (0.15, 0.3, 0.6, 1, 1, 1))
    kinds = _DISCRETE_KINDS if rng.random() < 0.4 else (pick(rng, _DISCRETE_KINDS),)
    design = InterventionDesign.sample(rng, rows, variables)
    latent_edges = _sample_confounders(rng, variables)
    latent_values = rng.normal(size=(rows, len(latent_edges)))

    observed, effective = np.zeros((2, variables, rows)).transpose(0, 2, 1)
    recorder = EquationRecorder(rows, variables)
    is_nominal = np.zeros(variables, dtype=bool)
    for node in topological_order(graph):
        is_parent = graph[:, node]
        parents = np.column_stack(
            [effective[:, is_parent], latent_values[:, latent_edges[:, node]]]
        )
        if is_discrete[node]:
            kind = pick(rng, kinds)
            is_nominal[node] = kind == "categories"
            sample = NodeSample(sample_discrete_node(rng, parents, sample_continuous, kind))
        else:
            sample = sample_continuous(rng, parents)
        recorder.record(node, is_parent, sample)
        observed[:, node], effective[:, node] = design.apply(
            rng, node, sample.values, is_discrete=bool(is_discrete[node])
        )
    if is_discrete.all():
        values, mechanism = np.ascontiguousarray(observed), "discrete"
    else:
        values, is_corrupted = corrupt_table(rng, observed)
        recorder.coefficients[is_corrupted] = recorder.coefficients[:, is_corrupted] = np.nan
        is_nominal &= ~is_corrupted
    ground_truth = recorder.get_ground_truth(design.intervened)
    return Table(
        values,
        design.intervened,
        graph,
        family,
        mechanism,
        noise,
        ground_truth=ground_truth,
        column_types=infer_column_types(values, is_nominal),
        confounded=find_confounded_pairs(latent_edges),
    )


def _sample_node_function(rng: Generator) -> tuple[str, str, NodeFunction]:
    """Return the names of a table's mechanism and noise, and its continuous nodes' sampler."""
    if rng.random() < 0.8:
        config = MechanismConfig.sample(rng)
        return config.mechanism, config.noise, config
    mechanism, noise = pick(rng, list(mechanisms.MECHANISMS)), pick(rng, list(mechanisms.NOISES))
    return mechanism, noise, partial(mechanisms.sample_node, mechanism=mechanism, noise=noise)


def _sample_confounders(rng: Generator, variables: int) -> Bools:
    """Return the edges [confounders, variables]. Most tables have no confounder."""
    count = int(rng.integers(1, variables // 6 + 2)) if rng.random() < 0.15 else 0
    return rng.random((count, variables)) < rng.uniform(1.5, 4) / max(variables, 4)
