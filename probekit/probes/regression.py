"""The statistics that a relational round reads. Nothing here is learned.

Axes in names: B tables, V variables, R rows, K basis functions of a variable, D = V × K.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# The effective row count is clamped to the largest that occurs in training.
MAX_EFFECTIVE_ROWS = 2000
_CELLS_PER_CHUNK = {"cpu": 16_000, "cuda": 4_000_000}
_TIE_TOLERANCE = 4e-6  # z-scores this close differ only by rounding
_MISSING_SORT_KEY = 1e9  # above any z-score


def iterate_row_chunks(cells_BVR: Tensor) -> Iterator[slice]:
    """Return slices of rows that bound the memory of one operation."""
    batch_size, variable_count, row_count = cells_BVR.shape[:3]
    size = max(256, _CELLS_PER_CHUNK[cells_BVR.device.type] // (batch_size * variable_count))
    return (slice(start, start + size) for start in range(0, row_count, size))


def compute_robust_scale(deviations_BVR: Tensor, weights_BVR: Tensor) -> Tensor:
    """Return a winsorized estimate [B, V, 1] of the standard deviation."""
    magnitudes = deviations_BVR.abs()
    weights = weights_BVR / weights_BVR.sum(2, keepdim=True).clamp_min(1e-6)
    scale = (magnitudes * weights).sum(2, keepdim=True)
    for _ in range(3):
        scale = (torch.minimum(magnitudes, 3 * scale) * weights).sum(2, keepdim=True)
    return 1.3 * scale + _TIE_TOLERANCE


@dataclass(frozen=True)
class ColumnStatistics:
    """Transforms [B, V, R] of each column.

    Attributes:
        values: In robust units around the median.
        ties: The fraction of its column that has a cell's value.
        bases: [B, V, 3, R]; the inputs of the nonlinear regression. The first is its target.
        observed: 0 for a missing cell, or None if there is none. In `values` and `bases`, such a
            cell holds its column's mean, so that it adds nothing to a covariance.
    """

    values: Tensor
    normal_scores: Tensor
    ties: Tensor
    bases: Tensor
    observed: Tensor | None

    @classmethod
    def from_scores(
        cls, scores_BVR: Tensor, observed_BVR: Tensor | None = None
    ) -> ColumnStatistics:
        """Compute them from finite z-scores, ignoring the cells where `observed_BVR` is 0."""
        scores = scores_BVR.contiguous()
        observed = torch.ones_like(scores) if observed_BVR is None else observed_BVR
        counts = observed.sum(2, keepdim=True).clamp_min(1)
        ordered, order = scores.masked_fill(observed == 0, _MISSING_SORT_KEY).sort(2)
        tolerance = _TIE_TOLERANCE * (1 + ordered.abs())
        below, up_to = (
            torch.empty_like(order).scatter_(2, order, torch.searchsorted(ordered, bound))
            for bound in (ordered - tolerance, ordered + tolerance)
        )
        deviations = (scores - ordered.gather(2, counts.long() // 2)) * observed
        values = deviations / compute_robust_scale(
            deviations, (deviations / (4 * _TIE_TOLERANCE)).square().clamp_max(1)
        )
        margin = 0.5 / counts.clamp_max(MAX_EFFECTIVE_ROWS)
        quantiles = ((below + up_to) / (2 * counts)).clamp(margin, 1 - margin)
        normal_scores = torch.special.ndtri(quantiles) * observed
        bases = [normal_scores, (1.2 * normal_scores).cos(), (1.7 * normal_scores).sin()]
        if observed_BVR is not None:
            values, *bases = (
                (each.clamp(-6, 6) * observed).sum(2, keepdim=True).div(counts).lerp(each, observed)
                for each in (values, *bases)
            )
        ties = (up_to - below - 1) / counts * observed
        return cls(values, normal_scores, ties, torch.stack(bases, 2), observed_BVR)


@dataclass(frozen=True)
class Regression:
    """The regression of every variable on the others."""

    evidence: Tensor  # [B, V, V, 3]: what cause i adds to the other causes of j
    quality: Tensor  # [B, V, 3]
    residuals: Tensor  # [B, V, R], in robust units
    fitted: Tensor  # [B, V, R]


def _compute_moments(design_BDR: Tensor, weights_BVR: Tensor) -> tuple[Tensor, Tensor]:
    """Return the design's means [B, V, D] and covariances [B, V, D, D] under each weighting."""
    tables, size, _ = design_BDR.shape
    sums = design_BDR.new_zeros(tables, weights_BVR.shape[1] * size, size, dtype=torch.float64)
    means = sums.new_zeros(tables, weights_BVR.shape[1], size)
    totals = weights_BVR.sum(2, keepdim=True, dtype=torch.float64)
    for rows in iterate_row_chunks(weights_BVR):
        design, weights = design_BDR[..., rows].double(), weights_BVR[..., rows] / totals
        sums.baddbmm_((weights[:, :, None] * design[:, None]).flatten(1, 2), design.mT)
        means.baddbmm_(weights, design.mT)
    squares = sums.unflatten(1, (-1, size))
    squares.diagonal(0, 2, 3).mul_(1 + 1e-12).add_(1e-12)  # keeps the matrix positive definite
    return means, squares - means[..., None] * means[..., None, :]


