"""Which layer holds the causal graph? The paper's Figure 3, left."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import paper, plots
from probekit.analysis.claims import (
    Claim,
    compare_rows,
    estimate_gain,
    list_information_claims,
    select_controls,
)
from probekit.analysis.config import PRETRAINED, RANDOM, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_mean

_MIDDLE_LAYERS = (4, 6)


def list_layer_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    """All layers of raw are equal, and untrained only normalizes, so each is run once.

    Random weights are also run on the first layers, where they are strongest, and on the last.
    """
    layers = design.get_layers(probe)
    yield from (design.make_spec(probe, layer) for layer in layers)
    yield from design.make_control_specs(probe)
    for layer in sorted({1, 2, design.last_cell_layer} & set(layers)):
        yield design.make_spec(probe, layer, weights=RANDOM)


def select_sweep(results: Results, probe: str) -> pd.DataFrame:
    """Return the probe's rows on pretrained weights. Format 1 also has rows of a second depth."""
    rows = results.select("layers", probe=probe)
    depths = {
        layer: results.design.make_spec(probe, layer).depth for layer in results.design.layers
    }
    return rows[rows["depth"].isna() | (rows["depth"] == rows["layer"].map(depths))]


def list_layer_claims(results: Results) -> Iterator[Claim]:
    design = results.design
    if design.target:  # the claims are about graphs
        return
    for probe in design.get_probes("layers"):
        rows = select_sweep(results, probe)
        val_ap = rows.groupby("layer")["val_ap"].mean().dropna()
        layer = int(val_ap.idxmax()) if len(val_ap) else design.layer
        subject = f"{probe} on layer {layer}" + (" (the best on validation)" if len(val_ap) else "")
        controls = select_controls(results, "layers", probe=probe)
        yield from list_information_claims(results, rows[rows["layer"] == layer], controls, subject)
        middle = rows[
            rows["layer"].between(*_MIDDLE_LAYERS) & (rows["layer"] < design.last_cell_layer)
        ]
        for name, layer in ("first", 1), ("last", design.last_cell_layer):
            yield compare_rows(
                results,
                f"Middle layers hold more than the {name} layer",
                "AP of {} on layers {}-{} minus layer {}".format(probe, *_MIDDLE_LAYERS, layer),
                middle,
                rows[rows["layer"] == layer],
            )


def make_layers_table(results: Results) -> pd.DataFrame:
    metric = results.design.metric
    table = {layer: {"layer": str(layer)} for layer in results.design.layers}
    for probe in results.design.get_probes("layers"):
        sweep, controls = (
            select_sweep(results, probe),
            select_controls(results, "layers", probe=probe),
        )
        for layer, record in table.items():
            rows = sweep[sweep["layer"] == layer]
            record[probe] = estimate_mean(rows, metric).text()
            record[f"{probe} over best control"] = estimate_gain(rows, controls, metric)[1].text()
    return pd.DataFrame(table.values())


def plot_layers(results: Results) -> Figure:
    design, probes = results.design, results.design.get_probes("layers")
    title = f"{design.target_name if design.target else 'Causal information'} by layer"
    figure, panels = plots.create_panels(results, title, [5.2] * len(probes), sharey=True)
    for axes, probe in zip(panels, probes, strict=True):
        color = plots.WEIGHT_COLORS[PRETRAINED]
        plots.draw_means(
            axes,
            select_sweep(results, probe),
            "layer",
            design.metric,
            label=PRETRAINED,
            color=color,
        )
        plots.draw_controls(axes, results, "layers", design.metric, probe=probe)
        plots.draw_correlation(axes, results)
        if probe == "standard" and not design.target:
            points = zip(*paper.AP_BY_LAYER.items(), strict=True)
            axes.plot(*points, label=plots.PAPER_LABEL, **plots.PAPER_STYLE)
            plots.add_paper_note(figure)
        axes.set(title=f"{probe} probe", ylim=(-0.1 if design.target else 0, 1))
    panels[0].set(ylabel=f"test {design.metric_title}")
    plots.format_layer_axes(panels, 3)
    return figure


STUDY = StudyDefinition(
    order=10,
    caption="Test scores by layer, and each probe's paired gain over its best control.",
    make_table=make_layers_table,
    figures={"layers": plot_layers},
    list_runs=list_layer_runs,
    list_claims=list_layer_claims,
    baselines=("correlation",),
    sweeps_layers=True,
)
