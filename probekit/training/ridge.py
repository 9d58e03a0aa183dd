"""Solve linear probes of continuous targets in closed form, from one pass over the tables."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from probekit.activations.batches import EncodedBatch, LoadedBatch, TargetFunctions, encode_batches
from probekit.activations.keys import Key
from probekit.activations.source import Source
from probekit.data.tables import Split
from probekit.probes.base import Activations
from probekit.probes.pooled_linear import PooledLinearProbe
from probekit.training.base_run import BaseRun
from probekit.training.checkpoint import CheckpointTimer
from probekit.training.dataloader import load_batches
from probekit.training.run_group import RunGroup
from probekit.training.runs import RunConfig

_PENALTIES = tuple(np.logspace(-8, 3, 23))  # per table, on whitened features

type _Step = tuple[Split, Sequence[int]]


class RidgeRun(BaseRun):
    """A weighted ridge regression in which every table has a total weight of 1.

    `moments` is the weighted sum of z zᵀ, where z = (centered features, 1, scaled target).
    """

    probe: PooledLinearProbe

    def __init__(self, config: RunConfig, directory: Path, probe: PooledLinearProbe) -> None:
        super().__init__(config, directory, probe)
        size = probe.readout.in_features + 2
        self.moments = probe.readout.weight.new_zeros(size, size, dtype=torch.float64)
        self._solution: dict[str, float] = {}

    @torch.no_grad()
    def compute_moments(self, batch: EncodedBatch, truth: Tensor) -> Tensor:
        """Return a batch's term of `moments`. `truth` is NaN where it is undefined."""
        tokens = {self.job.layer: batch.tokens[self.job.get_key(self.job.layer)]}
        features = self.probe.compute_features(Activations(tokens, batch.variable_count))
        scaled_BN1 = (
            truth.reshape(len(truth), -1, 1) - self.scaling.offset[0]
        ) / self.scaling.scale
        centered = (features - self.probe.whitening.mean).reshape(*scaled_BN1.shape[:2], -1)
        is_defined = ~scaled_BN1.isnan()
        weights = is_defined / is_defined.sum(1, keepdim=True).clamp_min(1)
        design = torch.cat([centered, torch.ones_like(scaled_BN1), scaled_BN1.nan_to_num()], -1)
        design = (design * weights.sqrt()).flatten(0, 1).double()
        return design.T @ design

    @torch.no_grad()
    def solve(self, validation_moments: Tensor) -> None:
        """Set the probe's weights, with the penalty that has the least validation error."""
        identity = torch.eye(2).to(self.moments)
        basis = torch.block_diag(self.probe.whitening.basis.double(), identity)
        train, validation = (basis.T @ m @ basis for m in (self.moments, validation_moments))
        train = train / train[-2, -2].clamp_min(1e-12)
        means, target_mean = train[:-2, -2], train[-2, -1]
        variances, axes = torch.linalg.eigh(train[:-2, :-2] - means.outer(means))
        projected = axes.T @ (train[:-2, -1] - means * target_mean)
        penalties = train.new_tensor(_PENALTIES)
        slopes = projected / (variances.clamp_min(0) + penalties[:, None]) @ axes.T
        intercepts = (target_mean - slopes @ means)[:, None]
        # The residual is the dot product of z with one of these rows.
        solutions = torch.cat([slopes, intercepts, -torch.ones_like(intercepts)], 1)
        best_index = int((solutions @ validation * solutions).sum(1).argmin())
        solution = solutions[best_index]
        self.probe.readout.weight.copy_(solution[:-2])
        self.probe.readout.bias.copy_(solution[-2])
        train_loss = float(solution @ train @ solution) * self.scaling.scale**2
        self._solution = {"train_loss": train_loss, "penalty": float(_PENALTIES[best_index])}

    def _summarize_training(self) -> dict[str, float]:
        return self._solution

    def _dump_training_state(self) -> dict[str, Any]:
        return {"moments": self.moments}

    def _load_training_state(self, content: dict[str, Any]) -> None:
        self.moments.copy_(content["moments"])


def _load_step(
    source: Source,
    layers: Sequence[Key],
    targets: TargetFunctions,
    steps: Sequence[_Step],
    step: int,
) -> list[LoadedBatch]:
    return source.load_batch(*steps[step], layers, targets)


class RidgeLoop(RunGroup[RidgeRun]):
    """Reads each table of a cache once, or `steps` × `batch_size` / `reuse` tables of a stream."""

    def _count_training_tables(self) -> int:
        if self.source.prior is None:
            return self.source.counts.train
        return max(1, self.config.steps // self.config.reuse) * self.config.batch_size

    def _list_steps(self) -> list[_Step]:
        """Return this process's tables in each batch of the train and val splits."""
        counts: dict[Split, int] = {
            "train": self._count_training_tables(),
            "val": self.source.counts.val,
        }
        return [
            (split, self.context.shard(indices))
            for split, count in counts.items()
            for indices in batched(range(count), self.config.batch_size)
        ]

    def count_tables(self, step_count: int) -> tuple[int, int]:
        total = self._count_training_tables()
        cached_count = min(total, self.source.counts.train)
        return cached_count, total - cached_count

    def _add_moments(
        self, totals: Sequence[Tensor], runs: Sequence[RidgeRun], batches: Sequence[EncodedBatch]
    ) -> None:
        """Add each run's moments of all processes' batches to its element of `totals`."""
        for total, run in zip(totals, runs, strict=True):
            increment = torch.zeros_like(total)
            for batch in batches:
                increment += run.compute_moments(batch, batch.targets[run.job.target_key])
            self.context.all_reduce(increment)
            total += increment

    def train(self, workers: int) -> None:
        runs, source, table_count = self.runs, self.source, self._count_training_tables()
        start_step = min(run.state.step for run in runs)
        self.reporter.note(
            f"Solving {len(runs)} linear probe(s) on {source.provenance.encoder.name} in closed "
            f"form, from {table_count:,} tables."
        )
        last_time, timer = time.monotonic(), CheckpointTimer()
        self._calibrate([run for run in runs if run.state.step == 0])
        steps = self._list_steps()
        validation_moments = [torch.zeros_like(run.moments) for run in runs]
        load = partial(_load_step, source, self.layers, self.targets, steps)
        loaded_steps = load_batches(load, range(start_step, len(steps)), workers)
        for step, loaded in enumerate(loaded_steps, start_step):
            batches = encode_batches(
                loaded, self.layers, self.encoder, self.device, edits=source.edits
            )
            if steps[step][0] == "val":
                self._add_moments(validation_moments, runs, batches)
            else:
                active = [run for run in runs if run.state.step == step]
                self._add_moments([run.moments for run in active], active, batches)
                now = time.monotonic()
                for run in active:
                    run.state.step += 1
                    run.state.seconds += now - last_time
                last_time = now
            self.reporter.advance("Accumulating", step + 1, len(steps))
            for run in runs if self.context.is_main_process and timer.is_due() else ():
                run.save()
        for run, moments in zip(runs, validation_moments, strict=True):
            run.solve(moments)
            run.state.curve = []  # a job that is interrupted in the test has validated before
        self._validate(runs)
        self._test()
