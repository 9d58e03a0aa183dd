"""Score a baseline on tables, with a timeout per table and with failures counted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field

from probekit.baselines.base import Fit, Loader
from probekit.baselines.pool import FitResult, run_fits
from probekit.baselines.registry import create_loader
from probekit.config import Config
from probekit.data.tables import Table, require_graphs
from probekit.metrics.scores import score_table
from probekit.progress import SILENT, Reporter

THRESHOLD = 0.5


class Limits(Config):
    """`seconds` is the timeout for all `resamples` of one table."""

    resamples: int = Field(10, ge=1, le=1000)
    seconds: float = Field(600, gt=0, le=1e6)


def score_fit(table: Table, result: FitResult) -> dict[str, Any]:
    """Return a row of `score_table`, with `seconds` and `failure`. A failure has no edges."""
    mask = 1 - np.eye(table.shape[1])
    probabilities = mask * (0 if result.probabilities is None else result.probabilities)
    return (
        {"table": table.origin}
        | score_table(table, probabilities, THRESHOLD)
        | {"seconds": result.seconds, "failure": result.failure}
    )


def score_baseline(
    name: str | Fit,
    tables: Sequence[Table],
    *,
    resamples: int = Limits().resamples,
    seconds: float = Limits().seconds,
    seed: int = 0,
    load: Loader | None = None,
    reporter: Reporter = SILENT,
) -> list[dict[str, Any]]:
    """Return a row of scores for each table, with its `seconds` and the cause of any `failure`.

    Args:
        name: A built-in baseline such as `gies`, an entry point, `module:function`, or the
            function. It maps raw values and flags [rows, variables] and a numpy `Generator` to
            edge probabilities [variables, variables]. With `load`, `name` is only a label.
        tables: Tables with true graphs.
        resamples: Bootstrap fits per table, for built-in methods whose single fit gives a graph.
        seconds: The timeout per table, on one core.
        seed: Seeds the resampling and the method.
        load: Returns the method, if that needs set-up. It is called in the worker process before
            each table, outside the timeout.
        reporter: Receives the progress.

    Raises:
        ProbekitError: The baseline is unknown or not installed, or a table has no graph.
    """
    Limits(resamples=resamples, seconds=seconds)
    require_graphs(tables)
    if load:
        load()  # raises here, before any worker starts
    load = load or create_loader(name, resamples)
    rows = []
    results = run_fits([(load, table) for table in tables], seconds, seed)
    for table, result in zip(tables, results, strict=True):
        rows.append(score_fit(table, result))
        reporter.advance(f"Running {getattr(name, '__name__', name)}", len(rows), len(tables))
    return rows
