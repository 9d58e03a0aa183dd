"""The discovery network: relational rounds, with the inputs and outputs that real tables need.

Axes in names: B tables, V variables, R rows, D = 4 V basis functions.
"""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, logsigmoid

from probekit.discovery.pair_statistics import (
    COLUMN_STATISTIC_COUNT,
    PAIR_STATISTIC_COUNT,
    compute_pair_statistics,
)
from probekit.probes.regression import MAX_EFFECTIVE_ROWS, ColumnStatistics, solve_regressions
from probekit.probes.relational_round import (
    PAIR_WIDTH,
    Fits,
    RelationalRound,
    compute_cell_features,
    compute_completeness,
    compute_penalties,
    fit_regressions,
)

COLUMN_FEATURE_COUNT = 7
_FEATURE_COUNT = PAIR_STATISTIC_COUNT + 2 * (COLUMN_STATISTIC_COUNT + COLUMN_FEATURE_COUNT) + 5
_EMBEDDING_WIDTH, _HEAD_WIDTH, _LONG_FEATURE_COUNT = 64, 64, 5
_CERTAIN_LOGIT, _CONFOUNDING_BASE_LOGIT = 8.0, -4.0


class NetworkInput(NamedTuple):
    """Tables of one shape. A field is None if no table needs it.

    Attributes:
        values: Z-scores [B, V, R], 0 where missing. A nominal variable has its first level score.
        intervened: Flags [B, V, R].
        column_features: [B, V, COLUMN_FEATURE_COUNT]; the first is 1 for a nominal variable.
        knowledge: [B, V, V]; -1 for a forbidden edge, 1 for a required one, and else 0.
        observed: Flags [B, V, R].
        level_scores: [B, V, 3, R]; the scores of nominal variables' levels.
        covariances: [B, V, D, D], for each target over all rows of a long table.
        row_counts: [B, V]; the number of rows behind `covariances`.
    """

    values: Tensor
    intervened: Tensor
    column_features: Tensor
    knowledge: Tensor
    observed: Tensor | None = None
    level_scores: Tensor | None = None
    covariances: Tensor | None = None
    row_counts: Tensor | None = None


class NetworkOutput(NamedTuple):
    """Logits [B, V, V].

    Attributes:
        edges: [rounds, B, V, V]; each round's logits of i → j.
        existence: Of an edge in either direction. Symmetric.
        direction: Of i → j given that edge. Antisymmetric.
        confounding: Of a hidden common cause. Symmetric.
    """

    edges: Tensor
    existence: Tensor
    direction: Tensor
    confounding: Tensor

    def compute_edge_probabilities(self) -> Tensor:
        """Return the probabilities [B, V, V] of i → j."""
        off_diagonal = 1 - torch.eye(self.existence.shape[1], device=self.existence.device)
        return self.existence.sigmoid() * self.direction.sigmoid() * off_diagonal


def compute_column_statistics(inputs: NetworkInput) -> ColumnStatistics:
    """Return the columns' transforms, with the level scores as a nominal variable's bases."""
    observed = None if inputs.observed is None else inputs.observed.float()
    columns = ColumnStatistics.from_scores(inputs.values, observed)
    if inputs.level_scores is None:
        return columns
    is_nominal = inputs.column_features[:, :, :1, None] > 0
    return dataclasses.replace(columns, bases=inputs.level_scores.where(is_nominal, columns.bases))


def _create_zero_linear(input_width: int, output_width: int) -> nn.Linear:
    """Create a layer that starts at 0, so that weights trained without it keep their output."""
    layer = nn.Linear(input_width, output_width)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def _compute_pair_features(inputs: NetworkInput, columns: ColumnStatistics) -> Tensor:
    valid = ~inputs.intervened if inputs.observed is None else ~inputs.intervened & inputs.observed
    pair_statistics, column_statistics = compute_pair_statistics(columns, valid.float())
    nodes = torch.cat([column_statistics, inputs.column_features], -1)
    nodes = nodes[:, :, None].expand(-1, -1, nodes.shape[1], -1)
    known = 3 * torch.stack([inputs.knowledge < 0, inputs.knowledge > 0], -1).float()
    size = torch.full_like(known[..., :1], nodes.shape[1] / 10).log()
    parts = [pair_statistics, nodes, nodes.transpose(1, 2), known, known.transpose(1, 2), size]
    return torch.cat(parts, -1)


