"""A layered layout of an acyclic graph, with every cause above its effects. Units are inches."""

from collections.abc import Hashable, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression, linprog

_LEVEL_INCHES, _MAX_GAP_INCHES, _BEND_INCHES, _LABEL_INCHES = 0.8, 1.9, 0.11, 0.85
_SWEEP_COUNT, _MIN_LEVEL_CAPACITY = 16, 8


class Bend(NamedTuple):
    """The point at which an edge crosses a level."""

    cause: Hashable
    effect: Hashable
    level: int


class Layout(NamedTuple):
    """`routes` lists each edge's cause, bends and effect. `positions` has (x, y) for all those."""

    positions: dict[Any, tuple[float, float]]
    routes: dict[Any, list[Any]]


def compute_layout(graph: nx.DiGraph, widths: Mapping[Any, float], *, has_labels: bool) -> Layout:
    """Lay out nodes of these `widths`. `has_labels` reserves space at each edge's first bend."""
    level_step = 2 if has_labels else 1  # labels occupy the levels between those of the nodes
    depths = {node: depth * level_step for node, depth in _assign_depths(graph).items()}
    levels: list[list[Any]] = [[] for _ in range(max(depths.values()) + 1)]
    for node in graph:
        levels[depths[node]].append(node)
    routes, widths = {}, dict(widths)
    for cause, effect in graph.edges:
        bends = [Bend(cause, effect, level) for level in range(depths[cause] + 1, depths[effect])]
        routes[cause, effect] = [cause, *bends, effect]
        for index, bend in enumerate(bends):
            levels[bend.level].append(bend)
            widths[bend] = _LABEL_INCHES if has_labels and not index else _BEND_INCHES
    segments = nx.DiGraph(step for route in routes.values() for step in pairwise(route))
    segments.add_nodes_from(graph)
    x, y = _compute_abscissas(levels, segments, widths), 0.0
    positions: dict[Any, tuple[float, float]] = {}
    for level in levels:
        positions |= {node: (x[node], y) for node in level}
        # Long horizontal segments need height, or they overlap as parallel lines.
        spans = [abs(x[upper] - x[lower]) for upper, lower in segments.out_edges(level)]
        y -= min(_LEVEL_INCHES / level_step**0.6 + 0.012 * sum(spans), _MAX_GAP_INCHES)
    return Layout(positions, routes)


def _assign_depths(graph: nx.DiGraph) -> dict[Any, int]:
    """Minimize the total edge length, then split wide levels. Isolated nodes are at the bottom."""
    connected = [node for node in graph if graph.degree(node)]
    generations: dict[int, list[Any]] = {}
    if connected:
        # An incidence matrix is totally unimodular, so the optimal vertex is integral.
        lengths = nx.incidence_matrix(graph, connected, oriented=True).T
        solution = linprog(lengths.sum(0), -lengths, -np.ones(graph.size())).x
        for node, depth in zip(connected, solution, strict=True):
            generations.setdefault(round(depth), []).append(node)
    capacity = max(_MIN_LEVEL_CAPACITY, round(1.4 * len(graph) ** 0.5))
    levels: list[list[Any]] = []
    for nodes in [*(generations[depth] for depth in sorted(generations)), list(nx.isolates(graph))]:
        nodes.sort(key=lambda node: graph.out_degree(node) - graph.in_degree(node))
        level_count = -(-len(nodes) // capacity)
        bounds = np.linspace(0, len(nodes), level_count + 1).round().astype(int)
        levels += [nodes[start:stop] for start, stop in pairwise(bounds)]
    return {node: depth for depth, level in enumerate(levels) for node in level}


def _compute_abscissas(
    levels: list[list[Any]], segments: nx.DiGraph, widths: Mapping[Any, float]
) -> dict[Any, float]:
    """Sort each level by its neighbors' barycenters, and move it as near to them as fits."""
    x = dict.fromkeys(segments, 0.0)
    for sweep in range(2 * _SWEEP_COUNT):
        is_upward, is_ordering = sweep % 2 == 1, sweep < _SWEEP_COUNT
        for level in filter(None, levels[:: -1 if is_upward else 1]):
            barycenters = {}
            for node in level:
                neighbors = list((segments.succ if is_upward else segments.pred)[node])
                if not (is_ordering and neighbors):
                    neighbors = [*segments.pred[node], *segments.succ[node]]
                barycenters[node] = sum(x[each] for each in neighbors) / max(len(neighbors), 1)
            level.sort(key=barycenters.__getitem__)
            level_widths = np.array([widths[node] for node in level])
            offsets = level_widths.cumsum() - level_widths / 2
            shifts = isotonic_regression([barycenters[node] for node in level] - offsets).x
            if is_ordering:  # packed levels keep the picture narrow
                shifts = np.full(len(level), -level_widths.sum() / 2)
            x |= zip(level, (offsets + shifts).tolist(), strict=True)
    return x
