"""The residual block that passes messages between the ordered pairs of a table."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm

_MESSAGE_WIDTH, _HIDDEN_WIDTH = 32, 192


class PairBlock(nn.Module):
    """Mixes pair (i, j) with (j, i), with i's and j's other pairs, and with paths through any k."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_summary = nn.Linear(width, _MESSAGE_WIDTH)
        self.from_summaries = nn.Linear(3 * _MESSAGE_WIDTH, 2 * width)
        self.to_legs = nn.Linear(2 * width, 4 * _MESSAGE_WIDTH)
        self.expand = nn.Linear(2 * width + _MESSAGE_WIDTH, _HIDDEN_WIDTH)
        self.contract = nn.Linear(_HIDDEN_WIDTH, width)

    def forward(self, pairs_BVVW: Tensor) -> Tensor:
        normed = layer_norm(pairs_BVVW, pairs_BVVW.shape[-1:])
        summary = self.to_summary(normed)
        nodes = torch.cat([summary.amax(2), summary.amax(1), summary.diagonal(0, 1, 2).mT], -1)
        as_cause, as_effect = self.from_summaries(nodes).chunk(2, -1)
        normed = normed.to(summary.dtype) + as_cause[:, :, None] + as_effect[:, None]
        bidirectional = torch.cat([normed, normed.transpose(1, 2)], -1)
        edge_projections, gates = self.to_legs(bidirectional).chunk(2, -1)
        first, second = (edge_projections * (gates - 1).sigmoid()).permute(0, 3, 1, 2).chunk(2, 1)
        paths = (first @ second).permute(0, 2, 3, 1).asinh()
        return pairs_BVVW + self.contract(gelu(self.expand(torch.cat([bidirectional, paths], -1))))
