"""The tables that each step of a probe's training uses. They are a pure function of the step."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from probekit.activations.batches import (
    EncodedBatch,
    LoadedBatch,
    TargetFunctions,
    encode_batches,
)
from probekit.activations.keys import Key
from probekit.activations.source import Source
from probekit.distributed import DistributedContext
from probekit.models.base import Encoder
from probekit.training.dataloader import load_batches
from probekit.training.runs import TrainingConfig

_TABLES_BETWEEN_USES = 64  # this many stay in memory for each further use


class BatchSampler:
    """Iterates over the source's batches, and uses each `reuse` times, some steps apart.

    On a CPU, encoding a table costs more than a probe's step on it, so reuse speeds up learning.
    """

    def __init__(
        self,
        source: Source,
        layers: Sequence[Key],
        targets: TargetFunctions,
        config: TrainingConfig,
        context: DistributedContext,
    ) -> None:
        self.source, self.layers, self.targets, self.config = source, layers, targets, config
        self.slots = context.shard(range(config.batch_size))
        self.is_infinite = source.prior is not None
        self.reuse = config.reuse if self.is_infinite else 1
        self.lag = max(1, _TABLES_BETWEEN_USES // config.batch_size)

    def get_batch_index(self, step: int) -> int:
        oldest_index, phase = divmod(step, self.reuse)
        return oldest_index + phase * self.lag

    def is_first_use(self, step: int) -> bool:
        """Return whether no earlier step has used any of this step's tables."""
        if not self.is_infinite:
            return (step + 1) * self.config.batch_size <= self.source.counts.train
        oldest_index, phase = divmod(step, self.reuse)
        return oldest_index < self.lag or phase == self.reuse - 1

    def count_tables(self, step_count: int) -> tuple[int, int]:
        """Return the numbers of distinct cached and streamed tables in the first steps."""
        size, stored_count = self.config.batch_size, self.source.counts.train
        cached = total = end = 0
        for phase in range(self.reuse):  # each phase covers a range of consecutive batches
            first = phase * self.lag
            start, stop = max(first, end), first + len(range(phase, step_count, self.reuse))
            total += max(0, stop - start) * size
            cached += max(0, min(stop * size, stored_count) - start * size)
            end = max(end, stop)
        return cached, total - cached if self.is_infinite else 0

    def estimate_buffer_bytes(self) -> float:
        """Return the size of the float32 activations that wait for their next use."""
        if (prior := self.source.prior) is None:
            return 0
        shapes = np.array([prior.shape("train", n * prior.block) for n in range(8)])
        cell_bytes = 4 * sum(map(self.source.get_width, self.layers))
        table_count = len(self.slots) * (1 + (self.reuse - 1) * self.lag)
        return float((shapes[:, 0] * (shapes[:, 1] + 1)).mean() * cell_bytes * table_count)

    def load(self, batch_index: int) -> list[LoadedBatch]:
        indices = [batch_index * self.config.batch_size + slot for slot in self.slots]
        if not self.is_infinite:
            indices = [index % self.source.counts.train for index in indices]
        return self.source.load_batch("train", indices, self.layers, self.targets)

    def _iterate_first_uses(self, start_step: int) -> Iterator[int]:
        buffered: set[int] = set()
        for step in range(start_step, self.config.steps):
            if (index := self.get_batch_index(step)) not in buffered:
                buffered.add(index)
                yield index
            if step % self.reuse == 0:  # its last use
                buffered.remove(index)

    def iterate_steps(
        self, start_step: int, encoder: Encoder | None, device: torch.device, workers: int
    ) -> Iterator[list[EncodedBatch]]:
        """Yield this process's batches, one per table shape, for each step from `start_step` on."""
        loaded = load_batches(self.load, self._iterate_first_uses(start_step), workers)
        buffer: dict[int, list[EncodedBatch]] = {}
        for step in range(start_step, self.config.steps):
            if (index := self.get_batch_index(step)) not in buffer:
                validate = device.type == "cpu"
                buffer[index] = encode_batches(
                    next(loaded),
                    self.layers,
                    encoder,
                    device,
                    validate=validate,
                    edits=self.source.edits,
                )
            yield buffer.pop(index) if step % self.reuse == 0 else buffer[index]
