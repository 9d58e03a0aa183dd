"""Draw a discovered graph: signs, strengths, open directions and suspected confounding."""

import math
import textwrap
import warnings
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, PathPatch
from matplotlib.path import Path
from matplotlib.text import Text
from numpy.typing import ArrayLike

from probekit.data.tables import Bools
from probekit.discovery.graph_layout import Layout, compute_layout

_POSITIVE_COLOR, _NEGATIVE_COLOR, _UNSIGNED_COLOR = "#1f66ac", "#c2451e", "#666666"
_HIDDEN_COLOR = "#7b3fa0"
_LETTER_INCHES, _TAG_INCHES, _MAX_FIGURE_INCHES = 0.085, 0.3, 60
_MAX_ANNOTATED_EDGES = 20
_MAX_EDGES_WITH_HIDDEN_NODES = 40  # above it, tags on the variables replace those nodes' edges
_MAX_HIDDEN_CAUSES = 12
_TEXT_STYLE: dict[str, Any] = {"ha": "center", "va": "center", "parse_math": False}


@dataclass(frozen=True)
class HiddenCause:
    """A suspected common cause of `variables`. `probability` is the mean over their pairs."""

    name: str
    variables: tuple[str, ...]
    probability: float


def group_confounded_pairs(
    names: list[str], confounding: ArrayLike, threshold: float
) -> list[HiddenCause]:
    """Cover the pairs at or above `threshold` in `confounding` [variables, variables] by groups.

    A group starts from the likeliest uncovered pair, and gains each variable that is confounded
    with more than two thirds of its members. Groups that overlap by that much are merged. The
    likeliest group comes first.
    """
    probabilities = np.asarray(confounding, dtype=float) * (1 - np.eye(len(names)))
    is_suspected, groups = probabilities >= threshold, list[list[int]]()
    uncovered = np.where(is_suspected, probabilities, 0)
    while uncovered.any():
        members = _grow_group(is_suspected, list(divmod(int(uncovered.argmax()), len(names))))
        for group in groups:
            if len({*group} & {*members}) > 2 / 3 * len(members):
                groups.remove(group)
                members = sorted({*group, *members})
                break
        groups.append(members)
        uncovered[np.ix_(members, members)] = 0
    means = [probabilities[np.ix_(each, each)].sum() / math.perm(len(each), 2) for each in groups]
    return [
        HiddenCause(f"U{rank}", tuple(names[i] for i in sorted(groups[index])), float(means[index]))
        for rank, index in enumerate(np.argsort(np.negative(means), kind="stable"), 1)
    ]


def _grow_group(is_suspected: Bools, members: list[int]) -> list[int]:
    while True:
        fractions = is_suspected[members].mean(0)
        fractions[members] = 0
        if fractions.max() <= 2 / 3:
            return members
        members = [*members, int(fractions.argmax())]


def _format_label(node: str | HiddenCause) -> str:
    if isinstance(node, HiddenCause):
        return f"{node.name}: {node.probability:.0%}"
    return textwrap.fill(node, 18, max_lines=3, placeholder="…") or " "


def _make_curve(points: list[Any]) -> Path:
    """Return a Bézier curve through `points` that is vertical at each of them."""
    vertices = [points[0]]
    for (x0, y0), (x1, y1) in pairwise(points):
        vertices += [(x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2), (x1, y1)]
    return Path(vertices, [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1))


def _select_font_families(names: list[str]) -> list[str]:
    """Return the default font family, and installed fallbacks for the characters that it lacks."""
    families = list(rcParams["font.family"])

    def get_characters(path: str) -> set[str]:
        return set(map(chr, font_manager.get_font(path).get_charmap()))

    missing = set("".join(names)) - get_characters(
        font_manager.findfont(font_manager.FontProperties())
    )
    for font in font_manager.fontManager.ttflist:
        is_usable = missing and "Last Resort" not in font.name and font.style == "normal"
        if is_usable and (covered := missing & get_characters(font.fname)):
            families.append(font.name)
            missing -= covered
    if missing:
        warnings.warn(
            f"No installed font has the characters {''.join(sorted(missing)[:12])}, so the picture "
            "shows boxes. Install a font that has them, such as Noto Sans CJK for Chinese, "
            "Japanese and Korean, and delete matplotlib's font cache; or save the graph as .dot.",
            stacklevel=2,
        )
    return families


