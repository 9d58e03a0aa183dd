"""The linear probe."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from probekit.probes.base import Activations, Probe, ProbeSetup
from probekit.probes.head import PRIOR_LOGIT
from probekit.probes.whitening import Whitening


class LinearProbe(Probe):
    """logit(i, j) = the mean over rows of hᵢᵀW hⱼ + a·hᵢ + b·hⱼ + c.

    Cells are paired within a row and then averaged. Averaging first would discard how two
    columns vary together, which is nearly all of the signal.
    """

    is_pure = True

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__(setup)
        self.whitening = Whitening(setup.width)
        self.whitens = setup.options.whiten
        self.pairing = nn.Parameter(torch.zeros(setup.width, setup.width))
        self.as_cause_and_effect = nn.Parameter(torch.zeros(setup.width, 2))
        self.bias = nn.Parameter(torch.tensor(PRIOR_LOGIT))

    def calibrate(self, sample: Sequence[Activations]) -> None:
        if self.whitens:
            self.whitening.fit([activations[self.layers[0]] for activations in sample])

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [self.pairing]

    def forward(self, activations: Activations) -> Tensor:
        cells_BVRW = (
            activations[self.layers[0]].transpose(1, 2) - self.whitening.mean
        ).contiguous()
        # Folding the whitening into the weights spares one product with the cells.
        basis = self.whitening.basis
        paired = (cells_BVRW @ (basis @ self.pairing @ basis.T)).flatten(2)
        pairs = paired @ cells_BVRW.flatten(2).mT / cells_BVRW.shape[2]
        cause, effect = (cells_BVRW.mean(2) @ (basis @ self.as_cause_and_effect)).unbind(-1)
        return pairs + cause[:, :, None] + effect[:, None, :] + self.bias
