"""What else can be decoded: the skeleton, ancestors and the Markov blanket."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.claims import estimate_gain, select_controls
from probekit.analysis.config import PRETRAINED, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_mean
from probekit.data.targets import GraphTarget

TARGETS: tuple[GraphTarget, ...] = ("edges", "skeleton", "ancestors", "blanket")


def list_target_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    layers = {layer for layer in design.get_layers(probe) if layer % 2 == 0} | {design.layer}
    for target in TARGETS:
        yield from (design.make_spec(probe, layer, target=target) for layer in sorted(layers))
        yield from design.make_control_specs(probe, target=target)


def make_targets_table(results: Results) -> pd.DataFrame:
    records = []
    for probe in results.design.get_probes("targets"):
        for target in TARGETS:
            filters = {"probe": probe, "target": target, "layer": results.design.layer}
            rows = results.select("targets", **filters)
            name, gain = estimate_gain(
                rows, select_controls(results, "targets", **filters), "auroc"
            )
            records.append(
                {"probe": probe, "target": target, "AUROC": estimate_mean(rows, "auroc").text()}
                | {"AP": estimate_mean(rows).text()}
                | {"best control": name, "AUROC over it": gain.text()}
            )
    return pd.DataFrame(records)


def plot_targets(results: Results) -> Figure:
    title, probes = "What a probe can decode", results.design.get_probes("targets")
    figure, panels = plots.create_panels(results, title, [3.3] * len(TARGETS), sharey=True)
    for axes, target in zip(panels, TARGETS, strict=True):
        for probe, color in zip(probes, plots.SERIES_COLORS, strict=False):
            rows = results.select("targets", probe=probe, target=target)
            label = probe if len(probes) > 1 else PRETRAINED
            plots.draw_means(axes, rows, "layer", "auroc", label=label, color=color)
        plots.draw_controls(axes, results, "targets", "auroc", probe=probes[0], target=target)
        axes.set(title=f"{target}, controls of {probes[0]}" if len(probes) > 1 else target)
    panels[0].set(ylabel="test AUROC" + (f" of {probes[0]}" if len(probes) == 1 else ""))
    plots.format_layer_axes(panels)
    return figure


STUDY = StudyDefinition(
    order=80,
    caption="Each target at the comparison layer. Denser targets have a higher AP by chance, so "
    "compare AUROC.",
    make_table=make_targets_table,
    figures={"targets": plot_targets},
    probes=("linear",),
    list_runs=list_target_runs,
    sweeps_layers=True,
)
