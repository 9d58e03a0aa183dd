"""Sample a domain's structural causal model, with hidden variables and selection of rows."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from probekit.data.graphs import project_hidden_nodes
from probekit.data.tables import Bools, Floats, Table
from probekit.priors.column_types import infer_column_types
from probekit.priors.realistic.domains.base import Domain, Node
from probekit.priors.realistic.domains.empirical import (
    EmpiricalDomain,
    ExperimentDomain,
    LinearDomain,
)
from probekit.priors.realistic.domains.networks import NetworkDomain
from probekit.priors.realistic.domains.physics import DeviceDomain, FormulaDomain
from probekit.priors.realistic.domains.regulation import RegulationDomain
from probekit.priors.realistic.domains.simulation import SimulationDomain
from probekit.priors.realistic.graphs import (
    ORDERED_GRAPHS,
    prepend_hidden_roots,
    sample_local_confounders,
)
from probekit.priors.realistic.rows import GroupedRows, IndependentRows, SeriesRows
from probekit.priors.wide.interventions import InterventionDesign
from probekit.priors.wide.mechanisms import pick, standardize_fast

DOMAINS: dict[str, type[Domain]] = {
    "empirical": EmpiricalDomain,
    "linear": LinearDomain,
    "experiment": ExperimentDomain,
    "network": NetworkDomain,
    "regulation": RegulationDomain,
    "formula": FormulaDomain,
    "device": DeviceDomain,
    "simulation": SimulationDomain,
}
_EMPTY_GRAPH_PROBABILITY, _SELECTION_PROBABILITY, _GROUP_PROBABILITY = 0.04, 0.07, 0.05
_HIDDEN_NODE_PROBABILITY, _CONFOUNDER_PROBABILITY = 0.15, 0.2
_MAX_ATTEMPTS = 4


def sample_domain_table(
    rng: Generator, name: str, *, variables: int, rows: int, family: str | None = None
) -> Table:
    """Sample a table of the domain `name`, with its columns in topological order.

    The labels are the latent projection of the population's graph. Selection and measurement
    error make further columns dependent, but add neither an edge nor a confounded pair.
    `family` is a key of `ORDERED_GRAPHS`, by default one of the domain's.
    """
    domain_class, has_selection = DOMAINS[name], rng.random() < _SELECTION_PROBABILITY
    population_size = round(rows * rng.uniform(1.2, 2.5)) if has_selection else rows
    domain = domain_class(rng, _sample_row_dependence(rng, domain_class, population_size))
    family = "pair" if variables == 2 else family or pick(rng, domain.GRAPH_FAMILIES)
    if rng.random() < _EMPTY_GRAPH_PROBABILITY:
        family = "empty"
    graph, is_hidden = _sample_graph(domain, family, variables)
    design = None
    if rng.random() < domain.INTERVENTION_PROBABILITY:
        design = InterventionDesign.sample(rng, population_size, variables)

    nodes = _sample_nodes(domain, graph, is_hidden, design)
    observed = [nodes[index] for index in np.flatnonzero(~is_hidden)]
    values, is_all_confounded = domain.record(np.stack([node.recorded for node in observed]).T)
    intervened = design.intervened if design else np.zeros(values.shape, dtype=bool)
    if has_selection:
        selected_rows = _select_rows(rng, values, rows)
        values, intervened = values[selected_rows], intervened[selected_rows]
    adjacency, confounded = project_hidden_nodes(graph, is_hidden)
    if is_all_confounded:
        confounded = ~np.eye(variables, dtype=bool)
    is_nominal = np.array([node.is_nominal for node in observed])
    is_nominal &= (values == np.rint(values)).all(0)
    types = infer_column_types(values, is_nominal)
    return Table(
        values,
        intervened,
        adjacency,
        family,
        name,
        domain.noise,
        column_types=types,
        confounded=confounded,
    )


def _sample_row_dependence(rng: Generator, domain: type[Domain], count: int) -> IndependentRows:
    if rng.random() < domain.SERIES_PROBABILITY:
        return SeriesRows(rng, count)
    return GroupedRows(rng, count) if rng.random() < _GROUP_PROBABILITY else IndependentRows(count)


def _sample_graph(domain: Domain, family: str, variable_count: int) -> tuple[Bools, Bools]:
    """Return an upper triangular graph, and which of its nodes are hidden."""
    rng, node_count = domain.rng, variable_count
    if variable_count > 2 and rng.random() < _HIDDEN_NODE_PROBABILITY:
        node_count += int(rng.integers(1, variable_count // 4 + 2))
    graph = ORDERED_GRAPHS[family](rng, node_count)
    is_hidden = rng.permutation(node_count) >= variable_count
    edges = np.zeros((0, node_count), dtype=bool)
    if rng.random() < domain.FACTOR_PROBABILITY:
        edges = domain.sample_factor_edges(graph)
    if rng.random() < _CONFOUNDER_PROBABILITY:
        edges = np.concatenate([edges, sample_local_confounders(rng, node_count)])
    return prepend_hidden_roots(graph, is_hidden, edges)


def _sample_nodes(
    domain: Domain, graph: Bools, is_hidden: Bools, design: InterventionDesign | None
) -> list[Node]:
    nodes: list[Node] = []
    columns = np.cumsum(~is_hidden) - 1
    for index, is_parent in enumerate(graph.T):
        parents = [nodes[parent] for parent in np.flatnonzero(is_parent)]
        for _ in range(_MAX_ATTEMPTS):  # a threshold or a gate may give a constant
            node = (
                domain.sample_child(parents)
                if parents
                else domain.sample_root(is_hidden=bool(is_hidden[index]))
            )
            if node.recorded.min() < node.recorded.max():
                break
        if design and not is_hidden[index]:
            is_discrete = bool((node.recorded == np.rint(node.recorded)).all())
            readout, values = design.apply(
                domain.rng, int(columns[index]), node.recorded, is_discrete=is_discrete
            )
            node = node._replace(values=values, readout=readout)
        nodes.append(node)
    return nodes


def _select_rows(rng: Generator, values: Floats, count: int) -> NDArray[np.int64]:
    """Return the sorted indices of the `count` rows with the top noisy score of 1 to 3 columns."""
    inputs = standardize_fast(values[:, rng.permutation(values.shape[1])[: rng.integers(1, 4)]])
    scores = standardize_fast(inputs @ rng.normal(size=int(inputs.shape[1])))
    scores += rng.normal(0, rng.uniform(0.05, 1.5), len(values))
    return np.sort(scores.argsort()[-count:])
