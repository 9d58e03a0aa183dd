"""The top-k sparse autoencoder and its loss. N is the dictionary size."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from probekit.activations.keys import Key
from probekit.models.edits import Edit, IndexSelection
from probekit.training.objective import Objective

_AUXILIARY_WEIGHT = 1 / 32
_INITIAL_NOISE = 0.5
_GAIN_SAMPLE_COUNT = 1024
_MAX_INACTIVE_STEPS = 20  # a feature that is inactive for longer gets the auxiliary loss


class Reconstruction(NamedTuple):
    """The terms of the loss, in normalized units."""

    errors: Tensor  # [..., W]
    preactivations: Tensor  # [..., N]
    features: Tensor  # [..., N]
    directions: Tensor  # [N, W]


def _keep_top_k(values: Tensor, k: int) -> Tensor:
    largest, indices = values.topk(k, sorted=False)
    return torch.zeros_like(values).scatter(-1, indices, largest.relu())


class SparseAutoencoder(nn.Module):
    """Reconstructs a token from its `k` largest features, each a multiple of a unit direction.

    Tokens are centered and divided by one scalar, so that their total variance is 1.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, dictionary_size: int, k: int) -> None:
        super().__init__()
        self.k = k
        directions = normalize(torch.randn(dictionary_size, width))
        self.encoder_weight = nn.Parameter(directions.clone())
        self.encoder_bias = nn.Parameter(torch.zeros(dictionary_size))
        self.decoder_weight = nn.Parameter(directions)
        self.decoder_bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(()))

    @torch.no_grad()
    def calibrate(self, tokens: Tensor) -> None:
        """Set the normalization from tokens [count, W], and move each direction toward one of them.

        From purely random directions, features tend to merge clusters that are close together.
        """
        self.mean.copy_(tokens.mean(0))
        self.scale.copy_(tokens.var(0, correction=0).sum().sqrt().clamp_min(1e-12))
        normalized = self._normalize(tokens)
        indices = torch.linspace(0, len(tokens) - 1, len(self.decoder_weight)).long()
        directions = normalize(
            normalize(normalized[indices]) + _INITIAL_NOISE * self.decoder_weight
        )
        self.decoder_weight.copy_(directions)
        # Scale the encoder by least squares, since correlated directions would overshoot.
        sample = normalized[:: max(1, len(tokens) // _GAIN_SAMPLE_COUNT)]
        reconstruction = _keep_top_k(sample @ directions.T, self.k) @ directions
        gain = (sample * reconstruction).sum() / reconstruction.square().sum().clamp_min(1e-12)
        self.encoder_weight.copy_(gain * directions)

    def _normalize(self, tokens: Tensor) -> Tensor:
        return (tokens - self.mean) / self.scale - self.decoder_bias

    def _compute_preactivations(self, normalized: Tensor) -> Tensor:
        return nn.functional.linear(normalized, self.encoder_weight, self.encoder_bias)

    def encode(self, tokens: Tensor) -> Tensor:
        """Map tokens [..., W] to non-negative features [..., N], of which at most k are not 0."""
        return _keep_top_k(self._compute_preactivations(self._normalize(tokens)), self.k)

    def decode(self, features: Tensor) -> Tensor:
        """Map features [..., N] to tokens [..., W]."""
        normalized = features @ normalize(self.decoder_weight) + self.decoder_bias
        return normalized * self.scale + self.mean

    def make_splice(
        self, hook_point: str, *, tokens: IndexSelection = None, rows: IndexSelection = None
    ) -> Edit:
        """Return the edit that replaces the selected tokens with their reconstruction."""
        return Edit(
            hook_point,
            lambda cells, index: self.decode(self.encode(cells[index].to(self.mean))),
            tokens,
            rows,
        )

    def forward(self, tokens: Tensor) -> Reconstruction:
        normalized, directions = self._normalize(tokens), normalize(self.decoder_weight)
        preactivations = self._compute_preactivations(normalized)
        features = _keep_top_k(preactivations, self.k)
        return Reconstruction(
            normalized - features @ directions, preactivations, features, directions
        )


class SAEModel(nn.Module):
    """Maps a step's batch, which has cells [B, C, W] by hook point, to one reconstruction."""

    def __init__(self, autoencoder: SparseAutoencoder, key: Key) -> None:
        super().__init__()
        self.autoencoder, self.key = autoencoder, key

    def forward(self, batch: dict[Key, Tensor]) -> Reconstruction:
        return self.autoencoder(batch[self.key].flatten(0, 1))


class SAEObjective(Objective):
    """The unexplained variance, plus a loss in which inactive features reconstruct the errors.

    The metrics are the unexplained variance, and then each feature's summed activation.
    """

    inactive_steps: Tensor

    def __init__(self, dictionary_size: int, width: int, cell_count: int) -> None:
        super().__init__()
        self.metric_names = ("loss", *(f"feature_{index}" for index in range(dictionary_size)))
        self.cell_count = cell_count
        self.auxiliary_k = min(dictionary_size, max(1, width // 2))
        self.register_buffer("inactive_steps", torch.zeros(dictionary_size))

    def compute_loss(self, outputs: Reconstruction, batch: object) -> tuple[Tensor, Tensor]:
        errors, preactivations, features, directions = outputs
        is_inactive = self.inactive_steps > _MAX_INACTIVE_STEPS
        auxiliary = _keep_top_k(preactivations * is_inactive, self.auxiliary_k) @ directions
        loss = errors.square().sum() / self.cell_count
        auxiliary_loss = (errors.detach() - auxiliary).square().sum() / self.cell_count
        return loss + _AUXILIARY_WEIGHT * auxiliary_loss, torch.cat([loss[None], features.sum(0)])

    def observe(self, metrics: Tensor) -> None:
        self.inactive_steps.add_(1).mul_(metrics[1:] == 0)
