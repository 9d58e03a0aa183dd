"""How do the probes compare with causal discovery methods? The paper's Figures 2, 4 and 7."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.analysis import paper, plots
from probekit.analysis.claims import Claim, compare_rows, list_comparison_layer_claims
from probekit.analysis.config import MIXED, PRETRAINED, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_difference, select_common_tables
from probekit.analysis.tables import format_mean, format_scores
from probekit.baselines.registry import BASELINES
from probekit.priors.graphs import GRAPHS, sample_graph

_AVICI_MARGIN = 0.05  # in AUROC
_EASY_FAMILIES = ["scale_free_in", "scale_free_out", "geometric"]
_BASELINE_COLORS = (
    "crimson",
    "deepskyblue",
    "indigo",
    "teal",
    "silver",
    "saddlebrown",
    "olive",
    "gold",
    "magenta",
    "lime",
)
_METRIC_LABELS = {"auroc": "test AUROC", "ap": "test AP", "seconds": "seconds per table, one core"}


def list_baseline_runs(design: StudyConfig, probe: str) -> list[RunSpec]:
    return [design.make_spec(probe), *design.make_control_specs(probe)]


def select_methods(results: Results, rows: str = MIXED, min_fraction: float = 0) -> pd.DataFrame:
    """Return the probes, the first probe's controls and the baselines, on their common tables.

    The column `method` names each. Those with less than `min_fraction` of the tables are omitted.
    """
    frame = results.select("baselines", weights=None, rows=rows)
    is_control = frame["weights"].notna() & (frame["weights"] != PRETRAINED)
    frame["method"] = frame["probe"].mask(is_control, frame["probe"] + " on " + frame["weights"])
    frame = frame[~is_control | (frame["probe"] == results.design.get_probes("baselines")[0])]
    counts = frame.groupby("method")["table"].transform("nunique")
    return select_common_tables(frame[counts >= min_fraction * counts.max()], "method")


def _list_probe_claims(results: Results, probe: str) -> Iterator[Claim]:
    rows, requested = results.select("baselines", probe=probe), results.design.baselines
    yield from list_comparison_layer_claims(results, "baselines", probe)
    for name in filter(requested.__contains__, ("gies", "igsp", "dcdi", "avici")):
        other = results.select("baselines", probe=name)
        text, metrics, threshold = f"The probe beats {name.upper()}", ["auroc", "ap"], 0.0
        if name == "avici":
            text = f"The probe is within {_AVICI_MARGIN} of AVICI"
            metrics, threshold = ["auroc"], -_AVICI_MARGIN
        for metric in metrics:
            measure = f"{metric.upper()} of {probe} minus {name}, {other['table'].nunique()} tables"
            yield compare_rows(
                results, text, measure, rows, other, metric=metric, threshold=threshold
            )
    size = rows["features"]
    yield compare_rows(
        results,
        "AP falls as tables get wider",
        f"AP of {probe} at {size.min()} minus {size.max()} variables (unpaired)",
        rows[size == size.min()],
        rows[size == size.max()],
        paired=False,
    )
    wide = rows[size > size.median()]
    is_easy = wide["family"].isin(_EASY_FAMILIES)
    yield compare_rows(
        results,
        "Wide scale-free and geometric graphs are easier than the others",
        f"Difference in AP of {probe} above {size.median():g} variables (unpaired)",
        wide[is_easy],
        wide[~is_easy],
        paired=False,
    )


def list_baseline_claims(results: Results) -> Iterator[Claim]:
    for probe in results.design.get_probes("baselines"):
        yield from _list_probe_claims(results, probe)


def make_baselines_table(results: Results) -> pd.DataFrame:
    design, frame = results.design, results.select("baselines", rows=None)
    reference = design.get_probes("baselines")[0]
    records = []
    for method, rows in frame.groupby("probe", sort=False):
        mixed = rows[rows["rows"] == MIXED]
        lead = estimate_difference(results.select("baselines", probe=reference), mixed)
        records.append(
            {"method": method, "tables": str(mixed["table"].nunique())}
            | format_scores(rows)
            | {f"AP of {reference} minus this": "-" if method == reference else lead.text()}
            | {"seconds": format_mean(mixed["seconds"], 2)}
            | {"failures": str(mixed["failure"].notna().sum())}
        )
    table = pd.DataFrame(records)
    failures = frame.dropna(subset="failure").groupby(["probe", "rows", "failure"]).size()
    table.attrs["notes"] = [
        f"Methods that fit a graph average {design.budget.resamples} resampled fits, with a "
        f"timeout of {design.budget.seconds:g} s per table.",
        *(
            f"{method} failed on {count} {rows} table(s): {cause}."
            for (method, rows, cause), count in failures.items()
        ),
        *(f"{method} was not run. {reason}" for method, reason in design.not_run.items()),
    ]
    return table


def _plot_methods(results: Results, rows: pd.DataFrame) -> Figure:
    title = f"Probes against baselines on the same {rows['table'].nunique()} tables"
    figure, panels = plots.create_panels(results, title, [4.6] * 3)
    probes = results.design.get_probes("baselines")
    colors = dict(zip(probes, cycle(plots.SERIES_COLORS)))
    colors |= dict(zip([*BASELINES, *results.design.baseline_codes], cycle(_BASELINE_COLORS)))
    for method, group in rows.groupby("method", sort=False):
        if method in probes:
            style = {"color": colors[method], "linewidth": 2.5}
        elif method in colors:
            style = {"color": colors[method], "linestyle": "--", "band": 0.06}
        else:
            color = plots.WEIGHT_COLORS[group["weights"].iloc[0]]
            style = {"color": color, "linestyle": ":", "band": 0}
        for axes, (metric, label) in zip(panels, _METRIC_LABELS.items(), strict=True):
            plots.draw_size_curve(axes, group.dropna(subset=metric), metric, label=method, **style)
            axes.set(ylabel=label)
    for (method, values), line in zip(paper.AP_BY_SIZE.items(), ("-", "-.", "--"), strict=True):
        points = zip(*values.items(), strict=True)
        panels[1].plot(*points, label=f"paper: {method}", linestyle=line, **plots.PAPER_STYLE)
    panels[2].set_yscale("log")
    figure.legend(*panels[1].get_legend_handles_labels(), frameon=False, loc="outside right center")
    plots.add_paper_note(figure)
    return figure


def plot_baselines(results: Results) -> Figure:
    """Draw every method, on the tables that the slowest one was run on."""
    return _plot_methods(results, select_methods(results))


def plot_fast_baselines(results: Results) -> Figure | None:
    """Draw the methods that were run on at least half of the tables, if that omits any."""
    rows = select_methods(results, min_fraction=0.5)
    is_same = rows["method"].nunique() == select_methods(results)["method"].nunique()
    return None if is_same else _plot_methods(results, rows)


def _draw_heatmap(axes: Axes, rows: pd.DataFrame, kind: str, *, show_methods: bool) -> None:
    means = rows.pivot_table("ap", "method", kind, sort=False).sort_index(axis=1)
    style = {"annot": True, "fmt": ".2f", "annot_kws": {"size": 8}, "cmap": "Blues", "cbar": False}
    sns.heatmap(means, ax=axes, vmin=0, vmax=1, yticklabels=show_methods, xticklabels=True, **style)
    axes.set(xlabel="", ylabel="", title=kind)
    axes.set_xticks(axes.get_xticks(), means.columns, rotation=35, ha="right")


def plot_families(results: Results) -> Figure:
    rows, probe = (
        select_methods(results, min_fraction=0.5),
        results.design.get_probes("baselines")[0],
    )
    kinds = ("family", "mechanism", "noise")
    widths = [4, *(0.6 * max(2, rows[kind].nunique()) for kind in kinds)]
    title = f"AP by kind of table, on the same {rows['table'].nunique()} tables"
    figure, (curves, *heatmaps) = plots.create_panels(results, title, widths)
    figure.set_size_inches(sum(widths) + 3, 5)
    groups = rows[rows["method"] == probe].groupby("family")
    for (family, group), color in zip(groups, cycle(plots.PALETTE)):
        plots.draw_size_curve(curves, group, label=family, color=color, band=0.08)
    curves.set(ylabel="test AP", title=f"{probe} probe")
    plots.add_legend(curves, 2)
    for axes, kind in zip(heatmaps, kinds, strict=True):
        _draw_heatmap(axes, rows, kind, show_methods=kind == "family")
    return figure


def plot_gallery(results: Results) -> Figure:
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    figure.suptitle("Graphs of 20 variables from the paper's prior (row: cause, column: effect)")
    rng = np.random.default_rng(0)
    for column, family in zip(figure.subplots(3, len(GRAPHS)).T, GRAPHS, strict=True):
        for axes in column:
            axes.imshow(sample_graph(rng, family, 20), cmap="Blues", vmin=0, vmax=1.2)
            axes.set(xticks=[], yticks=[])
        column[0].set_title(family)
    return figure


STUDY = StudyDefinition(
    order=40,
    caption="Each method's scores on all of its tables, and its seconds per table on one core. A "
    "failure scores as chance. Compare methods with different tables by the paired difference.",
    make_table=make_baselines_table,
    figures={
        "baselines": plot_baselines,
        "fast_baselines": plot_fast_baselines,
        "families": plot_families,
        "gallery": plot_gallery,
    },
    list_runs=list_baseline_runs,
    list_claims=list_baseline_claims,
    baselines=("correlation",),
)
