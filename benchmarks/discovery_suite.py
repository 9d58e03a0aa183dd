"""Score `discover` and causal-learn's methods on tables with known graphs.

    python -m benchmarks.discovery_suite DIRECTORY ... [--methods discover pc boss lingam]

Each DIRECTORY is searched for data sets. A data set is a directory with `data.csv`, `edges.csv`
and optionally `unknown.csv` (unordered pairs that are not scored), or with `pairs.npz` (`names`,
`weights` and one [rows, 2] array per name, with the cause in column 0). The methods other than
`discover` need the `benchmark` extra.
"""

import argparse
import contextlib
import io
import multiprocessing
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from probekit import read_tables
from probekit.data.preprocessing import standardize
from probekit.discovery.evaluation import predict_matrix
from probekit.metrics.scores import compute_f1, compute_ranking_metrics

THRESHOLD = 0.5
CALIBRATION_BIN_COUNT = 10
MAX_LEVEL_COUNT = 10
# The development tables of the headline mean. It omits the second SynTReN set, Sachs and the pairs.
SCORED_TABLES = (
    *("alarm", "asia", "assembly_12", "auto_mpg", "ecoli70", "fire_weather", "insurance"),
    *("postgres", "rivers", "sergio", "syntren_2"),
)


def convert_endpoints(endpoints):
    """Convert causal-learn's endpoint matrix. An undirected edge counts 0.5 in each direction."""
    is_tail = endpoints == -1
    return (is_tail & (endpoints.T == 1)) + 0.5 * (is_tail & is_tail.T)


def add_jitter(values):
    """Keep the covariance of z-scores with constant or collinear columns invertible."""
    return values + np.random.default_rng(0).normal(0, 1e-4, values.shape)


def fit_pc(values):
    """Use the chi-squared test if every column is discrete, and otherwise Fisher's z."""
    from causallearn.search.ConstraintBased.PC import pc

    is_discrete = all(len(np.unique(column)) <= MAX_LEVEL_COUNT for column in values.T)
    values, test = (values, "chisq") if is_discrete else (add_jitter(values), "fisherz")
    return convert_endpoints(pc(values, indep_test=test, show_progress=False).G.graph)


def fit_boss(values):
    from causallearn.search.PermutationBased.BOSS import boss

    return convert_endpoints(boss(add_jitter(values), verbose=False).graph)


def fit_lingam(values):
    from causallearn.search.FCMBased.lingam import DirectLiNGAM

    return DirectLiNGAM().fit(add_jitter(values)).adjacency_matrix_.T != 0


PEERS = {"pc": fit_pc, "boss": fit_boss, "lingam": fit_lingam}


class BootstrappedPeer:
    """A peer that is fitted on bootstrap samples. `fit_count` counts the last call's fits."""

    def __init__(self, fit, resample_count, timeout):
        self.fit, self.resample_count, self.timeout = fit, resample_count, timeout
        self.fit_count = 0
        fit_quietly(fit, np.random.default_rng(0).normal(size=(20, 2)))  # imports before the fork

    def __call__(self, values, intervened):
        """Return each edge's frequency over the fits that end in time. `intervened` is ignored.

        Raises:
            multiprocessing.TimeoutError: No fit ended within `timeout` seconds.
        """
        rng, z_scores = np.random.default_rng(0), standardize(values)
        samples = [rng.choice(z_scores, len(values)) for _ in range(self.resample_count)]
        graphs, deadline = [], time.monotonic() + self.timeout
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results = pool.imap(partial(fit_quietly, self.fit), samples)
            with contextlib.suppress(multiprocessing.TimeoutError):
                for _ in samples:
                    graphs.append(results.next(max(deadline - time.monotonic(), 0)))
        self.fit_count = len(graphs)
        if not graphs:
            raise multiprocessing.TimeoutError
        return np.mean(graphs, 0)


def fit_quietly(fit, values):
    with contextlib.redirect_stdout(io.StringIO()):
        return fit(values)


