"""Graph accuracy of `discover`: python -m benchmarks.accuracy [FILE_OR_DIR ...]."""

import sys

import numpy as np
import pandas as pd

from probekit import Prior, RealisticPrior, WidePrior, discover, read_tables
from probekit.data.targets import drop_interventional_rows
from probekit.errors import ProbekitError
from probekit.metrics.scores import compute_ranking_metrics, off_diagonal, score_table
from probekit.metrics.summary import estimate
from probekit.progress import Reporter

_BIN_COUNT = 10


def predict_matrices(table, values=None):
    """Return the probabilities of edges and of confounding, with zeros for dropped columns."""
    types = {index: name for index, name in enumerate(table.column_types) if name == "nominal"}
    values = table.values if values is None else values
    try:
        result = discover(values, table.intervened, column_types=types, reporter=Reporter())
    except ProbekitError:  # such as a pair with a constant column
        return np.zeros((2, table.shape[1], table.shape[1]))
    frames = result.probabilities, result.confounding
    return np.stack([result.expand_to_columns(frame.to_numpy()) for frame in frames])


def compute_calibration_error(tables, predictions):
    """Return the expected calibration error over all pairs, with equal-width bins."""
    truths = np.concatenate([off_diagonal(table.adjacency) for table in tables])
    probabilities = np.concatenate(list(map(off_diagonal, predictions)))
    bins = np.minimum(probabilities * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    return np.abs(np.bincount(bins, probabilities - truths)).sum() / len(truths)


def summarize_scores(name, tables, predictions):
    edges, confounding = zip(*predictions, strict=True)
    rows = [score_table(t, p, 0.5) for t, p in zip(tables, edges, strict=True)]
    scores = {m: estimate([row[m] for row in rows]).text() for m in ("auroc", "ap", "f1")}
    scores["calibration"] = round(compute_calibration_error(tables, edges), 4)
    if all(table.confounded is not None for table in tables):
        pooled = (
            np.concatenate(list(map(off_diagonal, matrices)))
            for matrices in (confounding, [table.confounded for table in tables])
        )
        scores["confounding_auroc"] = round(compute_ranking_metrics(*pooled)["auroc"], 3)
    return {"data": name, "tables": len(tables)} | scores


def sample_tables(prior, table_count):
    return [prior.table("test", index) for index in range(table_count)]


def iterate_summaries(paths):
    for path in paths:
        tables = read_tables(path)
        predictions = list(map(predict_matrices, tables))
        yield summarize_scores(path, tables, predictions)
        sizes = sorted({table.shape[1] for table in tables})
        for size in sizes if len(sizes) > 1 else []:
            subset = [
                pair for pair in zip(tables, predictions, strict=True) if pair[0].shape[1] == size
            ]
            yield summarize_scores(f"{size} variables", *zip(*subset, strict=True))
    paper_tables = sample_tables(Prior(), 100)
    for name, tables in {
        "the paper's prior": paper_tables,
        "its observational rows": list(map(drop_interventional_rows, paper_tables)),
        "50 variables": sample_tables(Prior(test_variables=[50]), 30),
        "10,000 rows": sample_tables(Prior(test_variables=[20], test_rows=10_000), 20),
        "the wide prior": sample_tables(WidePrior(), 200),
        "the realistic prior": sample_tables(RealisticPrior(max_variables=50), 300),
    }.items():
        yield summarize_scores(name, tables, list(map(predict_matrices, tables)))
    for fraction in 0.05, 0.2:
        rng = np.random.default_rng(0)
        incomplete_values = [
            np.where(rng.random(t.shape) < fraction, np.nan, t.values) for t in paper_tables
        ]
        yield summarize_scores(
            f"{fraction:.0%} of cells missing",
            paper_tables,
            list(map(predict_matrices, paper_tables, incomplete_values, strict=True)),
        )


if __name__ == "__main__":
    print(pd.DataFrame(iterate_summaries(sys.argv[1:])).to_string(index=False, na_rep=""))