def _compute_long_evidence(inputs: NetworkInput, logits: Tensor | None, fits: Fits) -> Tensor:
    """Return what all rows add to the evidence of `fits`, as [B, V, V, _LONG_FEATURE_COUNT]."""
    if inputs.covariances is None or inputs.row_counts is None:
        return inputs.knowledge.new_zeros(*inputs.knowledge.shape, _LONG_FEATURE_COUNT)
    blocks = inputs.covariances.unflatten(3, (-1, 4)).unflatten(2, (-1, 4))
    features, penalties = [], compute_penalties(logits, inputs.values)
    for fit, penalty, bases in zip(fits, penalties, (slice(1), slice(1, 4)), strict=True):
        covariances = blocks[:, :, :, bases, :, bases].flatten(4).flatten(2, 3).double()
        evidence, *_ = solve_regressions(covariances, inputs.row_counts, penalty, min_penalty=1e-5)
        significance = evidence[..., 1]
        features += [4 * (significance - fit.evidence[..., 1]), 2 * (significance - 1).relu()]
    extra_rows = (inputs.row_counts / MAX_EFFECTIVE_ROWS).clamp_min(1).log() / 2
    return torch.stack([*features, extra_rows[:, None].expand_as(features[0])], -1)


def _constrain_logits(logits: Tensor, knowledge: Tensor) -> Tensor:
    """Apply `knowledge`. A link with one forbidden direction keeps its probability in the other."""
    logits = torch.where(knowledge.mT < 0, torch.logaddexp(logits, logits.mT), logits)
    return torch.where(knowledge == 0, logits, _CERTAIN_LOGIT * knowledge)


class DiscoveryNetwork(nn.Module):
    """Maps a `NetworkInput` to a `NetworkOutput`, in `round_count` rounds."""

    def __init__(self, round_count: int) -> None:
        super().__init__()
        self.rounds = nn.ModuleList(RelationalRound(1) for _ in range(round_count))
        self.embedding = nn.Linear(_FEATURE_COUNT, _EMBEDDING_WIDTH)
        width = _FEATURE_COUNT + _EMBEDDING_WIDTH + _LONG_FEATURE_COUNT
        self.adapters = nn.ModuleList(_create_zero_linear(width, PAIR_WIDTH) for _ in self.rounds)
        self.head_hidden = nn.Linear(2 * PAIR_WIDTH + width, _HEAD_WIDTH)
        self.heads = _create_zero_linear(_HEAD_WIDTH + PAIR_WIDTH + _LONG_FEATURE_COUNT, 3)

    def forward(self, inputs: NetworkInput) -> NetworkOutput:
        flags, device_type = inputs.intervened.float(), inputs.values.device.type
        with torch.no_grad(), torch.autocast(device_type, enabled=False):
            columns = compute_column_statistics(inputs)
            features = _compute_pair_features(inputs, columns)
        features = torch.cat([features, gelu(self.embedding(features))], -1)
        pairs = flags.new_zeros(*features.shape[:3], PAIR_WIDTH)
        edges: list[Tensor] = []
        fits = None
        for round_module, adapter in zip(self.rounds, self.adapters, strict=True):
            with torch.no_grad(), torch.autocast(device_type, enabled=False):
                logits = _constrain_logits(edges[-1], inputs.knowledge) if edges else None
                fits = fit_regressions(columns, flags, logits, fits)
                completeness = torch.ones_like(flags)
                if columns.observed is not None:
                    completeness = compute_completeness(columns.observed, logits)
                cells = compute_cell_features(columns, flags, logits, fits, completeness)
                cells = torch.cat([cells, 2 - 2 * completeness[..., None]], -1)
                long_evidence = _compute_long_evidence(inputs, logits, fits)
            extras = torch.cat([features, long_evidence], -1)
            pairs, logits = round_module(pairs, cells, fits, columns.observed, adapter(extras))
            edges.append(logits)
        with torch.autocast(device_type, enabled=False):
            return self._apply_heads(pairs, extras, torch.stack(edges))

    def _apply_heads(self, pairs: Tensor, extras: Tensor, edges: Tensor) -> NetworkOutput:
        """The existence and direction heads correct what the last round's edge logits imply."""
        pairs = layer_norm(pairs, pairs.shape[-1:])
        hidden = gelu(self.head_hidden(torch.cat([pairs, pairs.transpose(1, 2), extras], -1)))
        outputs = self.heads(torch.cat([hidden, pairs, extras[..., -_LONG_FEATURE_COUNT:]], -1))
        existence, direction, confounding = outputs.unbind(-1)
        forward, absent = logsigmoid(edges[-1].detach()), (-edges[-1].detach()).sigmoid()
        link = torch.logaddexp(forward, forward.mT)
        no_link = torch.maximum(1 - link.exp(), 0.05 * absent * absent.mT + 1e-6)
        return NetworkOutput(
            edges,
            link - no_link.log() + (existence + existence.mT) / 2,
            forward - forward.mT + (direction - direction.mT) / 2,
            _CONFOUNDING_BASE_LOGIT + confounding + confounding.mT,
        )
