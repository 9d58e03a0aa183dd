"""Classification tasks for pretraining: predict one binned SCM variable from the others.

Nothing here reads a table's graph or its intervention flags.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from probekit.data.preprocessing import standardize
from probekit.data.random_streams import RandomStream
from probekit.data.tables import Floats
from probekit.priors.scm import sample_table
from probekit.priors.wide.mechanisms import SIGNALS, pick, sample_log_uniform
from probekit.priors.wide.prior import sample_wide_table

MAX_CLASSES = 10
UNSEEN_CLASS = -100  # a test row whose class no training row has; the loss ignores it
GROWTH_STEPS = 3000
_CLASS_COUNT_PROBABILITIES = np.array([40, 25, 14, 8, 4, 3, 2, 2, 2]) / 100  # of 2 to 10 classes
_MIN_RANK_CORRELATION = 0.35


@dataclass(frozen=True)
class ClassificationBatch:
    """Tasks of one shape. The first `train_rows` rows of each are its training rows."""

    features: Floats  # [tasks, rows, columns]
    labels: NDArray[np.int64]  # [tasks, rows]
    train_rows: int


def sample_tasks(seed: int, step: int, count: int) -> ClassificationBatch:
    """Return one step's tasks from observational tables of the paper's prior."""
    rng = np.random.default_rng([seed, RandomStream.LABEL_TASKS, step])
    # Tasks start small, because on wide tables a new network learns only the class frequencies.
    growth = min(1.0, step / GROWTH_STEPS)
    ranges = (48, 64 * 3**growth), (2, 5 * 5.2**growth)
    row_count, column_count = (int(np.exp(rng.uniform(*np.log(ends)))) for ends in ranges)
    train_rows = int(row_count * rng.uniform(0.5, 0.8))
    # TabPFN embeds columns in pairs. A constant partner gives a column a token of its own.
    stride = 2 if rng.random() < 0.25 else 1
    features = np.zeros((count, row_count, column_count))
    labels = np.zeros((count, row_count), dtype=np.int64)
    for index in range(count):
        input_count = len(range(0, column_count, stride))
        inputs, target = _sample_predictable_variable(rng, row_count, input_count)
        features[index, :, ::stride] = _distort_inputs(rng, inputs)
        labels[index] = _bin_target(rng, target, train_rows)
    return ClassificationBatch(features, labels, train_rows)


def sample_wide_tasks(
    rng: Generator, count: int, row_count: int, column_count: int, train_rows: int
) -> ClassificationBatch:
    """Return tasks from the wide prior. Some of the `column_count` columns may be zero."""
    features = np.zeros((count, row_count, column_count))
    labels = np.zeros((count, row_count), dtype=np.int64)
    for index in range(count):
        stride = 2 if rng.random() < 0.15 else 1
        input_count = max(1, column_count // stride - int(rng.integers(2)))
        inputs, target = _sample_wide_variable(rng, row_count, input_count)
        features[index, :, : input_count * stride : stride] = _distort_inputs(rng, inputs)
        labels[index] = _bin_target(rng, target, train_rows)
    return ClassificationBatch(features, labels, train_rows)


def _compute_ranks(values: Floats) -> Floats:
    return values.argsort(0).argsort(0) / len(values)


def _find_predictable_columns(values: Floats) -> NDArray[np.intp]:
    """A target that correlates with no input would give no learning signal."""
    correlations = np.abs(np.corrcoef(_compute_ranks(values).T) - np.eye(values.shape[1]))
    return np.flatnonzero(correlations.max(0) > _MIN_RANK_CORRELATION)


def _sample_predictable_variable(
    rng: Generator, row_count: int, input_count: int
) -> tuple[Floats, Floats]:
    while True:
        hidden_count = int(rng.integers(3))
        table = sample_table(rng, variables=input_count + 1 + hidden_count, rows=row_count)
        values = table.values[:, : input_count + 1]
        if len(candidates := _find_predictable_columns(values)):
            target = rng.choice(candidates)
            return np.delete(values, target, axis=1), values[:, target]


def _sample_wide_variable(
    rng: Generator, row_count: int, input_count: int
) -> tuple[Floats, Floats]:
    """Return inputs, and a target that is another variable or a noisy function of the inputs."""
    table = sample_wide_table(rng, variables=input_count + 1, rows=row_count)
    values = standardize(rng.permutation(table.values))
    jittered = values + rng.normal(0, 1e-9, values.shape)  # so ranks ignore the order of rows
    candidates = _find_predictable_columns(jittered)
    if len(candidates) and rng.random() < 0.65:
        target = rng.choice(candidates)
        return np.delete(values, target, axis=1), jittered[:, target]
    inputs = values[:, 1:]
    causes = rng.permutation(inputs.clip(-4, 4).T)[
        : round(sample_log_uniform(rng, 1, input_count))
    ].T
    signal = pick(rng, [SIGNALS["linear"], *SIGNALS.values()])(rng, causes)
    noise = rng.normal(0, sample_log_uniform(rng, 0.05, 1.5), row_count)
    return inputs, standardize(signal[:, None])[:, 0] + noise


def _distort_inputs(rng: Generator, values: Floats) -> Floats:
    """Add measurement noise, rank transforms and discrete columns, as real tables have them."""
    if rng.random() < 0.4:
        std = np.subtract(*np.quantile(values, (0.84, 0.16), axis=0)) / 2
        values = values + rng.normal(size=values.shape) * std * rng.uniform(0, 0.8)
    if rng.random() < 0.25:
        values = _compute_ranks(values)
    if rng.random() < 0.2:
        level_counts = rng.integers(2, 6, values.shape[1])
        levels = np.floor(_compute_ranks(values) ** rng.uniform(1, 3) * level_counts)
        values = np.where(rng.random(values.shape[1]) < 0.4, levels, values)
    return standardize(values)


def _bin_target(rng: Generator, target: Floats, train_rows: int) -> NDArray[np.int64]:
    count = 2 + rng.choice(MAX_CLASSES - 1, p=_CLASS_COUNT_PROBABILITIES)
    cuts = np.cumsum(rng.dirichlet(np.full(count, 5.0)))[:-1]
    classes = np.digitize(_compute_ranks(target), cuts)
    if rng.random() < 0.6:
        classes = rng.permutation(count)[classes]
    seen = np.unique(classes[:train_rows])
    return np.where(np.isin(classes, seen), np.searchsorted(seen, classes), UNSEEN_CLASS)
