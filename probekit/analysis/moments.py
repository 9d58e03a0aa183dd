"""Streamed second moments of two sets of variables, and the linear maps that follow from them."""

from dataclasses import dataclass

import torch
from torch import Tensor

_RELATIVE_TOLERANCE = 1e-10  # for eigenvalues, which are squares of float32 magnitudes
_RANK_TOLERANCE = 1e-6


@dataclass(frozen=True)
class LeaceEraser:
    """Maps x to `x - (x - center) @ encoder @ decoder`, with [width, rank] and [rank, width]."""

    center: Tensor
    encoder: Tensor
    decoder: Tensor

    @property
    def rank(self) -> int:
        return len(self.decoder)

    def __call__(self, inputs: Tensor) -> Tensor:
        values = inputs.to(self.center)
        return (values - (values - self.center) @ self.encoder @ self.decoder).to(inputs)


class Moments:
    """Accumulates the means and covariances of inputs and targets, in float64."""

    def __init__(self) -> None:
        self.count = 0

    def update(self, inputs: Tensor, targets: Tensor) -> None:
        """Add samples: `inputs` [samples, width] and `targets` [samples, targets]."""
        self.width, joint = inputs.shape[1], torch.cat([inputs.double(), targets.double()], 1)
        mean = joint.mean(0)
        scatter = (joint - mean).T @ (joint - mean)
        if self.count:
            delta, weight = mean - self.mean, len(joint) / (self.count + len(joint))
            scatter += self.scatter + self.count * weight * torch.outer(delta, delta)
            mean = self.mean + weight * delta
        self.mean: Tensor = mean
        self.scatter: Tensor = scatter
        self.count += len(joint)

    def _split_covariance(self) -> tuple[Tensor, Tensor]:
        """Return that of the inputs, and that between inputs and targets."""
        rows = self.scatter[: self.width] / self.count
        return rows[:, : self.width], rows[:, self.width :]

    def fit_eraser(self) -> LeaceEraser:
        """Return LEACE (Belrose et al., 2023): the least change that leaves the inputs
        uncorrelated with the targets, so that no linear predictor beats a constant."""
        covariance, cross_covariance = self._split_covariance()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        is_kept = eigenvalues > _RELATIVE_TOLERANCE * eigenvalues[-1]
        scales, basis = eigenvalues[is_kept].sqrt(), eigenvectors[:, is_kept]
        left, singular_values, _ = torch.linalg.svd((basis / scales).T @ cross_covariance, False)
        concept = left[:, singular_values > _RANK_TOLERANCE * singular_values[:1].sum()]
        center = self.mean[: self.width]
        return LeaceEraser(center, basis / scales @ concept, (basis * scales @ concept).T)

    def fit_ridge(self, penalty: float) -> tuple[Tensor, Tensor]:
        """Return weights [width, targets] and a bias. `penalty` is per mean input variance."""
        covariance, cross_covariance = self._split_covariance()
        ridge = penalty * covariance.diagonal().mean() + 1e-12
        weights = torch.linalg.solve(
            covariance + ridge * torch.eye(self.width).to(covariance), cross_covariance
        )
        return weights, self.mean[self.width :] - self.mean[: self.width] @ weights
