"""One round of the network that the relational probe and the discovery model share.

A round regresses every variable on its likely parents from the round before. It then updates
the graph from the residuals. No parameter depends on the size of the table.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm

from probekit.probes.pair_block import PairBlock
from probekit.probes.regression import ColumnStatistics, Regression, iterate_row_chunks, regress

PAIR_WIDTH, _CELL_WIDTH, _CHANNELS = 96, 64, 32
_CELL_FEATURE_COUNT, _EVIDENCE_COUNT = 10, 6
_BASE_LOGIT = -1.7  # stored weights depend on it
_MIN_SHARED_ROWS = 10
Fits = tuple[Regression, Regression]  # linear in the values, and nonlinear in the normal scores


def fit_regressions(
    columns: ColumnStatistics, flags_BVR: Tensor, logits: Tensor | None, previous_fits: Fits | None
) -> Fits:
    """Fit both regressions, given the logits [B, V, V] and the fits of the round before.

    A row has weight 0 in a variable's regression if that variable is intervened on or missing,
    and a low weight if one of its likely parents is missing.
    """
    tables, variables, _ = flags_BVR.shape
    values = columns.values
    penalties = compute_penalties(logits, values)
    if logits is None or previous_fits is None:
        probabilities = values.new_full((tables, variables, variables), 1 / variables)
        residuals = [values / 3, torch.zeros_like(values)]
    else:
        probabilities = _compute_edge_probabilities(logits)
        residuals = [fit.residuals for fit in previous_fits]
    weights = 1 - flags_BVR
    if columns.observed is not None:
        weights = weights * columns.observed * compute_completeness(columns.observed, logits)
        weights /= weights.amax(2, keepdim=True).clamp_min(1e-6)
    linear, nonlinear = (weights / (1 + (residual / 4).square()) for residual in residuals)
    linear /= 1 + probabilities.mT @ (values / 6).square()  # downweights high-leverage rows
    return (
        regress(values[:, :, None], linear, penalties[0], min_penalty=1e-11),
        regress(columns.bases, nonlinear, penalties[1], min_penalty=1e-3),
    )


def compute_penalties(logits_BVV: Tensor | None, values_BVR: Tensor) -> list[Tensor]:
    """Return the ridge penalties [B, V, V] of the linear and of the nonlinear regression."""
    if logits_BVV is not None:
        return [(-3 * logits_BVV - 3).clamp_max(6).exp()] * 2
    tables, variables, rows = values_BVR.shape
    levels = (0.2 * math.exp(-8 * max(0, rows / variables / count - 1)) for count in (1, 3))
    return [values_BVR.new_full((tables, variables, variables), level) for level in levels]


def compute_completeness(observed_BVR: Tensor, logits_BVV: Tensor | None) -> Tensor:
    """Return [B, V, R]: 1 where a variable's likely parents are all observed, and else less."""
    if logits_BVV is None:
        return (-6 * (1 - observed_BVR.mean(1, keepdim=True))).exp().expand_as(observed_BVR)
    edges = _compute_edge_probabilities(logits_BVV)
    # The end of a certain link counts as a parent even if the direction is open.
    penalties = (30 * edges * (edges + edges.mT).pow(3)).clamp_max(10)
    return (-penalties.mT @ (1 - observed_BVR)).exp()


def count_shared_rows(observed_BVR: Tensor) -> Tensor:
    """Return the number of rows [B, V, V] in which both variables are observed."""
    with torch.autocast(observed_BVR.device.type, enabled=False):
        return observed_BVR @ observed_BVR.mT


def _compute_edge_probabilities(logits_BVV: Tensor) -> Tensor:
    return logits_BVV.sigmoid() * (1 - torch.eye(logits_BVV.shape[1], device=logits_BVV.device))


def compute_cell_features(
    columns: ColumnStatistics,
    flags: Tensor,
    logits: Tensor | None,
    fits: Fits,
    completeness: Tensor | None = None,
) -> Tensor:
    """Return the input [B, V, R, features] of a round's cell MLP."""
    linear, nonlinear = fits
    weights: Tensor | float = 1
    if completeness is not None:  # where a parent is missing, the residual holds its effect
        weights = completeness / completeness.amax(2, keepdim=True).clamp_min(1e-6)
    features = [
        columns.values.asinh(),
        columns.normal_scores,
        2 * columns.ties.sqrt(),
        2 * flags,
        flags.amax(1, keepdim=True).expand_as(flags),
        torch.zeros_like(flags)
        if logits is None
        else 2 * (_compute_edge_probabilities(logits).mT @ flags).tanh(),
        linear.residuals.asinh() * weights,
        linear.fitted.asinh(),
        nonlinear.residuals.asinh() * weights,
        nonlinear.fitted.clamp(-5, 5),
    ]
    return torch.stack(features, -1)


