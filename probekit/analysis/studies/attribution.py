"""Which heads and MLPs carry a test row's own features to its prediction?"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, get_args

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import PRETRAINED, RANDOM
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.measurements import Row, list_task_measurements
from probekit.analysis.patching import draw_effects
from probekit.analysis.results import Results, estimate_mean
from probekit.analysis.tables import format_measurements
from probekit.models.metadata import INNER_POINTS, PREDICTIONS
from probekit.models.patching import Method, PatchingTask, compute_effects

if TYPE_CHECKING:
    from probekit.models.hooked_model import HookedModel

_TABLE_ROW_COUNT = 12
_ESTIMATES = ("sampled", "attribution")


def measure_components(model: HookedModel, example: PatchingTask) -> Iterator[Row]:
    """Yield the effect of patching each head and MLP on the margin, by each method."""
    for method in get_args(Method):
        for name, _, value in compute_effects(model, example, method=method):
            layer, _, part = name.partition(".")
            yield {"layer": int(layer), "condition": part, "measure": method, "value": value}


def _pivot_methods(results: Results, weights: str = PRETRAINED) -> pd.DataFrame:
    """Return a column for each method, indexed by table, layer and part."""
    rows = results.measured("attribution", weights=weights)
    return rows.pivot_table("value", ["table", "layer", "condition"], "measure", sort=False)


def _list_estimates(results: Results) -> list[str]:
    """A stored study may lack a method."""
    return [method for method in _ESTIMATES if method in _pivot_methods(results)]


def describe_agreement(results: Results) -> str:
    """Return each estimate's Pearson correlation with `exact` over components, as sentences."""
    sentences = []
    for method in _list_estimates(results):
        effects = _pivot_methods(results)[[method, "exact"]].dropna()
        means = effects.groupby(["layer", "condition"]).mean()
        by_task = effects.groupby("table").apply(lambda rows: rows.corr().iloc[0, 1])
        estimate = estimate_mean(by_task.rename("value").reset_index().assign(seed=0), "value")
        sentences.append(
            f"The method {method} correlates with exact at {means.corr().iloc[0, 1]:.2f} over the "
            f"{len(means)} components' mean effects, and at {estimate.text(2)} within a task."
        )
    return " ".join(sentences)


def make_attribution_table(results: Results) -> pd.DataFrame:
    means = _pivot_methods(results)["exact"].groupby(["layer", "condition"]).mean()
    records, methods = [], ["exact", *_list_estimates(results)]
    for layer, part in means.abs().nlargest(_TABLE_ROW_COUNT).index:
        select = partial(results.measured, "attribution", layer=layer, condition=part)
        columns = {method: select(measure=method) for method in methods}
        columns["exact, random weights"] = select(measure="exact", weights=RANDOM)
        records.append({"hook point": f"{layer:g}.{part}"} | format_measurements(columns))
    table = pd.DataFrame(records)
    table.attrs["notes"] = [results.design.describe_tasks(), describe_agreement(results)]
    return table


def plot_attribution(results: Results) -> Figure:
    title = "Change in the margin when one component is patched"
    figure, (*heatmaps, scatter) = plots.create_panels(results, title, [4.6, 4.6, 4.6, 3.6])
    trained, random = (
        _pivot_methods(results, weights).groupby(["condition", "layer"], sort=False).mean()
        for weights in (PRETRAINED, RANDOM)
    )
    grids = {
        "exact": trained["exact"],
        "attribution": trained["attribution"],
        "exact, random weights": random["exact"],
    }
    for axes, (name, means) in zip(heatmaps, grids.items(), strict=True):
        draw_effects(axes, means.unstack().rename(columns=int), trained.abs().max(axis=None))
        axes.set(title=name, ylabel="")
        axes.tick_params(labelleft=axes is heatmaps[0])
    scatter.axline((0, 0), slope=1, color="grey", linewidth=0.6)
    for method, color in zip(_list_estimates(results), plots.PALETTE, strict=False):
        scatter.scatter(trained["exact"], trained[method], s=14, color=color, label=method)
    scatter.set(title="mean effects", xlabel="exact", ylabel="estimate")
    scatter.legend()
    return figure


STUDY = StudyDefinition(
    order=76,
    caption="The components with the largest mean effect on the margin of the true class, when "
    "their output comes from other test rows. They are selected on the same tasks, so the "
    "intervals are optimistic.",
    make_table=make_attribution_table,
    figures={"attribution": plot_attribution},
    list_measurements=partial(list_task_measurements, measure_components),
    requires=(PREDICTIONS, INNER_POINTS),
    uses_tasks=True,
    uses_data=True,
    is_optional=True,
)
