"""Calibrate, validate and test runs that share their tables and encoder passes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch

from probekit.activations.batches import EncodedBatch, collate_examples, encode_batches
from probekit.activations.keys import format_key, sort_keys
from probekit.activations.source import Source
from probekit.data.batch import select_tables
from probekit.data.tables import Floats, Split, Table
from probekit.distributed import DistributedContext
from probekit.errors import ProbekitError
from probekit.probes.base import Activations
from probekit.progress import SILENT, Reporter
from probekit.training.base_run import BaseRun
from probekit.training.predict import predict
from probekit.training.target_objective import fit_output_scaling

_CALIBRATION_TABLE_COUNT = 32
_TABLES_PER_CHUNK = {"cpu": 20, "cuda": 100}  # when scoring a split

type _Chunk = tuple[list[Table], list[EncodedBatch]]


class RunGroup[Run: BaseRun](ABC):
    """The runs must agree in steps, batch size, reuse and number of validations."""

    def __init__(
        self,
        source: Source,
        runs: Sequence[Run],
        device: torch.device,
        context: DistributedContext,
        reporter: Reporter,
    ) -> None:
        self.source, self.runs, self.device, self.context = source, runs, device, context
        self.reporter = reporter if context.is_main_process else SILENT
        self.config = runs[0].job.recipe
        self.layers = sort_keys(run.job.get_key(n) for run in runs for n in run.probe.layers)
        self.targets: dict[str, Any] = {
            # A graph's objective masks the diagonal itself, and needs no NaN there.
            run.job.target_key: run.target.compute
            if run.job.target_info.is_graph
            else run.target.evaluate
            for run in runs
        }
        self.encoder = source.encoder(device) if source.prior else None
        self._validation_chunks: list[_Chunk] = []

    @abstractmethod
    def train(self, workers: int) -> None:
        """Train from the stored steps to the end, then score the test split."""

    @abstractmethod
    def count_tables(self, step_count: int) -> tuple[int, int]:
        """Return the numbers of distinct cached and streamed tables in the first steps."""

    def estimate_buffer_bytes(self) -> float:
        """Return the size of the activations that wait for their next use."""
        return 0

    def _get_calibration_indices(self) -> range:
        count = _CALIBRATION_TABLE_COUNT
        return range(count if self.source.prior else min(count, self.source.counts.train))

    def fit_scalings(self) -> None:
        """Evaluate each target on the first training tables, and set the runs' output scalings.

        Raises:
            ProbekitError: If a target is invalid, or undefined on all of those tables.
        """
        if not (runs := [run for run in self.runs if not run.job.target_info.is_graph]):
            return
        tables = [self.source.load("train", i, ()).table for i in self._get_calibration_indices()]
        scalings = {}
        for key, target in {run.job.target_key: run.target for run in runs}.items():
            truths = [target.evaluate(table) for table in tables]
            if all(np.isnan(truth).all() for truth in truths):
                raise ProbekitError(
                    f"The target {target.name} is undefined on the first {len(tables)} training "
                    "tables. Choose another `target` or other tables."
                )
            scalings[key] = fit_output_scaling(truths, target.info)
        for run in runs:
            run.set_scaling(scalings[run.job.target_key])

    def _encode(self, split: Split, indices: Iterable[int]) -> _Chunk:
        examples = [self.source.load(split, index, self.layers) for index in indices]
        loaded = collate_examples(examples, self.source.provenance.label)
        batches = encode_batches(
            loaded, self.layers, self.encoder, self.device, edits=self.source.edits
        )
        return [example.table for example in examples], batches

    @torch.no_grad()
    def _calibrate(self, runs: Sequence[Run]) -> None:
        if not runs:
            return
        tables, batches = self._encode("train", self._get_calibration_indices())
        by_index = {
            index: select_tables(batch.tokens, slice(offset, offset + 1))
            for batch in batches
            for offset, index in enumerate(batch.indices)
        }
        for run in runs:
            keys = {layer: run.job.get_key(layer) for layer in run.probe.layers}
            for key in keys.values() if run.target.level != "table" else ():
                if by_index[0][key].shape[2] < tables[0].shape[1]:
                    raise ProbekitError(
                        f"{format_key(key)} has one token per row, so it cannot give a value per "
                        f"{run.target.level}. Choose a `target` per table, or another `layer`."
                    )
            run.probe.calibrate(
                [
                    Activations({n: by_index[i][key] for n, key in keys.items()}, t.shape[1], [t])
                    for i, t in enumerate(tables)
                ]
            )

    def _iterate_chunks(self, split: Split) -> Iterable[_Chunk]:
        """Return this process's part of a split."""
        indices = self.context.shard(range(self.source.counts[split]))
        chunks = (
            self._encode(split, c) for c in batched(indices, _TABLES_PER_CHUNK[self.device.type])
        )
        if split == "val" and self.source.directory is None:  # encode them only once
            self._validation_chunks = self._validation_chunks or list(chunks)
            return self._validation_chunks
        return chunks

    def _predict(self, split: Split, runs: Sequence[Run]) -> tuple[list[Table], list[list[Floats]]]:
        """Return the split's tables, and each run's predictions for them."""
        table_count, world_size = self.source.counts[split], self.context.world_size
        local_rows: list[tuple[object, ...]] = []
        for tables, batches in self._iterate_chunks(split):
            predictions = [predict(r.probe, batches, self.device, r.job, r.scaling) for r in runs]
            local_rows += zip(tables, *predictions, strict=True)
        shards = self.context.all_gather(local_rows)
        rows = [shards[index % world_size][index // world_size] for index in range(table_count)]
        all_tables, *all_predictions = map(list, zip(*rows, strict=True))
        return all_tables, all_predictions

    def _validate(self, runs: Sequence[Run]) -> None:
        tables, all_predictions = self._predict("val", runs)
        for run, predictions in zip(runs, all_predictions, strict=True):
            run.validate(tables, predictions)
            run.probe.train()

    def _test(self) -> None:
        self._validation_chunks = []
        for run in self.runs:
            if self.context.is_main_process:
                run.save()
            run.probe.load_state_dict(run.best_weights)
        tables, all_predictions = self._predict("test", self.runs)
        for run, predictions in zip(self.runs, all_predictions, strict=True):
            if self.context.is_main_process:
                run.finish(tables, predictions, self.count_tables(run.state.step))
