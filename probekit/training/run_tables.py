"""Finished runs as a DataFrame, and a run's curve as a figure."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import pyplot
from matplotlib.figure import Figure

from probekit.errors import ProbekitError
from probekit.metrics.target_scores import METRIC_TITLES, get_primary_metric
from probekit.training.runs import (
    CURVE_FILE,
    RUNS,
    Result,
    RunConfig,
    read_finished,
    resolve_run_directory,
)


def _describe_run(directory: Path) -> dict[str, Any]:
    run, result = read_finished(directory)
    job, provenance = run.job, run.provenance
    row = {
        "encoder": provenance.encoder.name,
        "edits": ",".join(provenance.edits),
        "probe": job.probe,
        "layer": job.layer,
        "hook_point": job.hook_point or f"{job.layer}.output",
        "target": job.target,
        "seed": job.recipe.seed,
        **(job.custom_options or {}),
    }
    for name, estimate in result.test.overall.get_estimates().items():
        row |= {name: estimate.mean, f"{name}_low": estimate.low, f"{name}_high": estimate.high}
    return row | result.model_dump(include={"parameters", "steps", "seconds"}) | {"run": directory}


def load_runs(directories: str | Path | Iterable[str | Path] = RUNS) -> pd.DataFrame:
    """Return one row per finished probe run, with its settings and test scores.

    Each metric has the columns NAME, NAME_low and NAME_high, for its mean and 95% interval.

    Args:
        directories: Runs, or directories that contain them at any depth.

    Raises:
        ProbekitError: If one of them has no finished run.
    """
    runs: list[Path] = []
    for root in [directories] if isinstance(directories, str | Path) else directories:
        parents = sorted(path.parent for path in resolve_run_directory(root).rglob(RunConfig.FILE))
        if not (finished := [parent for parent in parents if Result.exists(parent)]):
            raise ProbekitError(f"{root} has no finished run. Check `directories`.")
        runs += finished
    return pd.DataFrame([_describe_run(directory) for directory in dict.fromkeys(runs)])


def create_figure(**options: Any) -> Figure:
    """Return a figure that a notebook displays once, as the value of a cell."""
    figure = pyplot.figure(**options)  # activates the notebook's backend
    pyplot.close(figure)
    return figure


def plot_curve(directory: Path) -> Figure:
    """Return a figure of a finished run's losses and validation metric by step."""
    run, result = read_finished(directory)
    curve, metric = pd.read_csv(directory / CURVE_FILE), get_primary_metric(run.job.target_info)
    figure = create_figure(figsize=(8, 3.4), layout="constrained")
    figure.suptitle(result.title, parse_math=False)
    loss_axes, metric_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.plot(curve["step"], curve["train_loss"], "o-", color="C7", label="train")
    loss_axes.plot(curve["step"], curve["val_loss"], "o-", color="C0", label="validation")
    metric_axes.plot(curve["step"], curve[f"val_{metric}"], "o-", color="C0", label="validation")
    test = result.test.overall.get_estimates().get(metric)
    if test and test.mean is not None:
        metric_axes.plot(result.best_step, test.mean, "D", color="C1", label="test, 95% interval")
        if test.low is not None and test.high is not None:
            metric_axes.vlines(result.best_step, test.low, test.high, color="C1")
    for axes, label in (loss_axes, "loss"), (metric_axes, METRIC_TITLES[metric]):
        axes.set(xlabel="step", ylabel=label)
        axes.legend(frameon=False)
    return figure
