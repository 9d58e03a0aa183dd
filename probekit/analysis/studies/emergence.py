"""When in pretraining does causal information emerge?"""

from collections.abc import Iterator
from pathlib import PurePath

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probekit.analysis import plots
from probekit.analysis.config import RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_difference, estimate_mean
from probekit.analysis.tables import format_mean
from probekit.models.metadata import V2_BLOCKS

_ACCURACY = "held-out classification accuracy"


def list_emergence_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    yield from (design.make_spec(probe, weights=f"step-{step}") for step in design.checkpoints)
    yield from design.make_control_specs(probe)


def _select_checkpoints(results: Results) -> pd.DataFrame:
    rows = results.select("emergence", weights=[f"step-{n}" for n in results.design.checkpoints])
    return rows.assign(step=rows["weights"].str.removeprefix("step-").astype(int))


def _get_last_checkpoint(design: StudyConfig) -> str:
    return design.checkpoints[max(design.checkpoints)]


def make_emergence_table(results: Results) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "probe": probe,
            "step": str(step),
            "checkpoint": rows["encoder"].iloc[0],
            "accuracy": format_mean(rows["accuracy"]),
            "AUROC": estimate_mean(rows, "auroc").text(),
            "AP": estimate_mean(rows).text(),
            "AP over step 0": estimate_difference(rows, runs[runs["step"] == 0]).text()
            if step
            else "-",
        }
        for probe, runs in _select_checkpoints(results).groupby("probe", sort=False)
        for step, rows in runs.groupby("step")
    )
    encoder = results.design.encoder
    if not encoder.spec.endswith(_get_last_checkpoint(results.design)):
        table.attrs["notes"] = [
            f"The checkpoints are from a separate pretraining. The controls are {encoder.name}'s."
        ]
    return table


def plot_emergence(results: Results) -> Figure:
    design, rows = results.design, _select_checkpoints(results)
    encoder = "/".join(PurePath(_get_last_checkpoint(design)).parts[-2:])
    figure, panels = plots.create_panels(results, "Over pretraining", [4.2] * 3, encoder=encoder)
    causal, accuracy, scatter = panels
    probes, ap_label = design.get_probes("emergence"), f"test AP on layer {design.layer}"
    for probe, color in zip(probes, plots.SERIES_COLORS, strict=False):
        runs = rows[rows["probe"] == probe]
        plots.draw_means(causal, runs, "step", label=probe, color=color)
        plots.draw_means(scatter, runs, "accuracy", linestyle="", color=color)
    plots.draw_controls(causal, results, "emergence", probe=probes[0])
    plots.draw_means(accuracy, rows, "step", "accuracy", color=plots.PALETTE[3])
    for axes, label in (causal, ap_label), (accuracy, _ACCURACY):
        axes.set(xlabel="pretraining steps", ylabel=label)
        axes.set_xscale("symlog", linthresh=max(1, rows["step"].max() / 70), linscale=0.3)
        steps = sorted(design.checkpoints)[::2]
        axes.set_xticks(steps, map(str, steps))
    scatter.set(xlabel=_ACCURACY, ylabel=ap_label)
    scatter.xaxis.set_major_locator(MaxNLocator(5))
    plots.add_legend(causal, 2)
    return figure


STUDY = StudyDefinition(
    order=90,
    caption="A probe on each checkpoint of a pretraining, beside that checkpoint's accuracy.",
    make_table=make_emergence_table,
    figures={"emergence": plot_emergence},
    probes=("linear",),
    list_runs=list_emergence_runs,
    measures_accuracy=True,
    is_optional=True,  # `all` includes it if there are checkpoints
    requires=(V2_BLOCKS,),
)
