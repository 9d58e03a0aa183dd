"""The parts that the token-based probes share: learned query tokens and the edge head."""

import torch
from torch import Tensor, nn

from probekit.probes.base import ProbeSetup

PRIOR_LOGIT = -1.7  # about one ordered pair in six is an edge


class QueryTokens(nn.Module):
    """Learned tokens for each variable slot, as a shared set plus each slot's offsets.

    The slots start nearly equal, so what one variable's tokens learn, all of them learn.
    """

    def __init__(self, setup: ProbeSetup, slots: int) -> None:
        super().__init__()
        self.shared = nn.Parameter(torch.randn(setup.options.tokens, setup.width))
        self.offsets = nn.Parameter(0.02 * torch.randn(slots, setup.options.tokens, setup.width))

    def forward(self, batch_size: int, slot_count: int) -> Tensor:
        """Return [B, slot_count, Q, W]."""
        return (self.shared + self.offsets[:slot_count]).expand(batch_size, -1, -1, -1)


class EdgeHead(nn.Module):
    """Pool each variable's tokens, project them to a parent and a child vector, and pair those."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_parent = nn.Linear(4 * width, 4 * width)
        self.to_child = nn.Linear(4 * width, 4 * width)
        self.bias = nn.Parameter(torch.tensor(PRIOR_LOGIT))

    def forward(self, queries_BVQW: Tensor) -> Tensor:
        mean = queries_BVQW.mean(2, keepdim=True)
        std = ((queries_BVQW - mean).square().mean(2) + 1e-6).sqrt()
        pooled = torch.cat([queries_BVQW.amax(2), queries_BVQW.amin(2), mean[:, :, 0], std], -1)
        pooled = nn.functional.layer_norm(pooled, pooled.shape[-1:])
        products = self.to_parent(pooled) @ self.to_child(pooled).mT
        return products / pooled.shape[-1] ** 0.5 + self.bias
