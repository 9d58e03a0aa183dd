"""Several trained encoders on equal probe budgets, in one figure."""

from collections.abc import Iterator
from itertools import combinations, cycle

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.claims import (
    Claim,
    compare_rows,
    estimate_gain,
    list_information_claims,
    select_controls,
)
from probekit.analysis.config import PRETRAINED, RANDOM, RAW, UNTRAINED, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_mean
from probekit.analysis.tables import format_mean


def _get_untrained_weights(weights: str) -> str:
    return weights.replace(PRETRAINED, UNTRAINED)


def list_comparison_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    """Each encoder has its own untrained control, which keeps its trained embedding."""
    for weights, info in design.compared_encoders.items():
        layers = {layer for layer in design.get_layers(probe) if layer <= info.depth}
        layers -= set(info.row_layers)
        for layer in sorted(layers | {design.layer}):
            yield design.make_spec(probe, layer, weights=weights)
        yield design.make_spec(probe, weights=_get_untrained_weights(weights))
    yield from design.make_control_specs(probe)


def _select_runs(
    results: Results, probe: str, weights: str
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """Return one encoder's rows at the comparison layer, and those of its controls."""
    rows = results.select("comparison", probe=probe, weights=weights, layer=results.design.layer)
    controls = [_get_untrained_weights(weights), RANDOM, RAW]
    return rows, select_controls(results, "comparison", probe=probe, weights=controls)


def list_comparison_claims(results: Results) -> Iterator[Claim]:
    names, layer = results.design.encoder_names, results.design.layer
    for probe in results.design.get_probes("comparison"):
        runs = {name: _select_runs(results, probe, weights) for weights, name in names.items()}
        for name, (rows, controls) in runs.items():
            subject = f"{probe} on layer {layer} of {name}"
            yield from list_information_claims(results, rows, controls, subject)
        for earlier, later in combinations(runs, 2):
            measure = f"Difference in AP of {probe} on layer {layer}"
            text = f"{later} beats {earlier}"
            yield compare_rows(results, text, measure, runs[later][0], runs[earlier][0])


def make_comparison_table(results: Results) -> pd.DataFrame:
    records = []
    for probe in results.design.get_probes("comparison"):
        for weights, name in results.design.encoder_names.items():
            rows, controls = _select_runs(results, probe, weights)
            records.append(
                {"probe": probe, "encoder": name, "weights": weights}
                | {"accuracy": format_mean(rows["accuracy"]), "AP": estimate_mean(rows).text()}
                | {"AP over best control": estimate_gain(rows, controls)[1].text()}
            )
    return pd.DataFrame(records)


def plot_comparison(results: Results) -> Figure:
    probes, names = results.design.get_probes("comparison"), results.design.encoder_names
    title, widths = "Causal information by encoder", [5.6] * len(probes)
    encoder = results.design.encoder_title
    figure, panels = plots.create_panels(results, title, widths, encoder=encoder, sharey=True)
    for axes, probe in zip(panels, probes, strict=True):
        for (weights, name), color in zip(names.items(), cycle(plots.SERIES_COLORS)):
            rows = results.select("comparison", probe=probe, weights=weights)
            plots.draw_means(axes, rows, "layer", label=name, color=color)
            rows = results.select(
                "comparison", probe=probe, weights=_get_untrained_weights(weights)
            )
            plots.draw_level(axes, rows, label=f"{name}, untrained", color=color, linestyle="--")
        for weights in RANDOM, RAW:
            rows = results.select("comparison", probe=probe, weights=weights)
            color = plots.WEIGHT_COLORS[weights]
            plots.draw_level(axes, rows, label=weights, color=color, linestyle="--")
        plots.draw_correlation(axes, results)
        axes.set(title=f"{probe} probe")
    panels[0].set(ylabel="test AP", ylim=(0, 1))
    plots.format_layer_axes(panels)
    return figure


STUDY = StudyDefinition(
    order=25,
    caption="Each encoder at the comparison layer, beside its accuracy on held-out classification "
    "tasks. Random weights and raw have the shape of the first encoder.",
    make_table=make_comparison_table,
    figures={"comparison": plot_comparison},
    list_runs=list_comparison_runs,
    list_claims=list_comparison_claims,
    baselines=("correlation",),
    compares_encoders=True,
    sweeps_layers=True,
    measures_accuracy=True,
    is_optional=True,
)