def solve_regressions(
    covariances_BVDD: Tensor, effective_rows: Tensor, penalties_BVV: Tensor, *, min_penalty: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve the regressions that `regress` describes, from each target's float64 covariances.

    Returns:
        The `evidence` and `quality` of a `Regression`, and the slopes [B, V, D].
    """
    variables = covariances_BVDD.shape[1]
    count = covariances_BVDD.shape[2] // variables
    stds = covariances_BVDD.diagonal(0, 2, 3).sqrt()
    correlations = covariances_BVDD / (stds[..., None] * stds[..., None, :])
    others = (1 - torch.eye(variables, device=stds.device)).repeat_interleave(count, 1)
    penalties = (penalties_BVV.mT.double().repeat_interleave(count, 2) + min_penalty) * others
    targets = _select_target(correlations) * others
    system = correlations * (others[:, :, None] * others[:, None])
    system.diagonal(0, 2, 3).copy_(1 + penalties)
    factor = torch.linalg.cholesky_ex(system).L
    identity = torch.eye(variables * count, dtype=factor.dtype, device=factor.device)
    root = torch.linalg.solve_triangular(factor, identity.expand_as(factor), upper=False)
    half_solved = (root * targets[:, :, None]).sum(3)
    slopes = (root * half_solved[..., None]).sum(2)
    unexplained = (1 - half_solved.square().sum(2)).clamp_min(1e-13)

    # Remove each candidate's own penalty, so that its evidence does not depend on it.
    grouped = root.unflatten(3, (variables, count))
    blocks = (grouped[..., None] * grouped[..., None, :]).sum(2)
    precisions = torch.linalg.inv_ex(blocks).inverse
    block_slopes, block_penalties = (each.unflatten(2, (-1, count)) for each in (slopes, penalties))
    scaled_slopes = (precisions * block_slopes[..., None, :]).sum(-1)
    conditional_covariance = precisions - torch.diag_embed(block_penalties - min_penalty)
    gains = (
        torch.linalg.inv_ex(conditional_covariance).inverse
        * scaled_slopes[..., None]
        * scaled_slopes[..., None, :]
    ).sum((-1, -2))
    partial_r2 = (gains / (unexplained[..., None] + (scaled_slopes * block_slopes).sum(-1))).clamp(
        0, 1 - 1e-9
    )

    degrees_of_freedom = ((1 - penalties * blocks.diagonal(0, 3, 4).flatten(2)) * others).sum(2)
    t_squared = (
        (effective_rows - degrees_of_freedom).clamp_min(1)[..., None]
        * partial_r2
        / (1 - partial_r2)
    )
    conditional_variance = conditional_covariance[..., 0, 0].clamp_min(1e-12)
    evidence = torch.stack(
        [2 * partial_r2.sqrt(), t_squared.sqrt().asinh() / 2, conditional_variance.log() / 4], -1
    )
    quality = torch.stack(
        [
            unexplained.log() / 4,
            degrees_of_freedom / effective_rows.clamp_min(10),
            effective_rows.log() - 5.5,
        ],
        -1,
    )

    slopes = slopes * _select_target(stds)[..., None] / stds
    return evidence.transpose(1, 2).float(), quality.float(), slopes


def _select_target(per_basis_BVD: Tensor) -> Tensor:
    """Select each regression's entry for its own target, which is its variable's first basis."""
    count = per_basis_BVD.shape[2] // per_basis_BVD.shape[1]
    return per_basis_BVD[:, :, ::count].diagonal(0, 1, 2).movedim(-1, 1)


def regress(
    bases_BVKR: Tensor, weights_BVR: Tensor, penalties_BVV: Tensor, *, min_penalty: float
) -> Regression:
    """A weighted ridge regression of each variable's first basis on all bases of the others.

    `penalties[i, j]` is that of i in j's regression. It is small for likely parents, so each
    candidate's evidence is a partial correlation given the likely parents alone.
    """
    design, weights_BVR = bases_BVKR.flatten(1, 2), weights_BVR + 1e-9
    means, covariances = _compute_moments(design, weights_BVR)
    effective_rows = weights_BVR.sum(2).square() / weights_BVR.square().sum(2)
    effective_rows = torch.minimum(effective_rows, 10 * weights_BVR.sum(2)).clamp(
        1, MAX_EFFECTIVE_ROWS
    )
    evidence, quality, slopes = solve_regressions(
        covariances, effective_rows, penalties_BVV, min_penalty=min_penalty
    )
    intercepts = (_select_target(means) - (slopes * means).sum(2))[..., None]
    fitted = torch.cat(
        [
            slopes @ design[..., rows].double() + intercepts
            for rows in iterate_row_chunks(weights_BVR)
        ],
        2,
    ).float()
    residuals = bases_BVKR[:, :, 0] - fitted
    residuals /= compute_robust_scale(residuals, weights_BVR)
    return Regression(evidence, quality, residuals, fitted)