def _get_edge_style(edge: dict[str, Any]) -> dict[str, Any]:
    """An edge's color is its sign, its width its strength, and its opacity its probability."""
    if edge.get("is_hidden"):
        return {"color": _HIDDEN_COLOR, "alpha": 0.9, "linewidth": 1.3, "linestyle": ":"}
    strength = edge.get("standardized_effect", 0)
    is_signed = edge.get("effect_low", 0) * edge.get("effect_high", 0) > 0
    color = (_POSITIVE_COLOR if strength > 0 else _NEGATIVE_COLOR) if is_signed else _UNSIGNED_COLOR
    return {
        "color": color,
        "alpha": 0.25 + 0.75 * edge["link_probability"] ** 2,
        "linewidth": 0.7 + 2.2 * min(abs(strength), 1),
        "linestyle": "-" if edge["oriented"] else "--",
    }


def _draw_edge(axes: Axes, points: list[Any], edge: dict[str, Any], is_annotated: bool) -> None:
    style = _get_edge_style(edge)
    if edge["oriented"]:
        tip = points[-1]
        points = [*points[:-1], (tip[0], tip[1] + 0.09)]
        head: dict[str, Any] = {
            "arrowstyle": "-|>",
            "mutation_scale": 13,
            "shrinkA": 0,
            "shrinkB": 0,
        }
        head |= {"color": style["color"], "alpha": style["alpha"]}
        axes.add_patch(FancyArrowPatch(points[-1], tip, **head))
    axes.add_patch(PathPatch(_make_curve(points), fill=False, **style))
    if is_annotated and "effect_size" in edge:
        x, y = points[1]
        text = "{effect_size:+.3g}\n[{effect_low:.3g}, {effect_high:.3g}]".format(**edge)
        box = {"boxstyle": "round,pad=0.1", "facecolor": "white", "linewidth": 0, "alpha": 0.85}
        axes.text(x, y, text, size=6, color=style["color"], bbox=box, **_TEXT_STYLE)


def _draw_edges(axes: Axes, graph: nx.DiGraph, layout: Layout, is_annotated: bool) -> None:
    """Spread the edges along each box, in the order of their neighboring points."""
    positions, routes = layout

    def get_port(node: Any, edge: Any, *, is_incoming: bool) -> tuple[float, float]:
        edges = (graph.in_edges if is_incoming else graph.out_edges)(node)
        edges = sorted(edges, key=lambda each: positions[routes[each][-2 if is_incoming else 1]])
        (x, y), lines = positions[node], _format_label(node).splitlines()
        spacing = min(0.11, _LETTER_INCHES * max(2, *map(len, lines)) / len(edges))
        margin = (0.06 + 0.075 * len(lines)) * (1 if is_incoming else -1)
        return x + spacing * (edges.index(edge) - (len(edges) - 1) / 2), y + margin

    for edge, (cause, *bends, effect) in routes.items():
        # Without labels, an edge is vertical beside the boxes of each level that it crosses.
        offsets = (0,) if is_annotated else (0.14, -0.14)
        points = [
            (x, y + offset) for x, y in map(positions.__getitem__, bends) for offset in offsets
        ]
        start, tip = (
            get_port(cause, edge, is_incoming=False),
            get_port(effect, edge, is_incoming=True),
        )
        _draw_edge(axes, [start, *points, tip], graph.edges[edge], is_annotated)


def _draw_nodes(axes: Axes, graph: nx.DiGraph, layout: Layout, tagged: list[HiddenCause]) -> None:
    """Draw each node as a box. A variable of one of the `tagged` causes gets that cause's name."""
    families = _select_font_families([node for node in graph if isinstance(node, str)])
    for node in graph:
        box = {"boxstyle": "round,pad=0.35", "facecolor": "#f2f2f2", "edgecolor": "#777777"}
        style: dict[str, Any] = {"family": families, "bbox": box} | _TEXT_STYLE
        if isinstance(node, HiddenCause):
            box |= {"facecolor": "white", "edgecolor": _HIDDEN_COLOR, "linestyle": ":"}
            style |= {"color": _HIDDEN_COLOR, "size": 9}
        if tag := " ".join(cause.name for cause in tagged if node in cause.variables):
            box |= {"facecolor": "#ecdff5", "edgecolor": _HIDDEN_COLOR}
        label = axes.text(*layout.positions[node], _format_label(node), **style)
        if tag:
            tag_box = {"boxstyle": "round,pad=0.15", "facecolor": _HIDDEN_COLOR, "linewidth": 0}
            placement: dict[str, Any] = {"xycoords": label, "textcoords": "offset points"}
            axes.annotate(tag, (1, 1), (1, 1), size=7, color="white", bbox=tag_box, **placement)