def score_graph(predict, directory):
    """Return the scores of `predict` on one table, with its columns shuffled."""
    (table,) = read_tables(directory / "data.csv", truth=directory / "edges.csv")
    is_scored = ~np.eye(table.shape[1], dtype=bool)
    if (directory / "unknown.csv").exists():
        for pair in pd.read_csv(directory / "unknown.csv", dtype=str).to_numpy():
            first, second = map(table.columns.index, pair)
            is_scored[first, second] = is_scored[second, first] = False
    order = np.random.default_rng(0).permutation(table.shape[1])
    inverse = np.ix_(np.argsort(order), np.argsort(order))
    matrix = predict(table.values[:, order], table.intervened[:, order])[inverse]
    probabilities, truth = matrix[is_scored], table.adjacency[is_scored]
    links, skeleton = matrix + matrix.T, table.adjacency | table.adjacency.T
    bins = np.minimum(probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return compute_ranking_metrics(probabilities, truth) | {
        "f1": compute_f1((matrix >= THRESHOLD) & is_scored, table.adjacency & is_scored),
        "skeleton_f1": compute_f1((links >= THRESHOLD) & is_scored, skeleton & is_scored),
        "calibration": np.abs(np.bincount(bins, probabilities - truth)).sum() / len(truth),
    }


def score_pairs(predict, directory):
    """Return the weighted accuracy of the direction of cause-effect pairs. A tie counts 0.5."""
    rng, margins = np.random.default_rng(0), []
    with np.load(directory / "pairs.npz") as pairs:
        for name in pairs["names"]:
            cause, effect = order = rng.permutation(2)
            values = pairs[name][:, order].astype(float)
            matrix = predict(values, np.zeros(values.shape, dtype=bool))
            margins.append(matrix[cause, effect] - matrix[effect, cause])
        return {"accuracy": np.average((np.sign(margins) + 1) / 2, weights=pairs["weights"])}


def score_data_sets(directories, predictors):
    """Yield one row of scores for each data set under `directories` and each predictor."""
    for filename, score in ("data.csv", score_graph), ("pairs.npz", score_pairs):
        for path in sorted(path for root in directories for path in root.rglob(filename)):
            for method, predict in predictors.items():
                start = time.perf_counter()
                try:
                    scores = score(predict, path.parent)
                except multiprocessing.TimeoutError:
                    scores = {"failure": "timeout"}
                if isinstance(predict, BootstrappedPeer):
                    scores["fits"] = predict.fit_count
                seconds = time.perf_counter() - start
                yield {"data": path.parent.name, "method": method, **scores, "seconds": seconds}


def compute_means(scores):
    """Return each method's mean scores over the data sets that it completed, and their count."""
    completed = scores[scores["failure"].isna()] if "failure" in scores else scores
    groups = completed.groupby("method")
    return groups.mean(numeric_only=True).dropna(axis=1, how="all").assign(completed=groups.size())


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIRECTORY")
    parser.add_argument("--methods", nargs="+", choices=["discover", *PEERS], default=["discover"])
    parser.add_argument("--resamples", type=int, default=10, help="Bootstrap samples per peer.")
    parser.add_argument("--timeout", type=float, default=300, help="Seconds per peer and table.")
    options = parser.parse_args(arguments)
    predictors = {
        method: BootstrappedPeer(PEERS[method], options.resamples, options.timeout)
        if method in PEERS
        else partial(predict_matrix, device="cpu")
        for method in options.methods
    }
    scores = pd.DataFrame(score_data_sets(options.directories, predictors))
    if scores.empty:
        parser.error("No DIRECTORY contains a data.csv or a pairs.npz.")
    print(scores.round(3).to_string(index=False, na_rep=""))
    scored = scores[scores["data"].isin(SCORED_TABLES)]
    for subject, subset in ("data sets", scores), ("scored development tables", scored):
        if count := subset["data"].nunique():
            print(f"\nMeans over those of the {count} {subject} that each method completed")
            print(compute_means(subset).round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
