"""A fixed change of basis that makes activations easy to learn from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_RIDGE = 1e-2  # of the mean variance: directions far weaker than this are not amplified further


class Whitening(nn.Module):
    """`(cells - mean) @ basis` has about unit covariance over the calibration tables.

    It is affine and invertible, so a probe can express no more and no less with it. It keeps the
    scale of a layer from deciding how fast a probe learns there.
    """

    mean: Tensor
    basis: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("basis", torch.eye(width))

    def fit(self, batches: Sequence[Tensor]) -> None:
        cells = torch.cat([batch.flatten(0, -2) for batch in batches]).double()
        if len(cells) < 2:
            return
        variances, axes = torch.linalg.eigh(torch.cov(cells.T))
        variances = variances.clamp_min(0) + _RIDGE * variances.mean() + 1e-12
        self.mean.copy_(cells.mean(0))
        self.basis.copy_(axes * variances.rsqrt() @ axes.T)
