"""One probe that is trained by gradient descent."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from probekit.probes.base import Probe
from probekit.training.base_run import BaseRun
from probekit.training.graph_objective import GraphObjective
from probekit.training.predict import compute_logits
from probekit.training.probe_batch import ProbeBatch
from probekit.training.runs import OutputScaling, ProbeJob, RunConfig
from probekit.training.target_objective import TargetObjective
from probekit.training.trainer import Learner


class ProbeModel(nn.Module):
    """Maps a step's batch to one job's logits."""

    def __init__(self, probe: Probe, job: ProbeJob) -> None:
        super().__init__()
        self.probe, self.job, self.target = probe, job, job.target_info

    def forward(self, batch: ProbeBatch) -> Tensor:
        activations = batch.get_activations(self.job, self.probe.layers)
        return compute_logits(self.probe, activations, self.target)


class ProbeRun(BaseRun):
    """`compute` is the number format of the training steps. Call `read_metrics` before `save`."""

    def __init__(self, config: RunConfig, directory: Path, probe: Probe, compute: str) -> None:
        super().__init__(config, directory, probe)
        job, recipe = self.job, self.job.recipe
        self.objective = GraphObjective(job) if job.target_info.is_graph else TargetObjective(job)
        self.learner = Learner(
            f"The probe {job.probe}",
            ProbeModel(probe, job),
            self.objective,
            probe.hidden_matrices() if recipe.optimiser == "muon" else [],
            **recipe.model_dump(
                include={"steps", "learning_rate", "weight_decay", "schedule", "seed"}
            ),
            compute=compute,
            is_pure=probe.is_pure,
        )

    @property
    def is_finished(self) -> bool:
        # A stream cannot be overfitted, and most of the gain comes late, as the rate decays.
        max_stale_count = (self.config.train_tables and self.job.recipe.patience) or math.inf
        is_stale = self.state.stale_validations >= max_stale_count
        return is_stale or self.learner.step >= self.job.recipe.steps

    def set_scaling(self, scaling: OutputScaling) -> None:
        super().set_scaling(scaling)
        if isinstance(self.objective, TargetObjective):
            self.objective.set_scaling(scaling)

    def read_metrics(self, is_first_use: Callable[[int], bool]) -> None:
        """Bring `state` up to the learner's step. The host waits for the device."""
        state = self.state
        # An initial run may have seen the same tables, which would make the code too short.
        has_code_length = (
            isinstance(self.objective, GraphObjective) and not self.job.initial_weights
        )
        for row in self.learner.read_metrics():
            state.recent.append(row[:2])
            if has_code_length and is_first_use(state.step):
                state.nats += row[2]
                state.pairs += row[3]
            state.step += 1

    def _summarize_training(self) -> dict[str, float]:
        means = np.mean(self.state.recent, 0).tolist()
        if isinstance(self.objective, TargetObjective):
            return {"train_loss": means[0] * self.scaling.scale**2}
        multipliers = {"lambda": self.objective.lam.item(), "mu": self.objective.mu.item()}
        return {"train_loss": means[0], "spectral_radius": means[1]} | multipliers

    def _dump_training_state(self) -> dict[str, Any]:
        state = self.learner.state_dict()
        if isinstance(self.objective, GraphObjective):
            state["lagrangian"] = self.objective.dump_state()
        return state

    def _load_training_state(self, content: dict[str, Any]) -> None:
        if isinstance(self.objective, GraphObjective):
            self.objective.load_state(content["lagrangian"])
        self.learner.load_state_dict(content, self.state.step)
