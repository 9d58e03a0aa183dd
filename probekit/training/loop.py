"""The training loop of probes. Probes that train together share every encoder pass."""

import time
from collections.abc import Iterable, Iterator
from functools import cached_property

from probekit.activations.batches import EncodedBatch
from probekit.compilation import should_compile
from probekit.data.batch import select_tables
from probekit.devices import get_memory_budget
from probekit.metrics.target_scores import METRIC_TITLES
from probekit.training.checkpoint import CheckpointTimer
from probekit.training.probe_batch import ProbeBatch
from probekit.training.probe_run import ProbeRun
from probekit.training.run_group import RunGroup
from probekit.training.sampler import BatchSampler
from probekit.training.trainer import Trainer

_LAYER_COPIES = 16  # a bound on the copies of its input that a probe's forward pass keeps


class TrainingLoop(RunGroup[ProbeRun]):
    """Trains runs by gradient descent."""

    @cached_property
    def sampler(self) -> BatchSampler:
        return BatchSampler(self.source, self.layers, self.targets, self.config, self.context)

    def count_tables(self, step_count: int) -> tuple[int, int]:
        return self.sampler.count_tables(step_count)

    def estimate_buffer_bytes(self) -> float:
        return self.sampler.estimate_buffer_bytes()

    def train(self, workers: int) -> None:
        step_count, runs = self.config.steps, self.runs
        start_step = min((r.learner.step for r in runs if not r.is_finished), default=step_count)
        self.reporter.note(
            f"Training {len(runs)} probe(s) on {self.source.provenance.encoder.name} for "
            f"{step_count:,} steps" + (f", from step {start_step:,}." if start_step else ".")
        )
        last_time, timer = time.monotonic(), CheckpointTimer()
        self._calibrate([run for run in runs if not (run.learner.step or run.job.initial_weights)])
        encoder = self.encoder
        table_count = (step_count - start_step) * self.config.batch_size * len(runs)
        if should_compile(self.device, table_count):
            encoder = encoder and encoder.configure(encoder.precision, is_compiled=True)
            for run in runs:
                run.probe.is_compiled = True
        trainer = Trainer([run.learner for run in runs], self.context)
        validation_interval = max(1, step_count // self.config.validations)

        steps = self.sampler.iterate_steps(start_step, encoder, self.device, workers)
        for step, encoded in enumerate(steps, start_step):
            active = [run for run in runs if run.learner.step == step and not run.is_finished]
            trainer.step(list(self._make_batches(encoded, step)), [run.learner for run in active])

            should_validate = (step + 1) % validation_interval == 0 or step + 1 == step_count
            should_save = self.context.is_main_process and timer.is_due()
            if should_validate or should_save or self.device.type == "cpu":
                for run in runs:
                    run.read_metrics(self.sampler.is_first_use)
            now = time.monotonic()
            for run in active:
                run.state.seconds += now - last_time
            last_time = now
            if should_validate:
                self._validate(active)
            self.reporter.advance("Training", step + 1, step_count, self._describe_best())
            for run in runs if should_save else ():
                run.save()
            if all(run.is_finished for run in runs):
                break
        self._test()

    def _describe_best(self) -> str:
        """Return the best validation score among the runs that have the first run's metric."""
        metric = self.runs[0].metric
        scores = [score for run in self.runs if (score := run.state.best.get(f"val_{metric}"))]
        return f"val {METRIC_TITLES[metric]} {max(scores):.3f}" if scores else ""

    def _make_batches(self, encoded: Iterable[EncodedBatch], step: int) -> Iterator[ProbeBatch]:
        """Add the step's augmentations, and split a batch that exceeds the memory budget."""
        configs = [run.job.recipe for run in self.runs]
        for each in encoded:
            batch = ProbeBatch.from_encoded(each, configs, step, self.sampler.slots)
            table_bytes = _LAYER_COPIES * max(tokens[0].nbytes for tokens in batch.tokens.values())
            size = max(1, int(get_memory_budget(self.device) // table_bytes))
            for start in range(0, len(each.indices), size):
                yield select_tables(batch, slice(start, start + size))
