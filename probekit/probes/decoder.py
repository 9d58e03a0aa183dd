"""One layer of the decoder that the standard and evolving probes stack."""

import torch
from einops import rearrange
from torch import Tensor, nn

from probekit.probes.options import Attention

_HEAD_WIDTH = 32


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    # Queries are few and cells are many. So the key and value projections are applied on the
    # queries' side, which gives the same result for less work.

    def fold_keys(self, normed_BVQW: Tensor) -> Tensor:
        """Return [B, V, Q, H, W], whose dot product with a cell is the attention score."""
        key_HDW = self.key.weight.unflatten(0, (self.heads, -1))
        queries = self.query(normed_BVQW).unflatten(-1, (self.heads, -1))
        return torch.einsum("bvqhd,hdw->bvqhw", queries, key_HDW * key_HDW.shape[1] ** -0.5)

    def project_values(self, mixed_BVQHW: Tensor) -> Tensor:
        """Map each head's weighted mean of the cells to the output [B, V, Q, W]."""
        value_HDW = self.value.weight.unflatten(0, (self.heads, -1))
        return self.out(torch.einsum("bvqhw,hdw->bvqhd", mixed_BVQHW, value_HDW).flatten(-2))


class RowAttention(_Attention):
    """A variable's tokens attend to that variable's cells."""

    def forward(self, queries_BVQW: Tensor, cells_BVRW: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the weights [B, V, Q, H, R]."""
        folded = self.fold_keys(self.norm(queries_BVQW)).flatten(2, 3)
        weights = (folded @ cells_BVRW.mT).softmax(-1)
        mixed = (weights @ cells_BVRW).unflatten(2, (-1, self.heads))
        return self.project_values(mixed), weights.unflatten(2, (-1, self.heads))


class VariableAttention(_Attention):
    """A token attends to the same token of every variable, or to their row-averaged cells."""

    def forward(self, queries_BVQW: Tensor, averages_BVW: Tensor | None) -> Tensor:
        normed = self.norm(queries_BVQW)
        others = normed if averages_BVW is None else averages_BVW[:, :, None]
        query_BQHVD, key, value = (
            rearrange(part, "b v q (h d) -> b q h v d", h=self.heads)
            for part in (self.query(normed), self.key(others), self.value(others))
        )
        # On sequences this short, plain products are several times faster than fused attention.
        weights = (key @ query_BQHVD.mT * key.shape[-1] ** -0.5).softmax(-2)
        return self.out(rearrange(weights.mT @ value, "b q h v d -> b v q (h d)"))


class CellAttention(_Attention):
    """A token attends to every variable U: its same token, plus its cells in the token's rows."""

    def forward(self, queries_BVQW: Tensor, cells_BRUW: Tensor, weights_BVQR: Tensor) -> Tensor:
        normed = self.norm(queries_BVQW)
        gathered = weights_BVQR.flatten(1, 2) @ cells_BRUW.flatten(2)
        gathered_BVQUW = gathered.view(*normed.shape[:3], *cells_BRUW.shape[2:])
        others_BVQUW = gathered_BVQUW + normed.to(gathered.dtype).transpose(1, 2)[:, None]
        weights = (self.fold_keys(normed) @ others_BVQUW.mT).softmax(-1)
        return self.project_values(weights @ others_BVQUW)


class DecoderLayer(nn.Module):
    """Attention over rows, attention over variables, and a 4× MLP, as pre-norm residuals."""

    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.over_rows = RowAttention(width)
        self.over_variables = (CellAttention if attention == "cells" else VariableAttention)(width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, queries_BVQW: Tensor, cells_BVRW: Tensor, context: Tensor | None) -> Tensor:
        """`context` is None, the averages [B, V, W] or the cells [B, R, V, W], by `attention`."""
        update, weights = self.over_rows(queries_BVQW, cells_BVRW)
        queries_BVQW = queries_BVQW + update
        if isinstance(self.over_variables, CellAttention):
            update = self.over_variables(queries_BVQW, context, weights.mean(3))
        else:
            update = self.over_variables(queries_BVQW, context)
        queries_BVQW = queries_BVQW + update
        return queries_BVQW + self.mlp(queries_BVQW)
