"""The layer sweep with a decoder that is as deep as its layer, as in the paper."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import paper, plots
from probekit.analysis.config import RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_difference, estimate_mean
from probekit.probes.options import get_tied_depth


def list_depth_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    for layer in design.get_layers(probe):
        yield design.make_spec(probe, layer)
        yield design.make_spec(probe, layer, depth=get_tied_depth(layer))
    yield from design.make_control_specs(probe)


def has_tied_runs(design: StudyConfig) -> bool:
    specs = design.grid.get("layers", ())
    return any(spec.depth != design.make_spec(spec.probe, spec.layer).depth for spec in specs)


def _get_source(results: Results) -> str:
    """Return the study to read. Format 1 ran both sweeps in `layers`."""
    return "tied-depth" if "tied-depth" in results.design.studies else "layers"


def _select_sweeps(results: Results, probe: str) -> dict[str, pd.DataFrame]:
    rows, layers = results.select(_get_source(results), probe=probe), results.design.layers
    depths = {
        "tied depth": {layer: get_tied_depth(layer) for layer in layers},
        "default depth": {layer: results.design.make_spec(probe, layer).depth for layer in layers},
    }
    return {name: rows[rows["depth"] == rows["layer"].map(depths[name])] for name in depths}


def make_depth_table(results: Results) -> pd.DataFrame:
    records = []
    for probe in results.design.get_probes("tied-depth") or ["standard"]:
        sweeps = _select_sweeps(results, probe)
        for layer in results.design.layers:
            rows = {name: sweep[sweep["layer"] == layer] for name, sweep in sweeps.items()}
            records.append(
                {"probe": probe, "layer": str(layer)}
                | {name: estimate_mean(rows[name]).text() for name in rows}
                | {"difference": estimate_difference(*rows.values()).text()}
            )
    return pd.DataFrame(records)


def plot_depth(results: Results) -> Figure:
    probes = results.design.get_probes("tied-depth") or ["standard"]
    figure, panels = plots.create_panels(results, "Decoder depth", [7] * len(probes), sharey=True)
    for axes, probe in zip(panels, probes, strict=True):
        for (name, rows), color in zip(_select_sweeps(results, probe).items(), (2, 0), strict=True):
            plots.draw_means(axes, rows, "layer", label=name, color=plots.PALETTE[color])
        plots.draw_controls(axes, results, _get_source(results), probe=probe)
        points = zip(*paper.AP_BY_LAYER.items(), strict=True)
        axes.plot(*points, label=plots.PAPER_LABEL, **plots.PAPER_STYLE)
        axes.set(title=f"{probe} probe", ylabel="test AP", ylim=(0, 1))
    plots.format_layer_axes(panels, 3)
    plots.add_paper_note(figure)
    return figure


STUDY = StudyDefinition(
    order=12,
    caption="AP by layer, with the decoder's depth tied to the layer and at the study's default.",
    make_table=make_depth_table,
    figures={"tied_depth": plot_depth},
    probes=("standard",),
    list_runs=list_depth_runs,
    sweeps_layers=True,
    is_optional=True,
    is_covered=has_tied_runs,
)
