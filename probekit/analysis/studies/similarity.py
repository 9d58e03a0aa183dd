"""Which layers hold the same representation, and where can the prediction be read?"""

from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING

import pandas as pd
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import PRETRAINED, RANDOM, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.measurements import Measurement, MeasureTable, Row
from probekit.analysis.results import Results
from probekit.analysis.roles import draw_role_task
from probekit.analysis.similarity import measure_cka, measure_transfer
from probekit.analysis.tables import format_measurements
from probekit.analysis.tuned_lens import TunedLens
from probekit.models.metadata import PREDICTIONS

if TYPE_CHECKING:
    from probekit.analysis.study import Study

_BETWEEN, _LOGIT_LENS, _TUNED_LENS = "cka with first", "logit lens", "tuned lens"


def _list_weights(design: StudyConfig) -> list[str]:
    """`untrained` is no control here: without attention, the target's token is constant."""
    return [*design.compared_encoders, RANDOM]


def _prepare_measurement(study: Study, weights: str) -> MeasureTable:
    """The lens is fitted on the prior's tasks, so it never sees a row of the user's table."""
    model, first = map(study.encoders.load_model, (weights, PRETRAINED))
    lens = None
    if weights in study.design.compared_encoders:
        indices = range(study.design.budget.role_tasks)
        lens = TunedLens(model, [draw_role_task(model, "train", index).task for index in indices])

    def measure_task(index: int) -> Iterator[Row]:
        example = study.draw_task(model, index)
        trace = model.run(example.task)
        yield from measure_cka(trace, trace)
        yield from measure_transfer(trace, example.y_test)
        if weights != PRETRAINED:
            yield from measure_cka(trace, first.run(study.draw_task(first, index).task), _BETWEEN)
        for layer in model.encoder.head_layers if lens else ():
            assert lens is not None
            with torch.no_grad():
                logits = {
                    _LOGIT_LENS: trace.logits(layer),
                    _TUNED_LENS: lens.compute_logits(trace, layer),
                }
            for measure, values in logits.items():
                loss = trace.compute_loss(values, example.y_test).item()
                yield {"layer": layer, "measure": measure, "value": loss}

    return measure_task


def list_similarity_measurements(study: Study) -> Iterator[Measurement]:
    for weights in _list_weights(study.design):
        prepare = cache(partial(_prepare_measurement, study, weights))
        yield Measurement(prepare=prepare, table_count=study.design.tasks, weights=weights)


def make_similarity_table(results: Results) -> pd.DataFrame:
    depth, records = results.design.encoder.depth, []
    for layer in range(depth + 1):
        select = partial(results.measured, "similarity", layer=layer)
        columns = {
            "CKA with the next layer": select(measure="cka", source=layer + 1),
            "CKA with the last layer": select(measure="cka", source=depth),
            "CKA with random weights": select(measure=_BETWEEN, source=layer, weights=RANDOM),
            "own probe": select(measure="transfer", source=layer),
            "own probe, random weights": select(measure="transfer", source=layer, weights=RANDOM),
            "last layer's probe": select(measure="transfer", source=depth),
            "logit lens loss": select(measure=_LOGIT_LENS),
            "tuned lens loss": select(measure=_TUNED_LENS),
        }
        records.append({"layer": str(layer)} | format_measurements(columns, 2))
    table = pd.DataFrame(records)
    table.attrs["notes"] = [results.design.describe_tasks()]
    return table


def _draw_matrix(
    axes: Axes, rows: pd.DataFrame, title: str, x_label: str = "layer", measure: str = "CKA"
) -> None:
    if not rows.empty:
        matrix = rows.astype({"layer": int, "source": int}).pivot_table("value", "layer", "source")
        sns.heatmap(matrix, ax=axes, vmin=0, vmax=1, cmap="viridis", cbar_kws={"label": measure})
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel("layer")
    axes.tick_params(axis="y", rotation=0)


def plot_cka(results: Results) -> Figure:
    design, select = results.design, partial(results.measured, "similarity")
    names, others = design.encoder_names, _list_weights(design)[1:]
    figure, panels = plots.create_panels(results, "CKA between layers", [4.2] * (2 + len(others)))
    for axes, weights in zip(panels, (PRETRAINED, RANDOM), strict=False):
        _draw_matrix(axes, select(measure="cka", weights=weights), f"within {weights} weights")
    for axes, weights in zip(panels[2:], others, strict=True):
        title = f"{names.get(weights, weights)} against {names[PRETRAINED]}"
        rows = select(measure=_BETWEEN, weights=weights)
        _draw_matrix(axes, rows, title, f"layer of {names[PRETRAINED]}")
    return figure


def plot_transfer(results: Results) -> Figure:
    select = partial(results.measured, "similarity")
    figure, (*matrices, lenses) = plots.create_panels(results, "Reading the target", [4.4] * 3)
    for axes, weights in zip(matrices, (PRETRAINED, RANDOM), strict=True):
        rows = select(measure="transfer", weights=weights)
        title = f"probe transfer, {weights} weights"
        _draw_matrix(axes, rows, title, "layer of the probe's fit", "test score")
    for measure, color in zip((_LOGIT_LENS, _TUNED_LENS), plots.SERIES_COLORS, strict=False):
        plots.draw_means(
            lenses, select(measure=measure), "layer", "value", label=measure, color=color
        )
    lenses.set(title="the model's own head", ylabel="test loss (nats)")
    plots.format_layer_axes([lenses])
    return figure


STUDY = StudyDefinition(
    order=72,
    caption="Each layer's representation of the test rows. A probe's score is its accuracy, or for "
    "a regressor its correlation.",
    make_table=make_similarity_table,
    figures={"cka": plot_cka, "transfer": plot_transfer},
    list_measurements=list_similarity_measurements,
    requires=(PREDICTIONS,),
    uses_tasks=True,
    uses_data=True,
    compares_encoders=True,
    is_optional=True,
)
