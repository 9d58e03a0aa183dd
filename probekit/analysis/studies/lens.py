"""At which layer does the model's own prediction form?"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import PRETRAINED, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.interventions import apply_logit_lens
from probekit.analysis.measurements import Measurement, MeasureTable
from probekit.analysis.results import Results, estimate_mean
from probekit.analysis.roles import draw_role_task
from probekit.models.metadata import PREDICTIONS

if TYPE_CHECKING:
    from probekit.analysis.study import Study

_MEASURES = ("loss", "accuracy")


def list_lens_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    for layer in design.get_layers(probe):
        yield design.make_spec(probe, layer)
        yield design.make_spec(probe, layer, label="variable")
    yield from design.make_control_specs(probe)


def list_lens_measurements(study: Study) -> list[Measurement]:
    def prepare() -> MeasureTable:
        model = study.encoders.load_model(PRETRAINED)
        return lambda index: apply_logit_lens(model, draw_role_task(model, "test", index))

    return [Measurement(prepare=prepare, table_count=study.design.tasks)]


def make_lens_table(results: Results) -> pd.DataFrame:
    records = []
    for layer in range(results.design.encoder.depth + 1):
        record = {"layer": str(layer)}
        for measure in _MEASURES:
            rows = results.measured("lens", layer=layer, measure=measure)
            record[measure] = estimate_mean(rows, "value").text()
        for probe in results.design.get_probes("lens"):
            rows = results.select("lens", probe=probe, layer=layer, label="variable")
            record[f"AP of {probe}"] = estimate_mean(rows).text()
        records.append(record)
    return pd.DataFrame(records)


def plot_lens(results: Results) -> Figure:
    probes, title = (
        results.design.get_probes("lens"),
        "The logit lens beside the causal layer curve",
    )
    figure, panels = plots.create_panels(results, title, [4.2] * (2 + len(probes)))
    for axes, measure in zip(panels, _MEASURES, strict=False):
        plots.draw_means(axes, results.measured("lens", measure=measure), "layer", "value")
        axes.set(title=f"the model's own head: {measure}", ylabel=f"test {measure}")
    for axes, probe in zip(panels[2:], probes, strict=True):
        for label, color in ("constant", plots.PALETTE[0]), ("variable", plots.PALETTE[3]):
            rows = results.select("lens", probe=probe, label=label)
            plots.draw_means(axes, rows, "layer", label=f"label: {label}", color=color)
        plots.draw_controls(axes, results, "lens", probe=probe)
        axes.set(title=f"{probe} probe of the graph", ylabel="test AP")
    plots.format_layer_axes(panels)
    return figure


STUDY = StudyDefinition(
    order=60,
    caption="The model's own head on each layer, beside a probe's AP when the label is a variable.",
    make_table=make_lens_table,
    figures={"lens": plot_lens},
    probes=("linear",),
    list_runs=list_lens_runs,
    list_measurements=list_lens_measurements,
    sweeps_layers=True,
    uses_tasks=True,
    requires=(PREDICTIONS,),
)
