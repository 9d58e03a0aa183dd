"""Draw results on matplotlib axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from probekit.analysis import paper
from probekit.analysis.config import CONTROLS, PRETRAINED, RANDOM, RAW, UNTRAINED
from probekit.analysis.results import Results, estimate_group_means, estimate_mean
from probekit.data.tables import Bools, Table

PALETTE = sns.color_palette("colorblind")
WEIGHT_COLORS = {PRETRAINED: PALETTE[0], UNTRAINED: PALETTE[4], RANDOM: PALETTE[1], RAW: PALETTE[7]}
SERIES_COLORS = [PALETTE[index] for index in (0, 2, 3, 9, 6, 8)]  # none is a control's
PAPER_STYLE: dict[str, Any] = {"color": "black", "marker": "x", "markersize": 5, "linewidth": 0.8}
PAPER_LABEL = "paper (median)"
_MAX_SIZE_TICKS = 12


def draw_curve(
    axes: Axes, x: Any, mean: Any, low: Any, high: Any, *, band: float = 0.18, **style: Any
) -> None:
    """Draw means as a line and their intervals as a band, whose opacity is `band`."""
    style.setdefault("marker", "o")
    (line,) = axes.plot(x, mean, markersize=4, **style)
    positions, color = np.asarray(x, float), line.get_color()
    if len(positions) == 1:  # a band would have no width
        axes.vlines(positions, low, high, color=color, linewidth=0.8)
    else:
        axes.fill_between(positions, low, high, color=color, alpha=band, linewidth=0)


def create_panels(
    results: Results, title: str, widths: Sequence[float], *, encoder: str = "", **options: Any
) -> tuple[Figure, Any]:
    """Return a figure whose title names the encoder, and a row of axes with `widths` in inches."""
    figure = Figure(figsize=(max(7, sum(widths)), 4.4), layout="constrained")
    figure.suptitle(
        f"{title} (encoder: {encoder or results.design.encoder.name})", parse_math=False
    )
    (axes,) = figure.subplots(1, len(widths), width_ratios=widths, squeeze=False, **options)
    sns.despine(figure)
    return figure, axes


def draw_means(axes: Axes, rows: pd.DataFrame, x: str, metric: str = "ap", **style: Any) -> None:
    """Draw the mean of `metric` and its interval at each value of the column `x`, if any."""
    if not rows.empty:
        points = estimate_group_means(rows, x, metric).sort_values(x)
        draw_curve(axes, points[x], points["mean"], points["low"], points["high"], **style)


def draw_size_curve(axes: Axes, rows: pd.DataFrame, metric: str = "ap", **style: Any) -> None:
    """Draw means by the number of variables. Many distinct sizes are binned in tens."""
    is_binned = rows["features"].nunique() > _MAX_SIZE_TICKS
    rows = rows.assign(features=np.ceil(rows["features"] / 10) * 10) if is_binned else rows
    draw_means(axes, rows, "features", metric, **style)
    axes.set(xlabel="variables, rounded up" if is_binned else "variables")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def draw_controls(
    axes: Axes, results: Results, study: str, metric: str = "ap", **filters: Any
) -> None:
    """Draw each control: as a curve if it has several layers, and else as a horizontal line."""
    for weights in CONTROLS:
        rows = results.select(study, weights=weights, **filters)
        style = {"label": weights, "color": WEIGHT_COLORS[weights], "linestyle": "--"}
        if rows["layer"].nunique() > 1:
            draw_means(axes, rows, "layer", metric, **style)
        else:
            draw_level(axes, rows, metric, **style)


def draw_level(axes: Axes, rows: pd.DataFrame, metric: str = "ap", **style: Any) -> None:
    """Draw the mean of `metric` as a horizontal line, if there are rows."""
    if (mean := estimate_mean(rows, metric).mean) is not None:
        axes.axhline(mean, linewidth=1.2, **style)


def draw_correlation(axes: Axes, results: Results) -> None:
    rows = results.select("baselines", probe="correlation")
    draw_level(axes, rows, label="absolute correlation", color="saddlebrown", linestyle=":")


def draw_bars(
    axes: Axes,
    rows: pd.DataFrame,
    x: str,
    hue: str,
    colors: Mapping[str, Any],
    paper_values: Mapping[str, float | None] | None = None,
) -> None:
    """Draw mean AP by the columns `x` and `hue`, and `paper_values` over each first bar."""
    points, names = estimate_group_means(rows, [x, hue]), list(rows[x].unique())
    colors = {name: color for name, color in colors.items() if name in set(rows[hue])}
    width = 0.8 / len(colors)
    for index, (name, color) in enumerate(colors.items()):
        bars = points[points[hue] == name]
        positions = bars[x].map(names.index).to_numpy(float) + width * (index + 0.5) - 0.4
        errors = np.abs(bars[["low", "high"]].to_numpy().T - bars["mean"].to_numpy())
        style = {"color": color, "label": name, "error_kw": {"lw": 0.8}}
        axes.bar(positions, bars["mean"], width, yerr=errors, **style)
    if paper_values:
        values = np.array([paper_values.get(name) for name in names], float)
        positions = np.arange(len(names)) + width / 2 - 0.4
        axes.plot(positions, values, linestyle="", label=PAPER_LABEL, **PAPER_STYLE)
    labels = [name.replace(", ", ",\n").replace("-", "-\n", len(names) > 6) for name in names]
    axes.set_xticks(range(len(names)), labels, parse_math=False)
    axes.set(ylabel="test AP")


def add_paper_note(figure: Figure) -> None:
    note = f"Crosses: {paper.SOURCE}. All else: means with 95% intervals, measured here."
    figure.supxlabel(note, fontsize=9, color="#555")


def add_legend(axes: Axes, column_count: int) -> None:
    """Put a legend below the axes, if anything in them has a label."""
    if axes.get_legend_handles_labels()[0]:
        position: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18)}
        for text in axes.legend(frameon=False, ncols=column_count, **position).get_texts():
            text.set_parse_math(False)


def format_layer_axes(panels: Sequence[Axes], column_count: int = 2) -> None:
    """Label the x axes with integer layers, and add the legends."""
    for axes in panels:
        axes.set(xlabel="layer")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        add_legend(axes, column_count)


def draw_graph(axes: Axes, edges: Bools, table: Table) -> None:
    """Draw `edges` [variables, variables] on a circle. Those that `table` lacks are dashed."""
    graph = nx.from_numpy_array(edges, create_using=nx.DiGraph)
    truth = edges if table.adjacency is None else table.adjacency
    nx.draw_circular(
        graph,
        ax=axes,
        labels=dict(enumerate(table.columns)),
        node_color="#e4e4e4",
        node_size=650,
        edge_color=["black" if truth[edge] else PALETTE[3] for edge in graph.edges],
        style=["solid" if truth[edge] else "dashed" for edge in graph.edges],
        connectionstyle="arc3,rad=0.08",
        arrowsize=14,
    )
    axes.set(aspect="equal", xlim=(-1.25, 1.25), ylim=(-1.25, 1.25))
    if (edges & ~truth).any():
        false_edge = Line2D([], [], color=PALETTE[3], linestyle="dashed", label="not a true edge")
        axes.legend(
            handles=[false_edge], frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0.02)
        )
