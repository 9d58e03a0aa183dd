"""The learning curves of a study's runs."""

import math

import seaborn as sns
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probekit.analysis.results import RUN_COLUMNS, Results

_MAX_COLUMNS = 5


def plot_learning_curves(results: Results) -> Figure | None:
    """Draw each run's validation score by step. Return None if no run has several scores."""
    curves, design = results.curves, results.design
    if not curves.duplicated(RUN_COLUMNS).any():
        return None
    variant = curves["weights"].str.replace(r"^(worse|step)-\d+$", r"\1-N", regex=True)
    variant = variant.where(curves["label"] == "constant", "label: " + curves["label"])
    variant = variant.where(curves["target"] == design.target_name, "target: " + curves["target"])
    panels = curves.groupby([curves["probe"], variant])
    column_count = min(_MAX_COLUMNS, len(panels))
    row_count = math.ceil(len(panels) / column_count)
    size = max(7, 1 + 2.4 * column_count), 1 + 1.9 * row_count
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"Learning curves (encoder: {design.encoder_title})", parse_math=False)
    grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    colors = ScalarMappable(
        Normalize(0, curves["layer"].max()), sns.color_palette("flare", as_cmap=True)
    )
    for axes, ((probe, name), rows) in zip(grid, panels, strict=False):
        for _, run in rows.groupby(RUN_COLUMNS, dropna=False):
            color = colors.to_rgba(run["layer"].iloc[0])
            axes.plot(
                run["step"],
                run[f"val_{design.metric}"],
                color=color,
                linewidth=0.9,
                marker=".",
                ms=3,
            )
        axes.set_title(f"{probe}, {name}", fontsize=10)
        axes.set(xlim=(0, 1.05 * curves["step"].max()), ylim=(-0.1 if design.target else 0, 1))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    sns.despine(figure)
    for axes in grid[len(panels) :]:
        axes.set_axis_off()
    figure.colorbar(
        colors,
        ax=grid,
        label="layer",
        ticks=MaxNLocator(integer=True),
        aspect=40,
        shrink=min(1, 2 / row_count),
    )
    figure.supxlabel("step")
    figure.supylabel(f"validation {design.metric_title}")
    return figure
