"""The metrics of targets other than graphs.

A table's row holds means over its entries. Each metric is a function of the mean row, so all tables
have equal weight, and a bootstrap can resample them.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probekit.data.probe_target import TargetInfo
from probekit.data.tables import Floats, Table
from probekit.metrics.bootstrap import Estimate, bootstrap_function
from probekit.metrics.scores import describe_table

METRIC_TITLES = {
    "auroc": "AUROC",
    "ap": "AP",
    "r2": "R²",
    "correlation": "correlation",
    "mae": "MAE",
    "d2": "D²",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
}
_MIN_PROBABILITY = 1e-12
_MIN_RELATIVE_VARIANCE = 1e-12  # below this, a variance is rounding error


def get_primary_metric(target: TargetInfo) -> str:
    """Return the name of the metric that selects a run's weights."""
    return "ap" if target.is_graph else "r2" if target.kind == "continuous" else "d2"


def score_entries(
    table: Table, predictions: Floats, truth: Floats, target: TargetInfo
) -> dict[str, Any]:
    """Return one row of a results table. A table without a defined entry has only its metadata.

    Args:
        predictions: Values, or probabilities, in the shape of `target.get_output_shape`.
        truth: The result of `Target.evaluate`.
    """
    is_defined = ~np.isnan(truth)
    predictions, truth = predictions[is_defined], truth[is_defined]
    row = describe_table(table) | {"entries": len(truth)}
    if not len(truth):
        return row
    terms: dict[str, np.ndarray]
    if target.kind == "continuous":
        terms = {"loss": (predictions - truth) ** 2, "mae": abs(predictions - truth)}
        for name, values in ("truth", truth), ("prediction", predictions):
            terms |= {f"{name}_mean": values, f"{name}_mean_square": values**2}
    else:
        if target.output_count == 1:
            predictions = np.column_stack([1 - predictions, predictions])
        likelihoods = predictions[np.arange(len(truth)), truth.astype(int)]
        is_correct = predictions.argmax(1) == truth
        terms = {"loss": -np.log(likelihoods.clip(_MIN_PROBABILITY)), "accuracy": is_correct}
        for index, name in enumerate(target.classes):
            is_class = truth == index
            terms |= {f"fraction_{name}": is_class, f"correct_{name}": is_class & is_correct}
    return row | {name: float(values.mean()) for name, values in terms.items()}


@np.errstate(divide="ignore", invalid="ignore")
def _compute_metrics(means: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return each metric, elementwise. It is not finite where it is undefined."""
    if "mae" in means:
        variances = []
        for name in "truth", "prediction":
            mean_square = means[f"{name}_mean_square"]
            variance = mean_square - means[f"{name}_mean"] ** 2
            variances.append(
                np.where(variance > _MIN_RELATIVE_VARIANCE * mean_square, variance, np.nan)
            )
        bias = means["truth_mean"] - means["prediction_mean"]
        covariance = (variances[0] + variances[1] + bias**2 - means["loss"]) / 2
        return {
            "r2": 1 - means["loss"] / variances[0],
            "correlation": covariance / np.sqrt(variances[0] * variances[1]),
            "mae": means["mae"],
        }
    fractions, correct = (
        np.stack([values for name, values in means.items() if name.startswith(prefix)])
        for prefix in ("fraction_", "correct_")
    )
    class_counts = (fractions > 0).sum(0)
    entropy = -np.nansum(fractions * np.log(fractions), 0)
    return {
        "d2": np.where(class_counts > 1, 1 - means["loss"] / entropy, np.nan),
        "accuracy": means["accuracy"],
        "balanced_accuracy": np.nansum(correct / fractions, 0) / class_counts,
    }


def estimate_metrics(rows: Sequence[Mapping[str, Any]]) -> dict[str, Estimate]:
    """Return the metrics and the `loss` of rows of `score_entries`, with intervals over tables.

    R² and D² are the fractions of the variance and of the entropy that the predictions explain.
    """
    if not (scored := [row for row in rows if row["entries"]]):
        return {}
    names = list(scored[0])[list(scored[0]).index("loss") :]
    columns = {name: np.array([row[name] for row in scored]) for name in names}
    return bootstrap_function(columns, lambda m: _compute_metrics(m) | {"loss": m["loss"]})
