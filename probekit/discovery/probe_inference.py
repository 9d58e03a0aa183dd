"""Run a trained probe in place of the discovery model."""

import math
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from probekit.data.preprocessing import standardize
from probekit.data.tables import Floats
from probekit.discovery.sample import Sample, compute_normal_scores
from probekit.errors import ProbekitError
from probekit.probes.relational import RelationalProbe
from probekit.training.inference import TrainedProbe, load_probe, predict_long_table
from probekit.workers import limit_blas_threads

_BLOCK_ROWS = 1000  # for probes on deeper layers, whose cost is quadratic in the rows
_SWEEP_COUNT, _RIDGE_ROWS = 30, 0.1


class ProbePredictor:
    """The `Predictor` of a run's directory or of a loaded probe."""

    is_probe = True

    def __init__(self, run: str | Path | TrainedProbe, device: str) -> None:
        self.trained = run if isinstance(run, TrainedProbe) else load_probe(run, device=device)
        if (target := self.trained.result.target) != "edges":
            raise ProbekitError(f"`run` decodes the target {target}; expected edges.")
        self.title, self.threshold = self.trained.result.title, self.trained.threshold

    def predict(self, sample: Sample, knowledge: Floats) -> Floats:
        trained, flags = self.trained, sample.intervened
        with limit_blas_threads():
            z_scores = standardize(_impute_missing(sample.values))
        reads_embedding = trained.run.job.layer == 0 and trained.run.provenance.label != "variable"
        if isinstance(trained.probe, RelationalProbe) and reads_embedding:
            edges = predict_long_table(trained, z_scores, flags)
        else:
            block_count = math.ceil(len(z_scores) / _BLOCK_ROWS)
            blocks = (slice(start, None, block_count) for start in range(block_count))
            edges = np.mean([trained.predict(z_scores[block], flags[block]) for block in blocks], 0)
        return np.stack([edges, np.zeros_like(edges)], dtype=float)


def _impute_missing(values: Floats) -> Floats:
    """Return `values` [rows, variables] with each NaN drawn conditionally on the rest of its row.

    The draws are seeded, and come from a Gaussian copula. Unlike a constant, they preserve
    conditional independence between the variables.
    """
    is_missing = np.isnan(values)
    if not is_missing.any():
        return values
    rng, (row_count, variable_count) = np.random.default_rng(0), values.shape
    scores = np.nan_to_num(compute_normal_scores(values))
    missing_rows = {i: np.flatnonzero(c) for i, c in enumerate(is_missing.T) if c.any()}
    ridge = _RIDGE_ROWS * variable_count / row_count * np.eye(variable_count)
    for _ in range(_SWEEP_COUNT):  # Gibbs sampling, with the parameters estimated again each time
        means = scores.mean(0)
        precision = np.linalg.inv(scores.T @ scores / row_count - np.outer(means, means) + ridge)
        for index, rows in missing_rows.items():
            variance = 1 / precision[index, index]
            scores[rows, index] -= variance * (scores[rows] - means) @ precision[index]
            scores[rows, index] += np.sqrt(variance) * rng.normal(size=len(rows))
    filled = values.copy()
    for index, rows in missing_rows.items():
        observed = np.sort(values[~is_missing[:, index], index])
        if len(observed):
            ranks = (ndtr(scores[rows, index]) * len(observed)).astype(int)
            filled[rows, index] = observed[np.minimum(ranks, len(observed) - 1)]
    return np.nan_to_num(filled)
