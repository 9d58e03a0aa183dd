"""Score a probe's predictions with the metrics of its target."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from probekit.data.probe_target import Target
from probekit.data.tables import Floats, Table
from probekit.metrics.scores import best_threshold, off_diagonal, ranking_scores, score_table
from probekit.metrics.target_scores import estimate_metrics, score_entries
from probekit.priors.targets import GRAPH_TARGETS, TARGETS

DEFAULT_THRESHOLD = 0.5


def _is_graph(target: Target) -> bool:
    return target.name in GRAPH_TARGETS and TARGETS[target.name] is target


def score_predictions(
    target: Target, tables: Sequence[Table], predictions: Sequence[Floats], threshold: float
) -> list[dict[str, Any]]:
    """Return one row of scores per table. `threshold` applies to graphs only."""
    name: Any = target.name
    return [
        score_table(table, each, threshold, name)
        if _is_graph(target)
        else score_entries(table, each, target.evaluate(table), target.info)
        for table, each in zip(tables, predictions, strict=True)
    ]


def compute_validation_metrics(
    target: Target, tables: Sequence[Table], predictions: Sequence[Floats]
) -> tuple[dict[str, float], float]:
    """Return the loss and the metrics, with the prefix `val_`, and the best edge threshold."""
    if not _is_graph(target):
        estimates = estimate_metrics(score_predictions(target, tables, predictions, 0))
        metrics = {name: math.nan if e.mean is None else e.mean for name, e in estimates.items()}
        return {f"val_{name}": value for name, value in metrics.items()}, DEFAULT_THRESHOLD
    truths = [target.evaluate(table) == 1 for table in tables]
    pairs = list(zip(predictions, truths, strict=True))
    scores = pd.DataFrame([ranking_scores(*pair) for pair in pairs]).mean()
    likelihoods = [off_diagonal(np.where(truth, p, 1 - p)).clip(1e-12) for p, truth in pairs]
    return {
        "val_loss": float(np.mean([-np.log(each).mean() for each in likelihoods])),
        "val_auroc": float(scores["auroc"]),
        "val_ap": float(scores["ap"]),
    }, best_threshold(predictions, truths)
