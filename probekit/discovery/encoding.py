"""From canonical samples to the network's input."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from probekit.data.tables import Floats
from probekit.discovery.network import NetworkInput, compute_column_statistics
from probekit.discovery.sample import Sample
from probekit.probes.regression import MAX_EFFECTIVE_ROWS

_ROWS_PER_CHUNK = 10_000


def _describe_column(column: Floats, is_nominal: bool) -> list[float]:
    """Return the column's type, in a form that does not depend on its units, sign or labels."""
    levels, counts = np.unique(column[~np.isnan(column)].round(9), return_counts=True)
    if len(levels) < 2:
        return [0, 0, 2, 2, 0, 0, 0]
    steps = np.diff(levels) / np.diff(levels).min()
    is_ordered = len(levels) > 2 and not is_nominal
    is_lattice = is_ordered and steps.max() < 100 and np.abs(steps - steps.round()).max() < 1e-3
    is_balanced = counts.max() <= 1.02 * counts.min() and (is_lattice or counts.min() > 1)
    return [
        2.0 * is_nominal,
        2.0 * (len(levels) == 2),
        np.log(min(int(counts.sum()), 100) / min(len(levels), 100)) / 2,
        2 * counts.max() / counts.sum(),
        2.0 * is_lattice,
        2.0 * is_balanced,
        3 * (1 - counts.sum() / len(column)),
    ]


def encode_samples(samples: Sequence[Sample], knowledge: Floats, max_rows: int) -> NetworkInput:
    """Stack canonical samples of one shape.

    Args:
        samples: Results of `canonicalize`.
        knowledge: [samples, variables, variables], as in `NetworkInput`.
        max_rows: The number of rows that enter cell by cell, at least `MAX_EFFECTIVE_ROWS`. Above
            that constant, all rows also enter through their covariances.
    """

    def stack(arrays: Sequence[np.ndarray]) -> Tensor:  # moves the rows to the last axis
        return torch.from_numpy(np.stack([np.moveaxis(each, 0, -1).copy() for each in arrays]))

    values = stack([sample.values.astype(np.float32) for sample in samples])
    is_observed = ~values.isnan()
    level_scores = None
    if any(sample.is_nominal.any() for sample in samples):
        level_scores = stack([sample.expand_level_scores() for sample in samples])
    features = [
        [_describe_column(*column) for column in zip(each.values.T, each.is_nominal, strict=True)]
        for each in samples
    ]
    inputs = NetworkInput(
        values.nan_to_num(),
        stack([sample.intervened for sample in samples]),
        torch.tensor(np.array(features), dtype=torch.float32),
        torch.tensor(knowledge, dtype=torch.float32),
        None if is_observed.all() else is_observed,
        level_scores,
    )
    if values.shape[2] <= MAX_EFFECTIVE_ROWS:
        return inputs
    covariances, row_counts = _compute_covariances(inputs, is_observed)
    per_row = {
        name: tensor[..., :max_rows].clone()
        for name in ("values", "intervened", "observed", "level_scores")
        if (tensor := getattr(inputs, name)) is not None
    }
    return inputs._replace(**per_row, covariances=covariances, row_counts=row_counts)


def _compute_covariances(inputs: NetworkInput, is_observed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `covariances` and `row_counts` of `inputs`, over each target's valid rows."""
    columns = compute_column_statistics(inputs)
    bases = torch.cat([columns.values.clamp(-8, 8)[:, :, None], columns.bases], 2)
    bases -= bases.mean(3, keepdim=True)
    is_excluded = inputs.intervened | ~is_observed
    row_counts = (~is_excluded).sum(2).clamp_min(1).float()
    tables = []
    for design, observed, excluded in zip(bases, is_observed.float(), is_excluded, strict=True):
        design = torch.cat([torch.ones_like(design[:1, 0]), design.flatten(0, 1)]).T.contiguous()
        total = _compute_gram(design)
        grams = torch.stack([total - _compute_gram(design[rows]) for rows in excluded])
        grams = grams / grams[:, :1, :1].clamp_min(1)
        covariances = grams[:, 1:, 1:] - grams[:, 1:, :1] * grams[:, :1, 1:]
        if not observed.all():  # a covariance is a mean over the rows that have both variables
            shared = observed @ observed.T / observed.shape[1]
            fractions = shared.expand(len(shared), -1, -1).clone()
            for target, matrix in enumerate(fractions):  # these rows all have the target
                matrix[target] = matrix[:, target] = shared[target] / shared[target].max()
            covariances /= (
                fractions.nan_to_num().clamp_min(0.05).repeat_interleave(4, 1)
            ).repeat_interleave(4, 2)
            eigenvalues, vectors = torch.linalg.eigh(covariances)
            covariances = vectors * eigenvalues.abs()[:, None] @ vectors.mT
        covariances.diagonal(0, 1, 2).mul_(1 + 1e-5).add_(1e-6)
        tables.append(covariances.float())
    return torch.stack(tables), row_counts


def _compute_gram(design_RD: Tensor) -> Tensor:
    gram = design_RD.new_zeros(design_RD.shape[1], design_RD.shape[1], dtype=torch.float64)
    for chunk in design_RD.split(_ROWS_PER_CHUNK):
        gram.addmm_(chunk.T.double(), chunk.double())
    return gram
