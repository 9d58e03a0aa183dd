"""The relational probe: statistics of pairs of columns, refined over several rounds."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from probekit.probes.base import Activations, Probe, ProbeSetup
from probekit.probes.cell_reader import CellReader
from probekit.probes.regression import ColumnStatistics
from probekit.probes.relational_round import (
    PAIR_WIDTH,
    RelationalRound,
    compute_cell_features,
    fit_regressions,
)


class RelationalProbe(Probe):
    """`depth` is its number of rounds."""

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__(setup)
        self.reader = CellReader(setup.width, setup.layer)
        depth = setup.options.get_depth(setup.layer)
        self.rounds = nn.ModuleList(
            RelationalRound(self.reader.learned_channels) for _ in range(depth)
        )

    def calibrate(self, sample: Sequence[Activations]) -> None:
        tables = [table for activations in sample for table in activations.tables]
        self.reader.fit([activations[self.layers[0]] for activations in sample], tables)

    def forward(self, activations: Activations) -> Tensor:
        round_logits = self.compute_logits(self.reader(activations[self.layers[0]]))
        return round_logits if self.training else round_logits[-1]

    def compute_logits(self, cells_BVRC: Tensor) -> Tensor:
        """Return each round's logits [rounds, B, V, V], from the output of `reader`."""
        tables, variables = cells_BVRC.shape[:2]
        columns = ColumnStatistics.from_scores(cells_BVRC[..., 0].detach())
        flags = cells_BVRC[..., 1].detach().contiguous()
        pairs = cells_BVRC.new_zeros(tables, variables, variables, PAIR_WIDTH)
        round_logits: list[Tensor] = []
        fits = None
        for round_module in self.rounds:
            with torch.no_grad(), torch.autocast(pairs.device.type, enabled=False):
                logits = round_logits[-1] if round_logits else None
                fits = fit_regressions(columns, flags, logits, fits)
                features = compute_cell_features(columns, flags, logits, fits)
            if self.reader.learned_channels:
                features = torch.cat([features, cells_BVRC[..., 2:]], -1)
            pairs, logits = round_module(pairs, features, fits)
            round_logits.append(logits)
        return torch.stack(round_logits)
