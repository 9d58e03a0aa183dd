"""The targets that are Boolean functions of a table's graph, with one value per ordered pair."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Literal

import numpy as np

from probekit.data.graphs import reachability
from probekit.data.tables import Bools, Table, require_graphs

GraphTarget = Literal["edges", "skeleton", "ancestors", "blanket", "shuffled"]
UNDIRECTED: tuple[GraphTarget, ...] = ("skeleton", "blanket")


def _shuffled(edges: Bools, table: Table) -> Bools:
    """Permute the nodes at random, as a control task that cannot be decoded."""
    order = np.random.default_rng(zlib.crc32(table.values[0].tobytes())).permutation(len(edges))
    return edges[np.ix_(order, order)]


_TARGETS: dict[GraphTarget, Callable[[Bools, Table], Bools]] = {
    "edges": lambda edges, _: edges,
    "skeleton": lambda edges, _: edges | edges.T,
    "ancestors": lambda edges, _: reachability(edges),
    "blanket": lambda edges, _: edges | edges.T | edges @ edges.T,
    "shuffled": _shuffled,
}


def compute_target(table: Table, target: GraphTarget = "edges") -> Bools:
    require_graphs([table])
    assert table.adjacency is not None
    truth = _TARGETS[target](table.adjacency, table)
    return truth & ~np.eye(len(truth), dtype=bool)


def drop_interventional_rows(table: Table) -> Table:
    """The table without its interventional rows."""
    kept = ~table.intervened.any(1)
    return dataclasses.replace(table, values=table.values[kept], intervened=table.intervened[kept])
