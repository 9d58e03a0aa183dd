"""The batches of a pretraining step. They are a pure function of the step, and hold no graph.

Axes: C columns, G feature groups, N training rows, M test rows, K candidate cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from probekit.data.batch import TableBatch
from probekit.data.random_streams import RandomStream
from probekit.data.tables import Table
from probekit.models.tabpfn.embedding import draw_column_codes
from probekit.priors.label_tasks import (
    UNSEEN_CLASS,
    ClassificationBatch,
    sample_tasks,
    sample_wide_tasks,
)
from probekit.priors.scm import sample_table
from probekit.priors.wide.mechanisms import pick
from probekit.priors.wide.prior import sample_wide_table
from probekit.training.pretraining_config import PretrainingConfig

BIN_COUNT = 64
_TOKENS_PER_TABLE = 3000
_GROWTH_FRACTION = 0.25  # of the steps, during which the tables get wider
_WIDE_FRACTION = 0.35  # of the masked tables, with the wide prior
_MASKED_FRACTIONS = (0.05, 0.3)  # the range of a table's fraction of hidden cells
_JOINT_LABEL_FRACTION = 0.25  # of the tokens
_JOINT_LABEL_WEIGHT = 0.5
# Few distinct shapes, since each needs a CUDA graph.
_MASKED_ROW_COUNTS = (128, 200, 200, 200, 512)
_MASKED_VARIABLE_COUNTS = (4, 6, 8, 10, 12, 15, 18, 20, 24)
_LABEL_ROW_COUNTS = ((96, 64), (192, 144), (192, 144), (512, 416))  # all, and training rows
_LABEL_COLUMN_COUNTS = (4, 8, 12, 20, 32, 56)


class LabelBatch(NamedTuple):
    """Classification tasks. A test row's loss is multiplied by its weight."""

    features_BRC: Tensor
    train_labels_BN: Tensor
    test_labels_BM: Tensor
    weights_BM: Tensor
    column_codes: Tensor  # [B, 1, G, W / 4]


class MaskedBatch(NamedTuple):
    """Tables as probes see them, with NaN in hidden cells. A visible candidate has weight 0."""

    values_BRV: Tensor
    intervened_BRV: Tensor
    cell_indices_BK: Tensor  # row * (V + 1) + variable
    bins_BK: Tensor  # the quantile of the hidden value in its column
    weights_BK: Tensor
    column_codes: Tensor


def make_label_batch(
    tasks: ClassificationBatch, width: int, column_seed: int, weight: float = 1.0
) -> LabelBatch:
    """Convert tasks for a v2 network of `width`. The weights of the test rows sum to `weight`."""
    labels = torch.from_numpy(tasks.labels)
    train_labels, test_labels = labels[:, : tasks.train_rows], labels[:, tasks.train_rows :]
    is_scored = test_labels != UNSEEN_CLASS
    codes = draw_column_codes((tasks.features.shape[2] + 1) // 2, width, column_seed)
    return LabelBatch(
        torch.from_numpy(tasks.features).float(),
        train_labels.contiguous(),
        test_labels.clamp_min(0),
        is_scored * (weight / is_scored.sum().clamp_min(1)),
        codes.repeat(len(labels), 1, 1, 1),
    )


def make_masked_batch(rng: Generator, tables: Sequence[Table], width: int) -> MaskedBatch:
    """Hide a random fraction of each table's cells. Intervention flags stay visible."""
    batch = TableBatch.from_tables(tables)
    count, row_count, variable_count = batch.values.shape
    cell_count = row_count * variable_count
    candidate_count = round(_MASKED_FRACTIONS[1] * cell_count)
    indices = torch.from_numpy(
        np.stack([rng.permutation(cell_count)[:candidate_count] for _ in tables])
    )
    hidden_counts = torch.from_numpy(rng.uniform(*_MASKED_FRACTIONS, (count, 1)) * cell_count)
    is_hidden = torch.arange(candidate_count) < hidden_counts
    mask = torch.zeros(count, cell_count, dtype=torch.bool).scatter(1, indices, is_hidden)
    visible = batch.values.masked_fill(mask.view_as(batch.values), torch.nan)

    columns = batch.values.mT.contiguous()
    ordered = columns.sort().values
    # The mean of both ranks gives tied values the same bin.
    ranks = sum(torch.searchsorted(ordered, columns, right=side) for side in (False, True))
    bins = (ranks * BIN_COUNT // (2 * row_count)).mT  # type: ignore[union-attr]
    return MaskedBatch(
        visible,
        batch.intervened,
        indices + indices // variable_count,
        bins.flatten(1).gather(1, indices),
        is_hidden / is_hidden.sum(),
        # The codes that the network has when it is probed.
        draw_column_codes(variable_count, width, 0).repeat(count, 1, 1, 1),
    )


def _draw_size(rng: Generator, sizes: Sequence[int], growth: float, power: float) -> int:
    """Draw from the sizes that the curriculum has reached, with weights `size ** power`."""
    available = np.array(sizes[: 1 + int(growth * (len(sizes) - 1))])
    return int(rng.choice(available, p=available**power / (available**power).sum()))


def _count_tables(token_count: float, row_count: int, tokens_per_row: int) -> int:
    return max(1, round(token_count / (row_count * tokens_per_row)))


def _sample_masked_table(
    rng: Generator, is_wide: bool, row_count: int, variable_count: int
) -> Table:
    if is_wide and rng.random() < _WIDE_FRACTION:
        return sample_wide_table(rng, variables=variable_count, rows=row_count)
    interventional = 0 if rng.random() < 0.25 else row_count // 2
    return sample_table(
        rng, variables=variable_count, rows=row_count, interventional_rows=interventional
    )


def sample_batches(config: PretrainingConfig, step: int) -> list[LabelBatch | MaskedBatch]:
    """Return the batches whose losses the step sums."""
    rng = np.random.default_rng([config.seed, RandomStream.PRETRAINING, step])
    growth = min(1.0, step / (_GROWTH_FRACTION * config.steps))
    token_count = config.batch_size * _TOKENS_PER_TABLE
    label_fraction = {"label": 1, "masked": 0, "joint": _JOINT_LABEL_FRACTION}[config.objective]
    batches: list[LabelBatch | MaskedBatch] = []
    if label_fraction < 1:
        row_count = pick(rng, _MASKED_ROW_COUNTS)
        variable_count = _draw_size(rng, _MASKED_VARIABLE_COUNTS, growth, 0.5)
        count = _count_tables(token_count * (1 - label_fraction), row_count, variable_count + 1)
        shape = config.prior == "wide", row_count, variable_count
        tables = [_sample_masked_table(rng, *shape) for _ in range(count)]
        batches.append(make_masked_batch(rng, tables, config.width))
    if label_fraction > 0:
        if config.prior == "paper":
            tasks = sample_tasks(config.seed, step, config.batch_size)
        else:
            row_count, train_rows = pick(rng, _LABEL_ROW_COUNTS)
            column_count = _draw_size(rng, _LABEL_COLUMN_COUNTS, growth, 0)
            count = _count_tables(token_count * label_fraction, row_count, column_count // 2 + 1)
            tasks = sample_wide_tasks(rng, count, row_count, column_count, train_rows)
        # New column codes at each step, so that the stock classifier works with any device's.
        weight = _JOINT_LABEL_WEIGHT if batches else 1.0
        batches.append(make_label_batch(tasks, config.width, step, weight))
    return batches
