"""Cross-entropy over ordered pairs, and an augmented Lagrangian that discourages cycles."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from probekit.data.targets import UNDIRECTED
from probekit.training.objective import Objective
from probekit.training.probe_batch import ProbeBatch
from probekit.training.runs import ProbeJob

_POWER_ITERATIONS = 10
_DUAL_UPDATES = 50  # in a run of any length
_INITIAL_MU, _MAX_MU = 1e-5, 1e-4  # a larger μ lowers all probabilities


def _make_off_diagonal_mask(logits_BVV: Tensor) -> Tensor:
    return 1 - torch.eye(logits_BVV.shape[-1], device=logits_BVV.device)


def compute_edge_loss(logits_BVV: Tensor, truth_BVV: Tensor, *, balanced: bool = False) -> Tensor:
    """Return each table's mean cross-entropy. `balanced` gives both classes equal weight."""
    mask = _make_off_diagonal_mask(logits_BVV)
    pairs = mask.sum()
    losses = binary_cross_entropy_with_logits(logits_BVV, truth_BVV, reduction="none") * mask
    if balanced:
        edges = truth_BVV.sum((1, 2), keepdim=True)
        losses = losses * (1 + truth_BVV * (pairs / edges.clamp_min(1) - 2))
    return losses.sum((1, 2)) / pairs


def compute_ranking_loss(logits_BVV: Tensor, truth_BVV: Tensor) -> Tensor:
    """Return each table's mean cross-entropy of its true edges, under a softmax over its pairs.

    Like average precision, it ignores a shift of a table's logits and weighs sparse graphs fully.
    """
    is_diagonal = _make_off_diagonal_mask(logits_BVV) == 0
    log_probabilities = logits_BVV.masked_fill(is_diagonal, -1e4).flatten(1).log_softmax(1)
    truth = truth_BVV.flatten(1)
    return -(log_probabilities * truth).sum(1) / truth.sum(1).clamp_min(1)


@torch.no_grad()
def _find_dominant_vector(matrices_BVV: Tensor) -> Tensor:
    vector = torch.ones_like(matrices_BVV[:, :, :1])
    for _ in range(_POWER_ITERATIONS):
        vector = normalize(matrices_BVV @ vector, dim=1, eps=1e-30)
    # A two-cycle has eigenvalues ±ρ, and makes the iteration alternate. This cancels -ρ's part.
    once = matrices_BVV @ vector
    radius = (matrices_BVV @ once).norm(dim=1, keepdim=True).sqrt()
    return normalize(once + radius * vector, dim=1, eps=1e-30)


def compute_spectral_radius(matrices_BVV: Tensor) -> Tensor:
    """Estimate it for non-negative matrices by power iteration. It is 0 for a DAG."""
    left, right = _find_dominant_vector(torch.cat([matrices_BVV.mT, matrices_BVV])).chunk(2)
    return ((left.mT @ matrices_BVV @ right) / (left.mT @ right).clamp_min(1e-20)).flatten()


def compute_cyclicity(logits_BVV: Tensor) -> Tensor:
    """Return ρ, the spectral radius of each table's edge probabilities."""
    return compute_spectral_radius(logits_BVV.sigmoid() * _make_off_diagonal_mask(logits_BVV))


class GraphObjective(Objective):
    """The mean cross-entropy plus λρ + μρ²/2, where ρ is the cyclicity.

    λ rises with a running mean of ρ, and μ grows when ρ stalls. `nats` and `pairs` are the
    unweighted cross-entropy and the number of ordered pairs, for the online code length.
    """

    metric_names = ("loss", "spectral_radius", "nats", "pairs")
    lam: Tensor
    mu: Tensor
    running_radius: Tensor
    radius_at_update: Tensor

    def __init__(self, job: ProbeJob) -> None:
        super().__init__()
        self.job, self.config = job, job.recipe
        self.dual_interval = max(1, self.config.steps // _DUAL_UPDATES)
        initial = {
            "lam": 0,
            "mu": _INITIAL_MU,
            "running_radius": math.nan,
            "radius_at_update": math.nan,
        }
        for name, value in initial.items():
            self.register_buffer(name, torch.tensor(float(value)))

    def compute_loss(self, outputs: Tensor, batch: ProbeBatch) -> tuple[Tensor, Tensor]:
        config, truth = self.config, batch.get_truth(self.job)
        *intermediate_logits, logits = outputs.unbind() if outputs.ndim == 4 else [outputs]
        loss = compute_edge_loss(logits, truth, balanced=config.balance_edges)
        radius = 0 * loss if self.job.target in UNDIRECTED else compute_cyclicity(logits)
        total = loss + config.acyclicity * (self.lam * radius + self.mu * radius.square() / 2)
        if config.ranking_weight:
            total = total + config.ranking_weight * compute_ranking_loss(logits, truth)
        for each in intermediate_logits:
            extra = compute_edge_loss(each, truth, balanced=config.balance_edges)
            total = total + extra / len(intermediate_logits)
        weight = batch.variable_count / 10 if config.weigh_by_size else 1
        unweighted = compute_edge_loss(logits.detach(), truth) if config.balance_edges else loss
        pairs = torch.full_like(loss, batch.variable_count * (batch.variable_count - 1))
        metrics = torch.stack([loss, radius, unweighted * pairs, pairs]).sum(1)
        return total.sum() * (weight / config.batch_size), metrics / config.batch_size

    def observe(self, metrics: Tensor) -> None:
        previous = torch.where(self.running_radius.isnan(), metrics[1], self.running_radius)
        self.running_radius.copy_(previous.lerp(metrics[1], 1 / self.dual_interval))

    def finish_step(self, step: int) -> None:
        if (step + 1) % self.dual_interval == 0:
            self.lam.add_(self.mu * self.running_radius)
            is_stalled = self.running_radius > 0.95 * self.radius_at_update
            self.mu.mul_(torch.where(is_stalled, 1.25, 1.0)).clamp_max_(_MAX_MU)
            self.radius_at_update.copy_(self.running_radius)

    def dump_state(self) -> dict[str, float]:
        return {name: buffer.item() for name, buffer in self.named_buffers()}

    def load_state(self, state: dict[str, Any]) -> None:
        for name, buffer in self.named_buffers():
            buffer.fill_(math.nan if state[name] is None else state[name])
