"""Which blocks does the prediction need, and do later blocks make up for a missing one?"""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import PRETRAINED, RANDOM
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.layer_edits import (
    FROZEN,
    REPEAT,
    SELF_REPAIR,
    SKIP,
    SWAP,
    measure_layer_edits,
)
from probekit.analysis.measurements import list_task_measurements
from probekit.analysis.results import Results
from probekit.analysis.tables import format_measurements
from probekit.models.metadata import PREDICTIONS, RESIDUAL_BLOCKS

_NAME = "layer-edits"


def make_layer_edits_table(results: Results) -> pd.DataFrame:
    records = []
    for layer in sorted(set(results.measured(_NAME)["layer"])):
        select = partial(results.measured, _NAME, layer=layer)
        columns = {name: select(measure=name) for name in (SKIP, REPEAT, SWAP, FROZEN, SELF_REPAIR)}
        columns["skip, random weights"] = select(measure=SKIP, weights=RANDOM)
        records.append({"layer": f"{layer:g}"} | format_measurements(columns))
    table = pd.DataFrame(records)
    table.attrs["notes"] = [results.design.describe_tasks()]
    return table


def plot_layer_edits(results: Results) -> Figure:
    title, measures = "Loss added by editing one block", (SKIP, REPEAT, SWAP, SELF_REPAIR)
    figure, panels = plots.create_panels(results, title, [3.6] * len(measures))
    for axes, measure in zip(panels, measures, strict=True):
        for weights in PRETRAINED, RANDOM:
            rows = results.measured(_NAME, measure=measure, weights=weights)
            color = plots.WEIGHT_COLORS[weights]
            plots.draw_means(axes, rows, "layer", "value", label=weights, color=color)
        axes.axhline(0, color="grey", linewidth=0.6)
        axes.set(
            title=measure,
            ylabel="repaired loss (nats)" if measure == SELF_REPAIR else "added loss (nats)",
        )
    plots.format_layer_axes(panels)
    return figure


STUDY = StudyDefinition(
    order=74,
    caption="Nats added to the model's loss by each edit. Self-repair is the loss of a skip with "
    "the later blocks' updates frozen, minus its loss when they are computed again.",
    make_table=make_layer_edits_table,
    figures={"layer_edits": plot_layer_edits},
    list_measurements=partial(list_task_measurements, measure_layer_edits),
    requires=(PREDICTIONS, RESIDUAL_BLOCKS),
    uses_tasks=True,
    uses_data=True,
    is_optional=True,
)
