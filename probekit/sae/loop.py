"""The training loop of autoencoders. Those that train together share every encoder pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from probekit.activations.batches import EncodedBatch, collate_examples, encode_batches
from probekit.activations.keys import Key, normalize_key, sort_keys
from probekit.activations.source import Source
from probekit.data.batch import move_to_device
from probekit.data.tables import Split, Table
from probekit.devices import fork_rng, require_memory
from probekit.distributed import DistributedContext
from probekit.io.writers import format_csv
from probekit.progress import Reporter
from probekit.sae.evaluation import FeatureScorer
from probekit.sae.model import SAEModel, SAEObjective, SparseAutoencoder
from probekit.sae.quantities import compute_quantities
from probekit.sae.records import FEATURES_FILE, SAEConfig, SAEResult
from probekit.sae.splicing import measure_splice
from probekit.storage import write_text
from probekit.training.checkpoint import (
    STATE_FILE,
    CheckpointTimer,
    load_state,
    save_state,
    write_weights,
)
from probekit.training.runs import CURVE_FILE, TrainingConfig
from probekit.training.sampler import BatchSampler
from probekit.training.trainer import Learner, Trainer, require_parameter_memory

_CURVE_POINT_COUNT = 50
_CALIBRATION_BATCH_COUNT = 4
_TABLES_PER_CHUNK = 8
_SPLICE_TABLE_COUNT = 50


class SAERun:
    """One autoencoder in training. `log_point` receives each new point of the curve."""

    def __init__(self, config: SAEConfig, directory: Path, device: torch.device) -> None:
        self.config, self.directory, training = config, directory, config.training
        self.key, shape = (
            normalize_key(config.hook_point),
            (config.width, config.dictionary_size, config.k),
        )
        require_parameter_memory(
            lambda: SparseAutoencoder(*shape), device, "Lower `dictionary_size`."
        )
        with fork_rng(training.seed):
            self.autoencoder = SparseAutoencoder(*shape).to(device)
        cell_count = training.batch_size * training.cells_per_table
        self.objective = SAEObjective(config.dictionary_size, config.width, cell_count)
        self.learner = Learner(
            f"The autoencoder of {config.hook_point}",
            SAEModel(self.autoencoder, self.key),
            self.objective,
            [],
            steps=training.steps,
            learning_rate=training.learning_rate,
            weight_decay=0,
            schedule="trapezoid",
        )
        self.curve: list[dict[str, float]] = []
        self.recent_losses: list[float] = []
        self.log_point: Callable[[Mapping[str, float]], None] | None = None

    def read_losses(self) -> None:
        """The host waits for the device."""
        self.recent_losses += [row[0] for row in self.learner.read_metrics()]

    def add_curve_point(self) -> None:
        self.read_losses()
        point = {"step": self.learner.step, "train_loss": float(np.mean(self.recent_losses))}
        self.curve.append(point)
        self.recent_losses = []
        if self.log_point:
            self.log_point(point)

    def save(self) -> None:
        self.read_losses()
        content = {
            "weights": self.autoencoder.state_dict(),
            "objective": self.objective.state_dict(),
            "step": self.learner.step,
            "curve": self.curve,
            "recent_losses": self.recent_losses,
        }
        save_state(self.directory, content | self.learner.state_dict())

    def resume(self) -> None:
        if content := load_state(self.directory):
            self.autoencoder.load_state_dict(content["weights"])
            self.objective.load_state_dict(content["objective"])
            self.curve, self.recent_losses = content["curve"], content["recent_losses"]
            self.learner.load_state_dict(content, content["step"])


class SAELoop:
    """Trains and scores runs that have the same `SAETraining`."""

    def __init__(
        self, source: Source, runs: Sequence[SAERun], device: torch.device, reporter: Reporter
    ) -> None:
        self.source, self.runs, self.device, self.reporter = source, runs, device, reporter
        self.training, self.keys = runs[0].config.training, sort_keys(run.key for run in runs)
        self.encoder = source.encoder(device)
        config = TrainingConfig(
            **self.training.model_dump(include={"steps", "batch_size", "reuse"})
        )
        self.sampler = BatchSampler(source, self.keys, {}, config, DistributedContext())
        hint = "Lower `batch_size` or `reuse`, or use fewer hook points."
        require_memory(self.sampler.estimate_buffer_bytes(), device, "The batches", hint)

    def _sample_cells(self, batches: Sequence[EncodedBatch], step: int) -> dict[Key, Tensor]:
        """Return [B, cells_per_table, W] by hook point, sampled from the variables' tokens."""
        rng = np.random.default_rng([self.training.seed, step])
        shape = (2, self.training.batch_size, self.training.cells_per_table)
        fractions = rng.random(shape)
        parts: dict[Key, list[Tensor]] = {key: [] for key in self.keys}
        for batch in batches:
            for key, tokens in batch.tokens.items():
                sizes = np.reshape(
                    [tokens.shape[1], min(tokens.shape[2], batch.variable_count)], (2, 1, 1)
                )
                indices = torch.from_numpy((fractions[:, batch.indices] * sizes).astype(np.int64))
                rows, columns = move_to_device(indices, self.device)
                tables = torch.arange(len(tokens), device=self.device)[:, None]
                parts[key].append(tokens[tables, rows, columns])
        return {key: torch.cat(cells) for key, cells in parts.items()}

    def _calibrate(self, runs: Sequence[SAERun]) -> None:
        samples = []
        for index in range(_CALIBRATION_BATCH_COUNT if runs else 0):
            batches = encode_batches(
                self.sampler.load(index),
                self.keys,
                self.encoder,
                self.device,
                edits=self.source.edits,
            )
            samples.append(self._sample_cells(batches, index))
        for run in runs:
            run.autoencoder.calibrate(torch.cat([s[run.key] for s in samples]).flatten(0, 1))

    def train(self, workers: int) -> None:
        """Train from the stored steps to the end, then score and write the results."""
        runs, step_count, timer = self.runs, self.training.steps, CheckpointTimer()
        start_step = min(run.learner.step for run in runs)
        self.reporter.note(
            f"Training {len(runs)} autoencoder(s) on {self.source.provenance.describe_encoder()} "
            f"for {step_count:,} steps" + (f", from step {start_step:,}." if start_step else ".")
        )
        self._calibrate([run for run in runs if run.learner.step == 0])
        trainer = Trainer([run.learner for run in runs], DistributedContext())
        interval = min(max(1, step_count // _CURVE_POINT_COUNT), 500)
        steps = self.sampler.iterate_steps(start_step, self.encoder, self.device, workers)
        for step, batches in enumerate(steps, start_step):
            active = [run for run in runs if run.learner.step == step]
            trainer.step([self._sample_cells(batches, step)], [run.learner for run in active])
            is_last = step + 1 == step_count
            for run in active if is_last or (step + 1) % interval == 0 else ():
                run.add_curve_point()
            self.reporter.advance("Training", step + 1, step_count)
            for run in runs if is_last or timer.is_due() else ():
                run.save()
        self._finish()

    def _iterate_tables(self, split: Split) -> Iterator[tuple[Table, dict[Key, Tensor]]]:
        """Yield each table, with its variables' tokens [R, V, W] by hook point."""
        source, table_count = self.source, self.source.counts[split]
        for indices in batched(range(table_count), _TABLES_PER_CHUNK):
            examples = [source.load(split, index, self.keys) for index in indices]
            loaded = collate_examples(examples, source.provenance.label)
            for batch in encode_batches(
                loaded, self.keys, self.encoder, self.device, edits=source.edits
            ):
                for offset, index in enumerate(batch.indices):
                    tokens = {
                        k: t[offset, :, : batch.variable_count] for k, t in batch.tokens.items()
                    }
                    yield examples[index].table, tokens
            self.reporter.advance(f"Scoring {split}", indices[-1] + 1, table_count)

    def _finish(self) -> None:
        scorers, source = [FeatureScorer(run.autoencoder) for run in self.runs], self.source
        splits: tuple[Split, ...] = ("val", "test")
        for split in splits:
            for table, tokens in self._iterate_tables(split):
                quantities = torch.from_numpy(compute_quantities(table)).float().to(self.device)
                for run, scorer in zip(self.runs, scorers, strict=True):
                    cells = tokens[run.key]
                    is_row_token = cells.shape[1] < table.shape[1]
                    values = quantities.nanmean(1, keepdim=True) if is_row_token else quantities
                    scorer.add_table(split, cells.flatten(0, 1), values.flatten(0, 1))
        indices = range(min(source.counts.test, _SPLICE_TABLE_COUNT))
        tables = [source.load("test", index, ()).table for index in indices]
        for run, scorer in zip(self.runs, scorers, strict=True):
            write_text(run.directory / CURVE_FILE, format_csv(run.curve))
            write_text(run.directory / FEATURES_FILE, format_csv(scorer.make_feature_table()))
            metadata = {"encoder": source.provenance.encoder.name}
            SAEResult(
                explained_variance=scorer.estimate_explained_variance(),
                dead_fraction=scorer.get_dead_fraction(),
                splice=measure_splice(
                    self.encoder, source.edits, run.autoencoder, run.config.hook_point, tables
                ),
                matches=scorer.find_matches(),
                weights_digest=write_weights(run.directory, run.autoencoder.state_dict(), metadata),
            ).write(run.directory)
            (run.directory / STATE_FILE).unlink(missing_ok=True)
