"""Patching effects over several tasks, with intervals."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from probekit.analysis.results import estimate_group_means
from probekit.errors import ProbekitError, check_type
from probekit.models.patching import (
    Method,
    MetricName,
    PatchingTask,
    compute_effects,
    select_points,
)

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel
    from probekit.models.trace import Trace


def draw_effects(axes: Axes, grid: pd.DataFrame, limit: float | None = None) -> None:
    """Draw `grid` on a color scale from -`limit` to `limit`, by default its largest magnitude."""
    limit = limit or grid.abs().max(axis=None) or 1
    style = {"cmap": "RdBu", "vmin": -limit, "vmax": limit, "yticklabels": True}
    sns.heatmap(grid, ax=axes, cbar_kws={"label": "change in the metric"}, **style)
    axes.tick_params(axis="y", rotation=0)


@dataclass(frozen=True, repr=False)
class PatchingResult:
    """The result of `measure_patching`.

    Attributes:
        effects: One row for each effect, with the columns `task` (its index), `point`, `value`
            (the change in the metric) and, with `by_token`, `token`.
        title: The method, the model and the number of tasks.
    """

    effects: pd.DataFrame
    title: str

    def summarize(self) -> pd.DataFrame:
        """Return each effect's `mean`, and its 95% bootstrap interval `low`, `high` over tasks."""
        keys = [name for name in ("point", "token") if name in self.effects]
        rows = self.effects.rename(columns={"task": "table"}).assign(seed=0)
        return estimate_group_means(rows, keys, "value")

    def __repr__(self) -> str:
        largest = self.summarize().sort_values("mean", key=abs, ascending=False).head(8)
        return f"{self.title}. The largest effects:\n{largest.round(4).to_string(index=False)}"

    def plot(self) -> Figure:
        """Draw the mean effects by part and layer, or by hook point and token."""
        effects, axes_names = self.effects, ("point", "token")
        if "token" not in effects:
            names = effects["point"].str.partition(".")
            effects = effects.assign(layer=names[0].astype(int), part=names[2])
            axes_names = ("part", "layer")
        grid = effects.pivot_table("value", *axes_names, sort=False).sort_index(axis=1)
        figure = Figure(figsize=(8, 2 + 0.25 * len(grid)), layout="constrained")
        figure.suptitle(self.title, parse_math=False)
        draw_effects(figure.subplots(), grid)
        return figure


def measure_patching(
    model: HookedModel,
    tasks: PatchingTask | Iterable[PatchingTask],
    points: str | Iterable[str] | None = None,
    *,
    method: Method = "exact",
    metric: MetricName | Callable[[Trace], Tensor] = "margin",
    by_token: bool = False,
) -> PatchingResult:
    """Measure the change in `metric` when one hook point at a time gets the donor's activations.

    Args:
        model: The result of `load_model`.
        tasks: One or more tasks, each with its targets and its donor.
        points: Names or globs, by default every head, and every part of a block that has no heads.
        method: `exact` runs the model once for each effect. `sampled` is an unbiased estimate from
            a tenth of the test rows for each effect; it equals `exact` unless the model can compute
            the training rows once for `task` and `donor`. `attribution` estimates all effects to
            first order in one backward pass, which is accurate only for a donor close to `task`.
        metric: `margin` (see `Trace.compute_margin`), `loss`, or a function from a trace to a
            scalar tensor.
        by_token: Whether to patch each token separately.

    Raises:
        ProbekitError: For an unknown point, method or metric, or a donor of another shape.
    """
    rows, examples = [], list(tasks) if isinstance(tasks, Iterable) else [tasks]
    if not examples:
        raise ProbekitError("`tasks` is empty. Pass at least one PatchingTask.")
    names = select_points(model, points)
    for index, example in enumerate(examples):
        check_type("tasks", example, PatchingTask)
        effects = compute_effects(
            model, example, names, method=method, metric=metric, by_token=by_token, seed=index
        )
        rows += [(index, *effect) for effect in effects]
    frame = pd.DataFrame(rows, columns=["task", "point", "token", "value"])
    title = f"{method.capitalize()} patching of {model.info.name} on {len(examples)} task(s)"
    return PatchingResult(frame if by_token else frame.drop(columns="token"), title)
