"""The squared error or cross-entropy of a target other than a graph."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from probekit.data.probe_target import TargetInfo
from probekit.data.tables import Floats
from probekit.training.objective import Objective
from probekit.training.probe_batch import ProbeBatch
from probekit.training.runs import OutputScaling, ProbeJob

_CLASS_SMOOTHING = 0.01  # the frequency that is added to each class


def fit_output_scaling(truths: Sequence[Floats], target: TargetInfo) -> OutputScaling:
    """Return the scaling under which an output of zero is the best constant prediction.

    `truths` are results of `Target.evaluate`, with at least one defined entry.
    """
    values = np.concatenate([truth[~np.isnan(truth)] for truth in truths])
    if target.kind == "continuous":
        return OutputScaling(offset=(values.mean(),), scale=values.std() or 1)
    counts = np.bincount(values.astype(int), minlength=len(target.classes))
    logits = np.log(counts / len(values) + _CLASS_SMOOTHING)
    return OutputScaling(offset=tuple(np.diff(logits) if target.output_count == 1 else logits))


class TargetObjective(Objective):
    """Each table's mean loss over its defined entries. Squared errors are in units of `scale`."""

    offset: Tensor
    scale: Tensor

    def __init__(self, job: ProbeJob) -> None:
        super().__init__()
        self.job, self.target = job, job.target_info
        self.register_buffer("offset", torch.zeros(self.target.output_count))
        self.register_buffer("scale", torch.ones(()))

    def _compute_entry_losses(self, outputs: Tensor, truth: Tensor) -> Tensor:
        if self.target.kind == "continuous":
            return (outputs - (truth - self.offset[0]) / self.scale).square()
        if self.target.output_count == 1:
            return binary_cross_entropy_with_logits(
                outputs + self.offset[0], truth, reduction="none"
            )
        log_probabilities = (outputs + self.offset).log_softmax(-1)
        return -log_probabilities.gather(-1, truth.long()[..., None])[..., 0]

    def compute_loss(self, outputs: Tensor, batch: ProbeBatch) -> tuple[Tensor, Tensor]:
        truth = batch.get_truth(self.job)
        is_defined = ~truth.isnan().reshape(len(truth), -1)
        weights = is_defined / is_defined.sum(1, keepdim=True).clamp_min(1)
        has_intermediate = outputs.ndim > truth.ndim + (self.target.output_count > 1)
        *intermediate_losses, loss = (
            weights.flatten() @ self._compute_entry_losses(each, truth.nan_to_num()).flatten()
            for each in (outputs.unbind() if has_intermediate else [outputs])
        )
        total = loss + sum(intermediate_losses) / max(1, len(intermediate_losses))
        batch_size = self.job.recipe.batch_size
        return total / batch_size, loss[None] / batch_size

    def set_scaling(self, scaling: OutputScaling) -> None:
        self.offset.copy_(torch.tensor(scaling.offset))
        self.scale.fill_(scaling.scale)
