"""Can a variable's causal role be decoded, and does the model use it?"""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import PRETRAINED, RANDOM, RAW, UNTRAINED
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.interventions import (
    ERASED,
    RANDOM_SUBSPACE,
    SHUFFLED,
    decode_roles,
    fit_role_codes,
    intervene,
)
from probekit.analysis.measurements import Measurement, MeasureTable, Row
from probekit.analysis.results import Results, estimate_difference, estimate_mean
from probekit.analysis.roles import ROLES, draw_role_task
from probekit.config import compute_fingerprint
from probekit.models.metadata import V2_BLOCKS

if TYPE_CHECKING:
    from probekit.analysis.study import Study

_ROLE_COLORS = dict(zip(ROLES, (plots.PALETTE[index] for index in (0, 1, 2, 4, 7)), strict=True))
_READOUT_VERSION = 2


def _prepare_measurement(study: Study, weights: str, seed: int) -> MeasureTable:
    """Each seed fits its erasers and read-outs on training tasks of its own."""
    design, task_count = study.design, study.design.budget.role_tasks
    model = study.encoders.load_model(design.get_encoder_key(weights, seed))
    indices = range(seed * task_count, (seed + 1) * task_count)
    tasks = (draw_role_task(model, "train", index) for index in indices)
    codes = fit_role_codes(model, tasks, design.layers, seed)

    def measure_task(index: int) -> Iterator[Row]:
        task = draw_role_task(model, "test", index)
        if weights == PRETRAINED:
            return intervene(model, task, codes, index * 100 + seed)  # there are at most 100 seeds
        rows = decode_roles(model.run(task.task).layers, task, codes)
        return (row for row in rows if row["measure"] == "decodable")

    return measure_task


def list_intervention_measurements(study: Study) -> Iterator[Measurement]:
    design = study.design
    variant = f"v{_READOUT_VERSION}-{compute_fingerprint(design.layers)[:6]}"
    for weights in PRETRAINED, *(name for name in design.controls if name != RAW):
        for seed in range(design.seeds):
            yield Measurement(
                prepare=cache(partial(_prepare_measurement, study, weights, seed)),
                table_count=design.tasks,
                weights=weights,
                seed=seed,
                variant=f"{variant}-seed{seed}",
                layers=design.layers,
            )


def _select_readouts(results: Results) -> dict[str, pd.DataFrame]:
    """Return the AUROC of all roles from the model's tokens, and from each control."""
    select = partial(results.measured, "interventions")
    return {
        PRETRAINED: select(measure="decodable"),
        UNTRAINED: select(measure="decodable", weights=UNTRAINED),
        RANDOM: select(measure="decodable", weights=RANDOM),
        "plain dependence": select(measure="dependence"),
        "planted code": select(measure="planted"),
    }


def make_interventions_table(results: Results) -> pd.DataFrame:
    records, readouts = [], _select_readouts(results)
    for layer in results.design.layers:
        select = partial(results.measured, "interventions", layer=layer)
        record = {"layer": str(layer)}
        for role in ROLES:
            record[role] = estimate_mean(select(measure="patched", condition=role), "value").text(2)
        for control in RANDOM_SUBSPACE, SHUFFLED:
            erased, other = (select(measure="erased", condition=c) for c in (ERASED, control))
            record[f"erased over {control}"] = estimate_difference(erased, other, "value").text()
        aurocs = {name: rows[rows["layer"] == layer] for name, rows in readouts.items()}
        gain = estimate_difference(aurocs[PRETRAINED], aurocs["plain dependence"], "value")
        record["role AUROC"] = estimate_mean(aurocs[PRETRAINED], "value").text(2)
        record["over plain dependence"] = gain.text(2)
        record["planted AUROC"] = estimate_mean(aurocs["planted code"], "value").text(2)
        records.append(record)
    table = pd.DataFrame(records)
    table.attrs["notes"] = [f"There are {results.design.tasks} observational prediction tasks."]
    return table


def plot_interventions(results: Results) -> Figure:
    figure, panels = plots.create_panels(results, "Decodable and used causal roles", [3.8] * 4)
    by_role, by_source, patched, erased = panels
    for axes, measure in (by_role, "decodable"), (patched, "patched"):
        for role, color in _ROLE_COLORS.items():
            rows = results.measured("interventions", measure=measure, condition=role)
            plots.draw_means(axes, rows, "layer", "value", label=role, color=color, band=0.12)
    colors = plots.WEIGHT_COLORS | {"plain dependence": plots.PALETTE[5], "planted code": "black"}
    for name, rows in _select_readouts(results).items():
        style = {
            "label": name,
            "color": colors[name],
            "linestyle": "-" if name == PRETRAINED else "--",
        }
        plots.draw_means(by_source, rows, "layer", "value", band=0.12, **style)
    for name, index in (ERASED, 3), (SHUFFLED, 9), (RANDOM_SUBSPACE, 7):
        rows = results.measured("interventions", measure="erased", condition=name)
        plots.draw_means(erased, rows, "layer", "value", label=name, color=plots.PALETTE[index])
    has_controls = not results.measured("interventions", measure="planted").empty
    readout = "with controls" if has_controls else "no positive control"  # as in format 1
    by_role.set(title="decodable: by role", ylabel="test AUROC")
    by_source.set(title=f"all roles, {readout}", ylabel="test AUROC")
    patched.set(title="used: one variable patched", ylabel="added loss (nats)")
    erased.set(title="used: a subspace erased", ylabel="added loss (nats)")
    for axes, null_value in zip(panels, (0.5, 0.5, 0, 0), strict=True):
        axes.axhline(null_value, color="grey", linewidth=0.6)
    plots.format_layer_axes(panels)
    return figure


STUDY = StudyDefinition(
    order=50,
    caption="Nats added to the model's loss by patching one variable, and by erasing all roles "
    "rather than a control of the same rank. Role AUROC is the mean over roles; a low value is "
    "informative only where the planted code is decoded.",
    make_table=make_interventions_table,
    figures={"interventions": plot_interventions},
    list_measurements=list_intervention_measurements,
    sweeps_layers=True,
    uses_tasks=True,
    requires=(V2_BLOCKS,),
)
