"""The projection of a cell's token to the relational probe's input channels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from probekit.data.preprocessing import standardize
from probekit.data.tables import Table

_LEARNED_CHANNELS = 16


class CellReader(nn.Module):
    """A least-squares read-out of each cell's value and flag, and some learned channels.

    At layer 0 the read-out is exact and the token holds nothing else, so nothing is learned.
    """

    readout: Tensor

    def __init__(self, width: int, layer: int) -> None:
        super().__init__()
        self.register_buffer("readout", torch.eye(width, 2))
        self.learned = nn.Linear(width, _LEARNED_CHANNELS, bias=False) if layer else None
        self.learned_channels = _LEARNED_CHANNELS if layer else 0

    def fit(self, batches_BRVW: Sequence[Tensor], tables: Sequence[Table]) -> None:
        """Fit `readout` by least squares. Each batch holds the table at the same index."""
        columns: list[tuple[Tensor, Tensor]] = []
        for (tokens_RVW,), table in zip(batches_BRVW, tables, strict=True):
            expected = [
                standardize(each.astype(float)) for each in (table.values, table.intervened)
            ]
            tokens_VRW = tokens_RVW.transpose(0, 1).cpu().double()
            expected_VR2 = torch.from_numpy(np.stack(expected, -1)).transpose(0, 1)
            columns += zip(tokens_VRW - tokens_VRW.mean(1, keepdim=True), expected_VR2, strict=True)
        # TabPFN embeds a cell differently if its value or its flag is constant.
        columns = [column for column in columns if column[1].any(0).all()] or columns
        tokens = torch.cat([cells for cells, _ in columns])
        solver = torch.linalg.pinv(tokens.T @ tokens, rtol=1e-6, hermitian=True) @ tokens.T
        readout = solver @ torch.cat([expected for _, expected in columns])
        # Its scale also depends a little on the number of rows. Unless the fit allows for that,
        # the flag leaks into the value.
        gains = [(cells @ readout * expected).mean(0) for cells, expected in columns]
        scaled = [expected * gain for (_, expected), gain in zip(columns, gains, strict=True)]
        self.readout.copy_(solver @ torch.cat(scaled))

    def forward(self, tokens_BRVW: Tensor) -> Tensor:
        """Return [B, V, R, channels]: the value, the flag from 0 to 1, and the learned channels."""
        tokens_BVRW = tokens_BRVW.transpose(1, 2)
        centered = tokens_BVRW - tokens_BVRW.mean(2, keepdim=True)
        with torch.autocast(centered.device.type, enabled=False):
            value, flag = (centered @ self.readout).unbind(-1)
        # A z-scored flag is negative where it is off_level, and at least 2 higher where it is on.
        off_level = flag.clamp_max(0).sum(2, keepdim=True) / (flag < 0).sum(
            2, keepdim=True
        ).clamp_min(1)
        cells = torch.stack([value, (flag - off_level - 0.75).clamp(0, 1)], -1)
        if self.learned is None:
            return cells
        std = (centered.square().mean((2, 3), keepdim=True) + 1e-12).sqrt()
        return torch.cat([cells, self.learned(centered / std).float().asinh()], -1)
