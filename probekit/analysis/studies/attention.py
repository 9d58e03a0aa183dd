"""Does the attention between variables follow the causal graph?"""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure

from probekit.analysis import plots
from probekit.analysis.config import PRETRAINED, RAW, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.measurements import Measurement, MeasureTable, Row
from probekit.analysis.results import Results, estimate_mean
from probekit.baselines.attention import Direction, compute_attention_maps, convert_to_edge_scores
from probekit.data.tables import Split
from probekit.metrics.scores import score_table
from probekit.models.metadata import V2_BLOCKS

if TYPE_CHECKING:
    from probekit.analysis.study import Study

_METRICS = {
    "auroc": "AUROC",
    "ap": "AP",
    "skeleton_ap": "skeleton AP",
    "orientation": "orientation",
}
_MAX_STORED_TABLES, _MAX_STORED_VARIABLES = 10, 10  # whose attention maps are stored for the figure


def _list_weights(design: StudyConfig) -> list[str]:
    return [PRETRAINED, *(name for name in design.controls if name != RAW)]


def _prepare_measurement(study: Study, weights: str, split: Split) -> MeasureTable:
    model, layers = study.encoders.load_model(weights), range(1, study.design.encoder.depth + 1)

    def measure_table(index: int) -> Iterator[Row]:
        table = study.prior.table(split, index)
        maps = compute_attention_maps(model, table.values, table.intervened, layers)
        is_stored = index < _MAX_STORED_TABLES and table.shape[1] <= _MAX_STORED_VARIABLES
        for layer_index, head in np.ndindex(maps.shape[:2]):
            key, attention = {"layer": layers[layer_index], "head": head}, maps[layer_index, head]
            for direction in get_args(Direction):
                scores = score_table(table, convert_to_edge_scores(attention, direction), 0.5)
                for metric in _METRICS:
                    yield key | {"measure": metric, "condition": direction, "value": scores[metric]}
            if is_stored and (weights, split) == (PRETRAINED, "test"):
                for (i, j), weight in np.ndenumerate(attention):
                    yield key | {"measure": "weight", "source": i, "attended": j, "value": weight}

    return measure_table


def list_attention_measurements(study: Study) -> Iterator[Measurement]:
    counts: dict[Split, int] = {"val": study.design.budget.val, "test": study.design.budget.test}
    for weights in _list_weights(study.design):
        for split, count in counts.items():
            prepare = partial(_prepare_measurement, study, weights, split)
            yield Measurement(prepare=prepare, table_count=count, weights=weights, split=split)


def find_best_head(results: Results, weights: str, **filters: Any) -> dict[str, Any]:
    """Return the `layer`, `head` and `condition` with the best AP on the validation tables."""
    rows = results.measured("attention", weights=weights, split="val", measure="ap", **filters)
    keys = ["layer", "head", "condition"]
    return dict(zip(keys, rows.groupby(keys)["value"].mean().fillna(0).idxmax(), strict=True))


def make_attention_table(results: Results) -> pd.DataFrame:
    selections: list[tuple[str, int | None]] = [(w, None) for w in _list_weights(results.design)]
    selections += [(PRETRAINED, layer) for layer in range(1, results.design.encoder.depth + 1)]
    records = []
    for weights, layer in selections:
        best = find_best_head(results, weights, layer=layer)
        rows = results.measured("attention", weights=weights, **best)
        records.append(
            {"weights": weights + ("" if layer else ", best of all"), "layer": str(best["layer"])}
            | {"head": f"{best['head']:g}", "who attends": best["condition"]}
            | {
                name: estimate_mean(rows[rows["measure"] == metric], "value").text()
                for metric, name in _METRICS.items()
            }
        )
    return pd.DataFrame(records)


def plot_attention(results: Results) -> Figure:
    title = "Feature attention as a graph"
    figure, (*heatmaps, bars, predicted, true) = plots.create_panels(results, title, [2.9] * 5)
    scores = results.measured("attention", measure="ap")
    means = scores.groupby(["condition", "layer", "head"])["value"].mean().unstack()
    limits = {"vmin": means.min(axis=None), "vmax": means.max(axis=None)}
    style = limits | {"cmap": "Blues", "cbar": False, "annot_kws": {"size": 8}}
    for axes, direction in zip(heatmaps, get_args(Direction), strict=True):
        sns.heatmap(
            means.loc[direction].rename(columns=int), ax=axes, annot=True, fmt=".2f", **style
        )
        axes.set_title(f"test AP if the {direction} attends")
        axes.tick_params(axis="y", rotation=0)

    heads = {weights: find_best_head(results, weights) for weights in _list_weights(results.design)}
    rows = pd.concat(
        results.measured("attention", weights=w, measure="ap", **heads[w]) for w in heads
    )
    plots.draw_bars(
        bars, rows.assign(ap=rows["value"]), "weights", "measure", {"ap": plots.PALETTE[0]}
    )
    bars.set_title("best head on validation")

    best = heads[PRETRAINED]
    stored = results.measured("attention", measure="weight", layer=best["layer"], head=best["head"])
    if stored.empty:
        return figure
    # The stored table with the most edges, regardless of the head's score on it.
    prior = results.design.budget.prior
    graphs = {i: np.asarray(prior.table("test", i).adjacency) for i in sorted(set(stored["table"]))}
    index = max(graphs, key=lambda i: graphs[i].sum())
    matrix = stored[stored["table"] == index].pivot(
        index="source", columns="attended", values="value"
    )
    matrix = (matrix.T if best["condition"] == "effect" else matrix).to_numpy()
    colormap = sns.color_palette("Blues", as_cmap=True).with_extremes(bad="#ddd")
    for axes, values, title in (
        (predicted, matrix, f"layer {best['layer']}, head {best['head']:g}"),
        (true, graphs[index], "true graph"),
    ):
        axes.imshow(np.where(np.eye(len(matrix)), np.nan, values), cmap=colormap)
        axes.set(title=title, xlabel="effect", ylabel="cause")
    return figure


STUDY = StudyDefinition(
    order=70,
    caption="Test scores of the best head overall and in each layer, chosen on validation tables.",
    make_table=make_attention_table,
    figures={"attention": plot_attention},
    list_measurements=list_attention_measurements,
    requires=(V2_BLOCKS,),
)