class RelationalRound(nn.Module):
    """Updates the pairs' states from the cells, which have `extra_channels` further features."""

    def __init__(self, extra_channels: int) -> None:
        super().__init__()
        self.cell_in = nn.Linear(_CELL_FEATURE_COUNT + extra_channels, _CELL_WIDTH)
        self.cell_context = nn.Linear(PAIR_WIDTH + _EVIDENCE_COUNT, _CELL_WIDTH)
        self.cell_hidden = nn.Linear(_CELL_WIDTH, _CELL_WIDTH)
        self.cell_out = nn.Linear(_CELL_WIDTH, 2 * _CHANNELS, bias=False)
        self.from_pairs = nn.Linear(2 * _CHANNELS + _EVIDENCE_COUNT + 1, PAIR_WIDTH)
        self.from_nodes = nn.Linear(4 * _CHANNELS + _EVIDENCE_COUNT, 2 * PAIR_WIDTH)
        self.blocks = nn.Sequential(PairBlock(PAIR_WIDTH), PairBlock(PAIR_WIDTH))
        self.head = nn.Linear(PAIR_WIDTH, 1)

    def _compute_cross_moments(
        self, cells_BVRF: Tensor, nodes_BVF: Tensor, observed_BVR: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the learned channels' correlations [B, V, V, C], means and log stds."""
        context, rows = self.cell_context(nodes_BVF)[:, :, None], cells_BVRF.shape[2]
        parts: list[Tensor] = []
        origin = None
        for chunk in iterate_row_chunks(cells_BVRF):
            hidden = gelu(self.cell_in(cells_BVRF[:, :, chunk]) + context)
            hidden = hidden + gelu(self.cell_hidden(hidden))
            channels_BCVR = self.cell_out(hidden).permute(0, 3, 1, 2).contiguous()
            if origin is None:
                origin = channels_BCVR.detach().mean(3, keepdim=True)
            channels_BCVR = channels_BCVR - origin
            if observed_BVR is not None:
                mask = observed_BVR[:, None, :, chunk].to(channels_BCVR.dtype)
                channels_BCVR = channels_BCVR * mask
            left, right = channels_BCVR.chunk(2, 1)
            sums = channels_BCVR.sum(3, dtype=torch.float32)
            squares = torch.linalg.vector_norm(channels_BCVR, dim=3, dtype=torch.float32).square()
            terms = [sums, squares, (left @ right.mT).float()]
            if observed_BVR is not None:  # each channel's sum over the rows that a pair shares
                shared_sums = channels_BCVR.flatten(1, 2) @ mask[:, 0].mT
                terms.append(shared_sums.unflatten(1, (2 * _CHANNELS, -1)).float())
            parts = [a + b for a, b in zip(parts, terms, strict=True)] if parts else terms
        assert origin is not None

        def outer_product(per_channel: Tensor) -> Tensor:
            return per_channel[:, :_CHANNELS, :, None] * per_channel[:, _CHANNELS:, None]

        if observed_BVR is None:
            means, squares, products = (part / rows for part in parts)
            covariances = products - outer_product(means)
        else:
            counts = count_shared_rows(observed_BVR)[:, None].clamp_min(1)
            means, squares = (part / counts.diagonal(0, 2, 3) for part in parts[:2])
            left, right = parts[3].chunk(2, 1)
            covariances = (parts[2] - left * right.mT / counts) / counts.clamp_min(_MIN_SHARED_ROWS)
        stds = ((squares - means.square()).clamp_min(0) + 1e-4).sqrt()
        correlations = (covariances / outer_product(stds)).permute(0, 2, 3, 1)
        return correlations, torch.cat([means + origin[..., 0], stds.log() / 2], 1).mT

    def forward(
        self,
        pairs: Tensor,
        cells_BVRF: Tensor,
        fits: Fits,
        observed_BVR: Tensor | None = None,
        extra_update: Tensor | float = 0,
    ) -> tuple[Tensor, Tensor]:
        """Return the updated `pairs` [B, V, V, PAIR_WIDTH] and their logits [B, V, V].

        Cells where `observed_BVR` is 0 are ignored. `extra_update` is added to the pairs.
        """
        quality = torch.cat([fit.quality for fit in fits], -1)
        node_states = layer_norm(pairs.diagonal(0, 1, 2).mT, pairs.shape[-1:])
        correlations, moments = self._compute_cross_moments(
            cells_BVRF, torch.cat([node_states, quality], -1), observed_BVR
        )
        rows = (quality[..., -1].amax(1) + 5.5).exp()[:, None, None, None]
        if observed_BVR is not None:
            rows = torch.minimum(rows, count_shared_rows(observed_BVR)[..., None])
        diagonal = torch.eye(pairs.shape[1], device=pairs.device)[..., None]
        features = [
            2 * correlations,
            (correlations * rows.sqrt() / 2).asinh(),
            *(2 * fit.evidence for fit in fits),
            8 * diagonal.expand(len(pairs), -1, -1, -1),
        ]
        as_cause, as_effect = self.from_nodes(torch.cat([moments, quality], -1)).chunk(2, -1)
        update = (
            self.from_pairs(torch.cat(features, -1)) + as_cause[:, :, None] + as_effect[:, None]
        )
        pairs = self.blocks(pairs + update + extra_update)
        with torch.autocast(pairs.device.type, enabled=False):
            return pairs, 2 * self.head(layer_norm(pairs, pairs.shape[-1:]))[..., 0] + _BASE_LOGIT
