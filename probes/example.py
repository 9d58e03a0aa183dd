"""A probe of your own. Train it from the repository's root with

probekit probe --layer 3 --probe probes.example:MomentProbe --steps 300
"""

from torch import Tensor, einsum, nn

from probekit import Activations, Probe, ProbeSetup

CHANNELS = 32


class MomentProbe(Probe):
    """Edges from the sizes of learned cross-moments between two columns."""

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__(setup)  # sets self.layers to the one that --layer names
        self.as_cause = nn.Linear(setup.width, CHANNELS)
        self.as_effect = nn.Linear(setup.width, CHANNELS)
        self.to_logit = nn.Linear(CHANNELS, 1)

    def forward(self, activations: Activations) -> Tensor:
        cells = activations[self.layers[0]]  # [tables, rows, variables, width]
        cells = cells - cells.mean(1, keepdim=True)
        moments = einsum("bric,brjc->bijc", self.as_cause(cells), self.as_effect(cells))
        return self.to_logit((moments / cells.shape[1]).abs()).squeeze(-1)
