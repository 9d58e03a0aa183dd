"""The built-in targets: functions of a table's graph, families and structural equations."""

from collections.abc import Iterable
from functools import partial
from typing import get_args

import numpy as np

from probekit.data import targets as graph_targets
from probekit.data.graphs import topological_order
from probekit.data.probe_target import Target
from probekit.data.tables import Bools, Floats, Table, require_graphs
from probekit.errors import ProbekitError
from probekit.plugins import resolve
from probekit.priors import mechanisms
from probekit.priors.graphs import GRAPHS
from probekit.priors.wide import mechanisms as wide

GRAPH_TARGETS = get_args(graph_targets.GraphTarget)
_MAD_TO_STD = 1.4826  # for a normal distribution


def _get_adjacency(table: Table) -> Bools:
    require_graphs([table])
    assert table.adjacency is not None
    return table.adjacency


def _get_ground_truth(table: Table, name: str) -> Floats:
    if name not in table.ground_truth:
        raise ProbekitError(
            f"{table.origin or 'A table'} has no ground_truth[{name!r}]. "
            "Use tables of a built-in prior, or choose another `target`."
        )
    return np.asarray(table.ground_truth[name], dtype=np.float64)


def _compute_robust_std(values: Floats) -> Floats:
    """Return each column's scaled median absolute deviation over its finite rows, or NaN if 0."""
    columns = (column[np.isfinite(column)] for column in values.T)
    deviations = np.array([np.median(abs(c - np.median(c))) if len(c) else 0 for c in columns])
    return np.where(deviations > 0, _MAD_TO_STD * deviations, np.nan)


def _compute_depth(table: Table) -> Floats:
    """Return the length of the longest directed path that ends at each variable."""
    adjacency = _get_adjacency(table)
    depths = np.zeros(len(adjacency))
    for node in topological_order(adjacency):
        depths[node] = depths[adjacency[:, node]].max(initial=-1) + 1
    return depths


# An encoder reads z-scores, so these two are unitless. asinh bounds the effect of Cauchy noise.


def _compute_residual(table: Table) -> Floats:
    residuals = _get_ground_truth(table, "residuals")
    return np.arcsinh(residuals / _compute_robust_std(residuals))


def _compute_coefficient(table: Table) -> Floats:
    std = _compute_robust_std(table.values)
    return np.arcsinh(_get_ground_truth(table, "coefficients") * std[:, None] / std)


def _get_family_index(table: Table, *, attribute: str, classes: tuple[str, ...]) -> float:
    family = getattr(table, attribute)
    return classes.index(family) if family in classes else np.nan


def _make_family_target(name: str, attribute: str, families: Iterable[str]) -> Target:
    classes = tuple(dict.fromkeys(families))
    compute = partial(_get_family_index, attribute=attribute, classes=classes)
    return Target("table", "categorical", compute, classes, name)


def _compute_in_degree(table: Table) -> Floats:
    return _get_adjacency(table).sum(0, dtype=np.float64)


def _compute_is_root(table: Table) -> Bools:
    return ~_get_adjacency(table).any(0)


_MECHANISMS = (*mechanisms.MECHANISMS, *wide.SIGNALS, wide.UNSCALED, wide.MIXED, "discrete")
TARGETS = {
    target.name: target
    for target in (
        *(
            Target("pair", "categorical", partial(graph_targets.compute_target, target=n), name=n)
            for n in GRAPH_TARGETS
        ),
        _make_family_target("noise", "noise", (*mechanisms.NOISES, *wide.NOISES, wide.MIXED)),
        _make_family_target("mechanism", "mechanism", _MECHANISMS),
        _make_family_target("graph_family", "graph", GRAPHS),
        Target("variable", "continuous", _compute_depth, name="depth"),
        Target("variable", "continuous", _compute_in_degree, name="in_degree"),
        Target("variable", "categorical", _compute_is_root, name="is_root"),
        Target("cell", "continuous", _compute_residual, name="residual"),
        Target("pair", "continuous", _compute_coefficient, name="coefficient"),
    )
}


def resolve_target(target: str | Target) -> Target:
    """Return a built-in or plug-in target. This may import code, so pass only a user's input."""
    resolved = resolve("target", target, TARGETS) if isinstance(target, str) else target
    if not isinstance(resolved, Target):
        raise ProbekitError(f"`target` is {target!r}; expected a name or a probekit.Target.")
    return resolved
