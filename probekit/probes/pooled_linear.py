"""The linear probe for targets other than graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from probekit.probes.base import Activations, Probe, ProbeSetup
from probekit.probes.whitening import Whitening


class PooledLinearProbe(Probe):
    """An affine map of a cell's token, or of the mean token of a variable or a table.

    A pair's features are both variables' mean tokens, and the mean over rows of the outer product
    of their tokens' leading `pair_components` principal components.
    """

    is_pure = True
    components: Tensor

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__(setup)
        self.level, feature_count = setup.target.level, setup.width
        if self.level == "pair":
            component_count = min(setup.width, setup.options.pair_components)
            self.token_whitening = Whitening(setup.width)
            self.register_buffer("components", torch.eye(setup.width, component_count))
            feature_count = component_count**2 + 2 * setup.width
        self.whitening = Whitening(feature_count)
        self.readout = nn.Linear(feature_count, setup.target.output_count)
        for parameter in self.readout.parameters():
            nn.init.zeros_(parameter)

    def compute_features(self, activations: Activations) -> Tensor:
        """Return [B, ..., features], with the axes of the target's level in between."""
        cells_BRVW = activations[self.layers[0]]
        if self.level != "pair":
            axes = {"table": (1, 2), "variable": (1,), "cell": ()}[self.level]
            return cells_BRVW.mean(axes) if axes else cells_BRVW
        centered, basis = cells_BRVW - self.token_whitening.mean, self.token_whitening.basis
        projected = centered @ (basis @ self.components)
        products = torch.einsum("brik,brjl->bijkl", projected, projected).flatten(3)
        means_BVW = centered.mean(1) @ basis
        means = torch.broadcast_tensors(means_BVW[:, :, None], means_BVW[:, None])
        return torch.cat([products / cells_BRVW.shape[1], *means], -1)

    def calibrate(self, sample: Sequence[Activations]) -> None:
        if self.level == "pair":
            self.token_whitening.fit([activations[self.layers[0]] for activations in sample])
            # The smallest eigenvalues of the whitening basis belong to the largest variances.
            axes = torch.linalg.eigh(self.token_whitening.basis).eigenvectors
            self.components.copy_(axes[:, : self.components.shape[1]])
        self.whitening.fit([self.compute_features(activations) for activations in sample])

    def hidden_matrices(self) -> list[nn.Parameter]:
        return []

    def forward(self, activations: Activations) -> Tensor:
        # Features differ little between tables, so a reduced format would round the signal away.
        with torch.autocast(self.readout.weight.device.type, enabled=False):
            centered = self.compute_features(activations) - self.whitening.mean
            weights = self.whitening.basis @ self.readout.weight.T
            return (centered @ weights + self.readout.bias).squeeze(-1)
