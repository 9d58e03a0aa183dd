"""The loss of the discovery network."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from probekit.discovery.network import NetworkOutput
from probekit.discovery.training.batches import DiscoveryBatch
from probekit.training.objective import Objective

_CONFOUNDING_WEIGHT = 0.5


class DiscoveryObjective(Objective):
    """The cross-entropy of each head and of each round's edges, divided by the graph's size."""

    metric_names = ("loss", "existence_loss", "direction_loss", "confounding_loss", "skipped")

    def compute_loss(self, outputs: NetworkOutput, batch: DiscoveryBatch) -> tuple[Tensor, Tensor]:
        edges = batch.adjacency.float()
        links = torch.maximum(edges, edges.mT)
        off_diagonal = 1 - torch.eye(edges.shape[1], device=edges.device)
        # Dense graphs have far higher losses, and would otherwise dominate the gradient.
        sizes = (edges.shape[1] * edges.sum((1, 2)).clamp_min(edges.shape[1])).sqrt()
        weights = off_diagonal * (batch.weights / sizes)[:, None, None]

        def sum_losses(logits: Tensor, truth: Tensor, mask: Tensor | float = 1) -> Tensor:
            losses = binary_cross_entropy_with_logits(
                logits, truth.expand_as(logits), reduction="none"
            )
            return (losses * (weights * mask)).sum()

        # The heads' sums count each unordered pair twice.
        existence = sum_losses(outputs.existence, links) / 2
        direction = sum_losses(outputs.direction, (1 + edges - edges.mT) / 2, links) / 2
        confounding = sum_losses(outputs.confounding, batch.confounded.float()) / 2
        rounds = sum_losses(outputs.edges, edges) / len(outputs.edges)
        loss = existence + direction + _CONFOUNDING_WEIGHT * confounding
        return loss + rounds, torch.stack([loss, existence, direction, confounding, 0 * loss])
