"""How well edge probabilities match one true graph. The diagonal never counts."""

import math
from collections.abc import Sequence
from typing import Any

import gadjid
import numpy as np

from probekit.data.graphs import acyclic_graph, reachability
from probekit.data.tables import Bools, Floats, Table
from probekit.data.targets import GraphTarget, compute_target


def off_diagonal(matrix: Any) -> Any:
    """Return the off-diagonal entries of a square matrix as a vector."""
    return matrix[~np.eye(len(matrix), dtype=bool)]


def ranking_scores(probabilities: Floats, truth: Bools) -> dict[str, float]:
    """AUROC and average precision. A graph with no edge has neither, and gives NaN."""
    return compute_ranking_metrics(off_diagonal(probabilities), off_diagonal(truth))


def compute_ranking_metrics(scores: Floats, labels: Bools) -> dict[str, float]:
    """Return `auroc` and `ap` of a vector of scores, or NaN if `labels` has only one class.

    The values equal scikit-learn's, whose input validation would dominate a study's scoring time.
    """
    if labels.all() or not labels.any():
        return {"auroc": math.nan, "ap": math.nan}
    positives, negatives = np.sort(scores[labels]), np.sort(scores[~labels])
    below, at_or_below = (
        negatives.searchsorted(positives),
        negatives.searchsorted(positives, "right"),
    )
    true_positives = len(positives) - positives.searchsorted(positives)
    false_positives = len(negatives) - below
    return {
        "auroc": float(np.mean(below + at_or_below) / 2 / len(negatives)),
        "ap": float(np.mean(true_positives / (true_positives + false_positives))),
    }


def compute_f1(predicted: Bools, truth: Bools) -> Any:
    """Return the F1 score of each graph in `predicted` [..., variables, variables]."""
    predicted = predicted & ~np.eye(len(truth), dtype=bool)
    if not truth.any():
        return math.nan
    return 2 * (predicted & truth).sum((-2, -1)) / (predicted.sum((-2, -1)) + truth.sum())


def compute_shd(predicted: Bools, truth: Bools) -> int:
    """Count the variable pairs with a wrong edge. A reversed edge counts once."""
    wrong = predicted != truth
    return int(np.triu(wrong | wrong.T, 1).sum())


def compute_orientation_accuracy(probabilities: Floats, truth: Bools) -> float:
    """Return the fraction of true edges that outscore their reverse. A tie counts half."""
    margins = (probabilities - probabilities.T)[truth & ~truth.T]
    return float(np.sign(margins).mean() + 1) / 2 if len(margins) else math.nan


def compute_sid(predicted: Bools, truth: Bools) -> float:
    """SID: the ordered pairs whose causal effect the predicted DAG would get wrong."""
    if (reachability(truth).T & truth).any():
        return math.nan
    graphs = truth.astype(np.int8), predicted.astype(np.int8)
    return float(gadjid.sid(*graphs, edge_direction="from row to column")[1])


def best_threshold(probabilities: Sequence[Floats], truths: Sequence[Bools]) -> float:
    """The threshold with the best mean F1 on these tables, which must be validation tables."""
    pairs = [(p, truth) for p, truth in zip(probabilities, truths, strict=True) if truth.any()]
    if not pairs:
        return 0.5
    candidates = np.arange(1, 100) / 100
    totals = sum(compute_f1(p >= candidates[:, None, None], truth) for p, truth in pairs)
    return float(candidates[np.argmax(totals)])


def describe_table(table: Table) -> dict[str, Any]:
    """Return the columns by which a results table is grouped."""
    families = {"family": table.graph, "mechanism": table.mechanism, "noise": table.noise}
    return {"features": table.shape[1]} | families


def score_table(
    table: Table, probabilities: Floats, threshold: float, target: GraphTarget = "edges"
) -> dict[str, Any]:
    """Return one row of a results table: the table's metadata and every metric.

    Args:
        table: A table with a true graph.
        probabilities: [variables, variables], where entry (i, j) scores the edge i → j.
        threshold: The lowest probability that counts as an edge in F1, SHD and SID.
        target: The function of the true graph that `probabilities` predicts.
    """
    truth, predicted = compute_target(table, target), probabilities >= threshold
    skeleton = ranking_scores(probabilities + probabilities.T, truth | truth.T)
    sid = math.nan
    if target == "edges":
        sid = compute_sid(acyclic_graph(probabilities, threshold), truth)
    return {
        **describe_table(table),
        "edges": int(truth.sum()),
        **ranking_scores(probabilities, truth),
        "f1": float(compute_f1(predicted, truth)),
        "shd": compute_shd(predicted, truth),
        "skeleton_auroc": skeleton["auroc"],
        "skeleton_ap": skeleton["ap"],
        "orientation": compute_orientation_accuracy(probabilities, truth),
        "sid": sid,
    }
