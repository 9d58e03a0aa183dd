"""Decode each input variable's causal role from its tokens, with a positive control.

Axes: R rows, T tokens with the target's last, V input variables, W width, F features.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from probekit.analysis.roles import ROLES, RoleTask
from probekit.data.tables import Floats
from probekit.metrics.scores import compute_ranking_metrics

_RIDGE_PENALTY = 0.1  # per sample, on standardized features
_PLANTED_AMPLITUDE = 0.5  # in standard deviations of each channel over rows


def _standardize_rows(values: Tensor) -> Tensor:
    centered = values - values.mean(0)
    return centered / centered.square().mean(0).sqrt().clamp(min=1e-6)


def compute_token_features(cells_RTW: Tensor) -> Floats:
    """Return [V, 3 W]: each channel's correlation with the target's token over rows, the
    magnitude of that, and the channel's mean. The mean alone loses all dependence across rows."""
    cells_RTW = cells_RTW.double()
    z_scores = _standardize_rows(cells_RTW)
    correlations_VW = (z_scores[:, :-1] * z_scores[:, -1:]).mean(0)
    features = [correlations_VW, correlations_VW.abs(), cells_RTW[:, :-1].mean(0)]
    return torch.cat(features, 1).cpu().numpy()


def compute_dependence_features(task: RoleTask) -> Floats:
    """Return [V, 4]: the absolute Pearson and Spearman correlations with the target, and their
    squares, in the task's training rows. They need no model."""
    table = pd.DataFrame(task.values[: len(task.values) - len(task.test_labels)])
    correlations = [
        table.corr(method).iloc[:-1, -1].fillna(0) for method in ("pearson", "spearman")
    ]
    magnitudes = np.abs(np.column_stack(correlations))
    return np.hstack([magnitudes, magnitudes**2])


def plant_roles(cells_RTW: Tensor, roles: NDArray[np.str_]) -> Tensor:
    """Return the cells with a known role code added, which leaves every token's mean unchanged.

    Each input token gains the target token's variation over rows, with a sign per channel that
    depends only on its role.
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(ROLES), cells_RTW.shape[-1]))
    signs_VW = torch.from_numpy(signs[[ROLES.index(role) for role in roles]]).to(cells_RTW)
    inputs_RVW, target_R1W = cells_RTW[:, :-1], cells_RTW[:, -1:]
    code_RVW = _PLANTED_AMPLITUDE * inputs_RVW.std(0) * signs_VW * _standardize_rows(target_R1W)
    return torch.cat([inputs_RVW + code_RVW, target_R1W], 1)


@dataclass(frozen=True)
class RoleReadout:
    """A ridge regression [F, roles] from a variable's features to its one-hot role."""

    weights: Floats

    @classmethod
    def fit(cls, features: Sequence[Floats], roles: Sequence[NDArray[np.str_]]) -> RoleReadout:
        """Fit on the features [V, F] and the roles [V] of each training task."""
        inputs, one_hot = np.concatenate(features), np.concatenate(roles)[:, None] == ROLES
        scale = inputs.std(0).clip(1e-6)
        z_scores = (inputs - inputs.mean(0)) / scale
        gram = z_scores.T @ z_scores + _RIDGE_PENALTY * len(inputs) * np.eye(len(scale))
        return cls(np.linalg.solve(gram, z_scores.T @ one_hot) / scale[:, None])

    def score(self, features_VF: Floats, roles: NDArray[np.str_]) -> dict[str, float]:
        """Return the AUROC, over one task's variables, of each role that occurs in it."""
        logits = features_VF @ self.weights
        return {
            role: compute_ranking_metrics(logits[:, index], roles == role)["auroc"]
            for index, role in enumerate(ROLES)
            if role in roles
        }
