"""Scores averaged over tables, with intervals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probekit.config import Config
from probekit.data.tables import UNKNOWN
from probekit.metrics.bootstrap import Estimate, bootstrap_sum
from probekit.metrics.target_scores import estimate_metrics

METRICS = ("auroc", "ap", "f1", "shd", "skeleton_auroc", "skeleton_ap", "orientation", "sid")
GROUPINGS = ("features", "family", "mechanism", "noise")
_MAX_SIZE_GROUPS = 12  # with more distinct variable counts, they are binned in tens


class Scores(Config):
    """The mean scores of a group of tables, each as an `Estimate`.

    Attributes:
        tables: The number of tables.
        without_edges: Those with an empty graph, which count only toward `shd` and `sid`.
        failures: Those on which a baseline returned no graph. They score as chance.
        auroc: The area under the ROC curve of the edge probabilities.
        ap: Their average precision.
        f1: The F1 score of the edges at the threshold.
        shd: The structural Hamming distance: missing, extra and reversed edges.
        skeleton_auroc: `auroc` without directions.
        skeleton_ap: `ap` without directions.
        orientation: The fraction of true edges that are more probable than their reverse.
        sid: The structural intervention distance: pairs whose causal effect is wrong.
        metrics: For a target other than a graph, its metrics by name. The others are then empty.
    """

    tables: int
    without_edges: int = 0
    failures: int = 0
    auroc: Estimate = Estimate()
    ap: Estimate = Estimate()
    f1: Estimate = Estimate()
    shd: Estimate = Estimate()
    skeleton_auroc: Estimate = Estimate()
    skeleton_ap: Estimate = Estimate()
    orientation: Estimate = Estimate()
    sid: Estimate = Estimate()
    metrics: dict[str, Estimate] | None = None

    def get_estimates(self) -> dict[str, Estimate]:
        """Return the metrics that apply to the target, by name."""
        if self.metrics is None:
            return {name: getattr(self, name) for name in METRICS}
        return self.metrics


class Summary(Config):
    """Scores over all tables, and over groups of them.

    Attributes:
        overall: The scores of all tables.
        by: `by[grouping][group]`, for the groupings `features` (the variable count), `family`,
            `mechanism` and `noise`.
    """

    overall: Scores
    by: dict[str, dict[str, Scores]]


def estimate(values: Sequence[float]) -> Estimate:
    """Return the mean of one score per table, with its interval. NaN values are omitted."""
    scores = np.array(values, dtype=float)
    return bootstrap_sum([scores[None, ~np.isnan(scores)]])


def _aggregate_scores(rows: Sequence[Mapping[str, Any]]) -> Scores:
    if "entries" in rows[0]:
        return Scores(tables=len(rows), metrics=estimate_metrics(rows))
    return Scores(
        tables=len(rows),
        without_edges=sum(row["edges"] == 0 for row in rows),
        failures=sum(bool(row.get("failure")) for row in rows),
        **{metric: estimate([row[metric] for row in rows]) for metric in METRICS},
    )


def _format_size_bin(size: int) -> str:
    upper_bound = -(-size // 10) * 10
    return f"{max(2, upper_bound - 9)}-{upper_bound}"


def summarize(rows: Sequence[Mapping[str, Any]]) -> Summary:
    """Aggregate tables' scores overall, by size and by family.

    Args:
        rows: One or more rows from `TrainedProbe.score` or `score_baseline`.
    """
    by = {}
    if len({row["features"] for row in rows}) > _MAX_SIZE_GROUPS:
        by_size = sorted(rows, key=lambda row: row["features"])
        rows = [{**row, "features": _format_size_bin(row["features"])} for row in by_size]
    for grouping in GROUPINGS:
        groups = list(dict.fromkeys(row[grouping] for row in rows))
        if grouping != "features" or not isinstance(groups[0], str):
            groups.sort()
        if groups != [UNKNOWN]:
            by[grouping] = {
                str(group): _aggregate_scores([row for row in rows if row[grouping] == group])
                for group in groups
            }
    return Summary(overall=_aggregate_scores(rows), by=by)