def _add_legend(axes: Axes, lines: list[str], *, has_hidden_nodes: bool) -> None:
    handles = [
        Line2D([], [], color=_POSITIVE_COLOR, label="positive"),
        Line2D([], [], color=_NEGATIVE_COLOR, label="negative"),
        Line2D([], [], color=_UNSIGNED_COLOR, label="no clear sign"),
        Line2D([], [], color="black", linestyle="--", label="unoriented"),
    ]
    if has_hidden_nodes:
        handles.append(Line2D([], [], color=_HIDDEN_COLOR, linestyle=":", label="hidden cause"))
    style: dict[str, Any] = {"fontsize": 8, "title_fontsize": 8, "frameon": False}
    legend = axes.legend(
        handles=handles, title="\n".join(lines), loc="lower center", ncols=len(handles), **style
    )
    legend.get_title().set_multialignment("center")


def _describe_encoding(
    causes: list[HiddenCause], *, is_annotated: bool, has_tags: bool
) -> list[str]:
    """Return the lines of the legend's title."""
    lines = ["Width: standardized effect. Opacity: probability."]
    lines[0] += " Label: slope [95% interval]." if is_annotated else ""
    if causes:
        text = "U: a suspected hidden common cause, with its probability."
        if has_tags:
            labels = (_format_label(cause) for cause in causes[:_MAX_HIDDEN_CAUSES])
            text = f"Variables with the same tag may share a hidden cause. {', '.join(labels)}."
        if (omitted_count := len(causes) - _MAX_HIDDEN_CAUSES) > 0:
            text += f" {omitted_count} less likely ones are not shown."
        lines += textwrap.wrap(text, 100)
    return lines


def draw_graph(graph: nx.DiGraph, confounding: ArrayLike | None = None) -> Figure:
    """Draw an acyclic graph from top to bottom.

    Args:
        graph: Has text nodes and the attributes of `Discovery.graph`.
        confounding: The probability of a hidden common cause, [variables, variables], in the order
            of the nodes. Pairs that reach the graph's threshold are shown.
    """
    threshold, causes = graph.graph["threshold"], []
    if confounding is not None:
        causes = group_confounded_pairs(list(graph), confounding, threshold)
    shown_causes, is_annotated = causes[:_MAX_HIDDEN_CAUSES], graph.size() <= _MAX_ANNOTATED_EDGES
    hidden_edges = [(cause, name) for cause in shown_causes for name in cause.variables]
    has_tags = graph.size() + len(hidden_edges) > _MAX_EDGES_WITH_HIDDEN_NODES
    if not has_tags:
        graph = graph.copy()
        graph.add_edges_from(hidden_edges, is_hidden=True, oriented=True)
    widths = {
        node: 0.5 + _LETTER_INCHES * max(map(len, _format_label(node).splitlines()))
        for node in graph
    }
    for _, name in hidden_edges if has_tags else ():
        widths[name] += _TAG_INCHES
    layout = compute_layout(graph, widths, has_labels=is_annotated)
    legend_lines = _describe_encoding(causes, is_annotated=is_annotated, has_tags=has_tags)

    xs, ys = np.array(list(layout.positions.values())).T
    bottom, center = ys.min() - 0.9 - 0.14 * len(legend_lines), (xs.min() + xs.max()) / 2
    width, height = max(6.5, np.ptp(xs) + 2.2), 0.7 - bottom
    scale = min(1, _MAX_FIGURE_INCHES / max(width, height))
    figure = Figure(figsize=(scale * width, scale * height))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(center - width / 2, center + width / 2), ylim=(bottom, 0.7))
    axes.set_axis_off()
    _draw_nodes(axes, graph, layout, shown_causes if has_tags else [])
    _draw_edges(axes, graph, layout, is_annotated)
    _add_legend(axes, legend_lines, has_hidden_nodes=bool(causes) and not has_tags)
    title = f"Links of probability {threshold:g} or more ({graph.graph['probe']})"
    axes.text(center, 0.5, title, size=9, **_TEXT_STYLE)
    for text in axes.findobj(Text):
        text.set_fontsize(scale * float(text.get_fontsize()))
    return figure
