"""Draw a structural causal model and sample one table from it."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from probekit.data.graphs import topological_order
from probekit.data.tables import Table
from probekit.priors.graphs import GRAPHS, sample_graph
from probekit.priors.mechanisms import (
    MECHANISMS,
    NOISES,
    EquationRecorder,
    sample_node,
    sample_signed_uniform,
)


def sample_table(
    rng: Generator,
    *,
    variables: int,
    rows: int,
    interventional_rows: int = 0,
    graphs: Sequence[str] = tuple(GRAPHS),
    mechanisms: Sequence[str] = tuple(MECHANISMS),
    noises: Sequence[str] = tuple(NOISES),
) -> Table:
    """Sample a table in which each of the last `interventional_rows` has one hard intervention.

    The graph, mechanism and noise families are chosen uniformly from the given names.
    """
    graph, mechanism, noise = (
        names[int(rng.integers(len(names)))] for names in (graphs, mechanisms, noises)
    )
    adjacency = sample_graph(rng, graph, variables)

    targets = rng.choice(variables, (variables + 1) // 2, replace=False)
    intervened = np.zeros((rows, variables), dtype=bool)
    row_indices = np.arange(rows - interventional_rows, rows)
    intervened[row_indices, np.resize(targets, interventional_rows)] = True

    values, recorder = np.zeros((rows, variables)), EquationRecorder(rows, variables)
    intervention_counts = intervened.sum(0).tolist()
    for node in topological_order(adjacency):
        is_parent = adjacency[:, node]
        sample = sample_node(rng, values[:, is_parent], mechanism=mechanism, noise=noise)
        recorder.record(node, is_parent, sample)
        values[:, node] = sample.values
        if count := intervention_counts[node]:
            values[intervened[:, node], node] = sample_signed_uniform(rng, 1, 5, count)
    ground_truth = recorder.get_ground_truth(intervened)
    return Table(values, intervened, adjacency, graph, mechanism, noise, ground_truth=ground_truth)
