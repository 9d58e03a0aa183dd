"""Statistics of single columns and of pairs that reveal direction. Nothing here is learned.

Axes in names: B tables, V variables, C some of those as causes, R rows, K basis functions.
"""

import torch
from torch import Tensor

from probekit.probes.regression import ColumnStatistics

PAIR_STATISTIC_COUNT, COLUMN_STATISTIC_COUNT = 15, 4
_MAX_ROWS, _BIN_COUNT = 2000, 48
_ELEMENTS_PER_CHUNK = {"cpu": 100_000, "cuda": 50_000_000}


def _compress(residuals: Tensor, weights: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Map weighted residuals [..., R] to (-1, 1). Also return their mean magnitudes [...]."""
    residuals = residuals * weights
    magnitudes = residuals.abs()
    scales = magnitudes.sum(-1) / counts + 1e-4
    return residuals.div_(magnitudes.add_(2 * scales[..., None])), scales


def _estimate_entropy(compressed: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Return the histogram estimate [...] of the entropy at a mean magnitude of 1."""
    bins = ((compressed + 1) * (_BIN_COUNT / 2)).long().clamp_(0, _BIN_COUNT - 1)
    histogram = weights.new_zeros(*bins.shape[:-1], _BIN_COUNT).scatter_add_(-1, bins, weights)
    edges = torch.linspace(-0.99, 0.99, _BIN_COUNT + 1, device=bins.device)
    widths = (2 * edges / (1 - edges.abs())).diff()
    frequencies = histogram / counts[..., None]
    return -torch.xlogy(frequencies, frequencies / widths).sum(-1)


def _fit_pairs(bases_BCKR: Tensor, targets_BVR: Tensor, weights_BCVR: Tensor) -> Tensor:
    """Regress each target on each cause, on the first 2 bases and then on all of them.

    Returns:
        [B, C, V, 2, 4]: the residuals' log scale and entropy, and the significance with which the
        cause predicts their location and their magnitude.
    """
    basis_count, counts = bases_BCKR.shape[2], weights_BCVR.sum(3).clamp_min(1)
    products = (bases_BCKR[:, :, :, None] * bases_BCKR[:, :, None]).flatten(2, 3)
    gram = (weights_BCVR @ products.mT).unflatten(3, (basis_count, basis_count)).double()
    gram.diagonal(0, 3, 4).mul_(1 + 1e-4).add_(1e-3)
    # The factor of the first k bases is the leading block of the factor of all bases.
    identity = torch.eye(basis_count, dtype=gram.dtype, device=gram.device).expand_as(gram)
    root = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, identity, upper=False)

    def project(weighted_BCVR: Tensor) -> Tensor:
        return (root * (weighted_BCVR @ bases_BCKR.mT)[..., None, :]).sum(4)

    coordinates, fits = project(weights_BCVR * targets_BVR[:, None]), []
    for size in 2, basis_count:
        slopes = (root[..., :size, :] * coordinates[..., :size, None]).sum(3).float()
        residuals = targets_BVR[:, None] - slopes @ bases_BCKR
        compressed, scales = _compress(residuals, weights_BCVR, counts)
        statistics = [scales.log(), _estimate_entropy(compressed, weights_BCVR, counts)]
        sum_of_squares = compressed.square().sum(3)
        for transformed in compressed, compressed.abs():
            explained = project(transformed).square().float()
            variances = (sum_of_squares - explained[..., 0]).clamp_min(0) / counts + 1e-3
            statistics.append((explained[..., 1:].sum(3) / variances / basis_count).log1p())
        fits.append(torch.stack(statistics, -1))
    return torch.stack(fits, 3)


def compute_pair_statistics(columns: ColumnStatistics, valid_BVR: Tensor) -> tuple[Tensor, Tensor]:
    """Compare the regressions of j on i and of i on j, in the first 2,000 rows.

    In the causal direction, the residuals tend to be independent of the regressor, and the sum of
    the regressor's and the residuals' entropies tends to be lower.

    Args:
        columns: Of tables whose rows are in no meaningful order.
        valid_BVR: 0 for the cells that are missing or intervened on.

    Returns:
        [B, V, V, PAIR_STATISTIC_COUNT] and [B, V, COLUMN_STATISTIC_COUNT].
    """
    valid, values, scores, curves = (
        each[..., :_MAX_ROWS]
        for each in (valid_BVR, columns.values.clamp(-30, 30), columns.normal_scores, columns.bases)
    )
    column_counts = valid.sum(2).clamp_min(1)
    values = (values - ((values * valid).sum(2) / column_counts)[..., None]) * valid
    values = values / ((values.square().sum(2) / column_counts).sqrt() + 1e-4)[..., None]
    compressed, scales = _compress(values, valid, column_counts)
    entropies = _estimate_entropy(compressed, valid, column_counts) + scales.log()
    ranges = (values.amax(2) - values.amin(2) + 1e-2).log()
    skews = (values.pow(3).sum(2) / column_counts).asinh()
    column_statistics = [2 * (entropies - 1.4).clamp_min(-2), 2 * (ranges - 1.7), skews]

    polynomials = [torch.ones_like(values), values, values.square() / 2, scores.pow(3) / 4]
    bases = torch.cat([torch.stack(polynomials, 2), curves], 2)
    size = max(1, _ELEMENTS_PER_CHUNK[values.device.type] // values.numel())
    chunks = zip(bases.split(size, 1), valid.split(size, 1), strict=True)
    fits = [_fit_pairs(part, values, mask[:, :, None] * valid[:, None]) for part, mask in chunks]
    log_scales, shapes, location, magnitude = torch.cat(fits, 1).unbind(-1)

    counts = (valid @ valid.mT)[..., None]
    gains = entropies[:, None, :, None] - shapes - log_scales
    errors = log_scales - ranges[:, None, :, None]
    dependence = location + magnitude
    scores = (scores - ((scores * valid).sum(2) / column_counts)[..., None]) * valid
    # Unlike the usual t statistic, this one stays small if a few rows carry the correlation.
    robust_z = (scores @ scores.mT).abs() / (scores.square() @ scores.square().mT + 1e-3).sqrt()
    features = [
        (log_scales - scales.log()[:, None, :, None]).asinh(),
        location / 2,
        magnitude / 2,
        ((gains - gains.transpose(1, 2)) * counts.sqrt() / 2).asinh(),
        (3 * (errors - errors.transpose(1, 2))).asinh(),
        (dependence - dependence.transpose(1, 2)).asinh(),
        (robust_z[..., None] / 2).asinh(),
        (robust_z[..., None] - 3.5).tanh(),
        counts / valid.shape[2] - 1,
    ]
    column_statistics.append(3 * (scales - 0.8))
    return torch.cat(features, -1), torch.stack(column_statistics, -1)
