"""The layer sweep under each label column that the encoder can be given."""

from collections.abc import Iterator
from typing import get_args

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_mean
from probekit.models.metadata import Label


def list_label_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    for layer in design.get_layers(probe):
        yield from (design.make_spec(probe, layer, label=label) for label in get_args(Label))
    yield from design.make_control_specs(probe)


def has_label_runs(design: StudyConfig) -> bool:
    return any(spec.label != "constant" for spec in design.grid.get("layers", ()))


def _get_source(results: Results) -> tuple[str, list[str]]:
    """Return the study and the probes to read. Format 1 varied the label in `layers`."""
    probes = results.design.get_probes("labels")
    return ("labels", probes) if probes else ("layers", ["linear"])


def make_labels_table(results: Results) -> pd.DataFrame:
    study, probes = _get_source(results)
    return pd.DataFrame(
        {"probe": probe, "layer": str(layer)}
        | {
            label: estimate_mean(
                results.select(study, probe=probe, layer=layer, label=label)
            ).text()
            for label in get_args(Label)
        }
        for probe in probes
        for layer in results.design.layers
    )


def plot_labels(results: Results) -> Figure:
    study, probes = _get_source(results)
    title = "Causal information by the encoder's label"
    figure, panels = plots.create_panels(results, title, [7] * len(probes), sharey=True)
    for axes, probe in zip(panels, probes, strict=True):
        for label, color in zip(get_args(Label), (0, 2, 3), strict=True):
            rows = results.select(study, probe=probe, label=label)
            plots.draw_means(
                axes, rows, "layer", label=f"label: {label}", color=plots.PALETTE[color]
            )
        plots.draw_controls(axes, results, study, probe=probe)
        axes.set(title=f"{probe} probe", ylabel="test AP")
    plots.format_layer_axes(panels, 3)
    return figure


STUDY = StudyDefinition(
    order=14,
    caption="AP by layer, when the encoder's label is constant, random, or one of the variables.",
    make_table=make_labels_table,
    figures={"labels": plot_labels},
    probes=("linear",),
    list_runs=list_label_runs,
    sweeps_layers=True,
    is_optional=True,
    is_covered=has_label_runs,
)
