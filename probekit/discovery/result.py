"""A discovered graph, and the formats that it can be saved in."""

import re
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import networkx as nx
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from probekit.data.tables import Bools, Floats
from probekit.discovery.column_types import ColumnType
from probekit.discovery.effects import EFFECT_FIELDS, estimate_effects
from probekit.discovery.graphs import select_edges
from probekit.discovery.identifiability import find_identified_edges
from probekit.discovery.knowledge import Knowledge
from probekit.discovery.sample import Sample
from probekit.errors import ProbekitError
from probekit.io.cells import strip_control_characters
from probekit.io.writers import format_csv
from probekit.storage import write_atomically, write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".csv", ".graphml", ".dot", ".gv", ".png", ".svg", ".pdf")
type _Graph = tuple[Bools, dict[str, NDArray[Any]]]


def check_threshold(threshold: float) -> float:
    """Return `threshold`, or raise `ProbekitError` if it is not in (0, 1]."""
    if not 0 < threshold <= 1:
        raise ProbekitError(f"`threshold` is {threshold}; expected a value above 0 and up to 1.")
    return threshold


def check_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, or raise `ProbekitError` if it is not in `FORMATS`."""
    if path.suffix.lower() not in FORMATS:
        raise ProbekitError(f"Cannot write {path}; expected a suffix among {', '.join(FORMATS)}.")
    return path.suffix.lower()


def _quote_dot(text: Hashable) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", strip_control_characters(text)) + '"'


def _format_dot_node(name: Hashable) -> str:
    """Graphviz expands entities such as &lt; in labels, so such a name needs an escaped label."""
    if re.search(r"&#?\w+;", str(name)):
        return f"{_quote_dot(name)} [label={_quote_dot(str(name).replace('&', '&amp;'))}]"
    return _quote_dot(name)


@dataclass(frozen=True, eq=False)
class Discovery:
    """The result of `discover`.

    Attributes:
        probabilities: Of each edge, with a row per cause and a column per effect.
        confounding: The symmetric probabilities of a hidden common cause, or None from a probe.
        threshold: The default minimum probability of a link in the graph.
        columns: The names of all of the table's columns.
        rows: The number of analyzed rows.
        intervened_rows: The number of those with an intervention.
        left_out: The reason why each excluded column is not a variable.
        imputed: The number of imputed cells of each variable. Only a probe needs any.
        merged: The indicator columns that each merged variable replaces.
        column_types: The inferred or declared type of each column.
        notes: Descriptions of all changes to the table.
        probe: The name of the model, or of the probe and its encoder.
    """

    probabilities: pd.DataFrame
    confounding: pd.DataFrame | None
    threshold: float
    columns: list[Hashable]
    rows: int
    intervened_rows: int
    left_out: dict[Hashable, str]
    imputed: dict[Hashable, int]
    merged: dict[Hashable, list[Hashable]]
    column_types: dict[Hashable, ColumnType]
    notes: list[str]
    probe: str
    resampled: Floats = field(repr=False)
    samples: list[Sample] = field(repr=False)
    knowledge: Knowledge = field(repr=False)
    _graph_cache: dict[float, _Graph] = field(default_factory=dict, init=False, repr=False)

    @property
    def stability(self) -> pd.DataFrame:
        """The fraction of resampled halves of the rows in which each edge reaches the threshold."""
        if not len(self.resampled):
            raise ProbekitError("Stability needs resampled rows. Pass `resamples=20` to discover.")
        fractions = (self.resampled >= self.threshold).mean(0)
        return pd.DataFrame(fractions, self.probabilities.index, self.probabilities.columns)

    @property
    def edges(self) -> pd.DataFrame:
        """Every ordered pair, likeliest first.

        `status` is "oriented" for an edge of the graph, "unoriented" for both directions of a link
        whose direction is open, and "absent" otherwise. The effect is NaN outside the graph.
        `confounding` is the probability of a hidden common cause.
        """
        return self._list_pairs(self.threshold)

    def expand_to_columns(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """Expand a matrix [variables, variables] to [columns, columns].

        A column that is not a variable gets zeros, and a one-hot column its variable's entries.
        """
        indices = {name: index for index, name in enumerate(self.probabilities.index)}
        for name, members in self.merged.items():
            indices |= dict.fromkeys(members, indices.get(name, -1))
        selected = [indices.get(name, -1) for name in self.columns]  # -1 selects the padding
        return np.pad(matrix, (0, 1))[np.ix_(selected, selected)]

    def _list_pairs(self, threshold: float) -> pd.DataFrame:
        names, (adjacency, matrices) = self.probabilities.index, self._get_graph(threshold)
        causes, effects = np.nonzero(~np.eye(len(names), dtype=bool))
        pairs = pd.DataFrame({"cause": names[causes], "effect": names[effects]})
        pairs["probability"] = self.probabilities.to_numpy()[causes, effects]
        if len(self.resampled):
            pairs["stability"] = (self.resampled[:, causes, effects] >= threshold).mean(0)
        is_open = adjacency & ~matrices["oriented"]
        codes = (matrices["oriented"] + 2 * (is_open | is_open.T))[causes, effects]
        pairs["status"] = np.array(["absent", "oriented", "unoriented"], object)[codes]
        for name in (*EFFECT_FIELDS[:3], "confounding"):
            if name in matrices:
                pairs[name] = matrices[name][causes, effects]
        return pairs.sort_values("probability", ascending=False, kind="stable", ignore_index=True)

    def _get_graph(self, threshold: float) -> _Graph:
        """Return the graph's adjacency matrix, and the matrix of each edge attribute."""
        if threshold not in self._graph_cache:
            self._graph_cache.clear()
            self._graph_cache[threshold] = self._select_graph(threshold)
        return self._graph_cache[threshold]

    def _select_graph(self, threshold: float) -> _Graph:
        probabilities = self.probabilities.to_numpy()
        adjacency, is_oriented = select_edges(
            probabilities,
            check_threshold(threshold),
            self.knowledge.required,
            self.knowledge.precedes,
        )
        is_oriented = find_identified_edges(self.samples, adjacency, is_oriented, self.knowledge)
        matrices = {
            "probability": probabilities,
            "link_probability": np.minimum(probabilities + probabilities.T, 1),
            "oriented": is_oriented,
        }
        if len(self.resampled):
            links = self.resampled + self.resampled.mT
            matrices["stability"] = (
                np.where(is_oriented, self.resampled, links) >= threshold
            ).mean(0)
        if self.confounding is not None:
            matrices["confounding"] = self.confounding.to_numpy()
        matrices |= zip(EFFECT_FIELDS, estimate_effects(self.samples, adjacency), strict=True)
        return adjacency, matrices

    def graph(self, threshold: float | None = None) -> nx.DiGraph:
        """Return the acyclic graph of the links whose probability reaches `threshold`.

        Each edge has the attributes `probability`, `link_probability` (of either direction) and
        `oriented`. An unoriented link is one edge with `oriented=False`. Where they are defined,
        an edge also has `confounding`, `stability`, `effect_size`, `effect_low`, `effect_high` and
        `standardized_effect`.
        """
        threshold = self.threshold if threshold is None else threshold
        names, (adjacency, matrices) = list(self.probabilities.index), self._get_graph(threshold)
        graph = nx.DiGraph(probe=self.probe, threshold=threshold)
        graph.add_nodes_from(names)
        for cause, effect in np.argwhere(adjacency):
            values = {name: matrix[cause, effect].item() for name, matrix in matrices.items()}
            attributes = {name: value for name, value in values.items() if np.isfinite(value)}
            graph.add_edge(names[cause], names[effect], **attributes)
        return graph

    def dot(self, threshold: float | None = None) -> str:
        """Return the graph as DOT text. An unoriented link is dashed and has no arrowhead."""
        graph = self.graph(threshold)
        lines = [f"comment={_quote_dot(self.probe)}", *map(_format_dot_node, graph)]
        for cause, effect, edge in graph.edges(data=True):
            probability = edge["probability" if edge["oriented"] else "link_probability"]
            attributes = [f'label="{probability:.2f}"']
            attributes += [] if edge["oriented"] else ["dir=none", "style=dashed"]
            attributes += [f'{key}="{edge[key]:.6g}"' for key in EFFECT_FIELDS if key in edge]
            lines.append(f"{_quote_dot(cause)} -> {_quote_dot(effect)} [{', '.join(attributes)}]")
        return "digraph {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"

    def plot(self, threshold: float | None = None) -> Figure:
        """Return a picture of the graph. Warns if no installed font has a name's characters."""
        from probekit.discovery.plotting import draw_graph  # matplotlib takes a second to import

        graph = nx.relabel_nodes(self.graph(threshold), strip_control_characters)
        return draw_graph(graph, self.confounding)

    def save(self, path: str | Path, threshold: float | None = None) -> None:
        """Write every pair as .csv, or the graph as .graphml, .dot, .png, .svg or .pdf."""
        suffix = check_format(path := Path(path))
        if suffix == ".csv":
            threshold = self.threshold if threshold is None else threshold
            write_text(path, format_csv(self._list_pairs(threshold)))
        elif suffix in (".dot", ".gv"):
            write_text(path, self.dot(threshold))
        elif suffix == ".graphml":
            graph = nx.relabel_nodes(self.graph(threshold), strip_control_characters)
            with write_atomically(path) as temporary_path:
                nx.write_graphml(graph, temporary_path)
        else:
            figure = self.plot(threshold)
            with write_atomically(path) as temporary_path, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")  # `plot` has reported them
                figure.savefig(temporary_path, format=suffix[1:], dpi=130)
