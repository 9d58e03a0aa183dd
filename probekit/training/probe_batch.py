"""The batch of a probe's training step, with its augmentations."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from probekit.activations.batches import EncodedBatch
from probekit.activations.keys import Key
from probekit.data.batch import move_to_device
from probekit.probes.base import Activations
from probekit.training.runs import ProbeJob, TrainingConfig


class Augmentation(NamedTuple):
    """Each table's selected rows [B, R'] and its order of variables [B, V]."""

    rows: Tensor
    order: Tensor


def _get_augmentation_key(config: TrainingConfig) -> tuple[int, float, bool] | None:
    is_identity = config.row_share == 1 and not config.shuffle_variables
    return None if is_identity else (config.seed, config.row_share, config.shuffle_variables)


def draw_augmentation(
    config: TrainingConfig, step: int, slots: Sequence[int], row_count: int, variable_count: int
) -> Augmentation:
    """The draws depend on a table's slot in the global batch, and not on the process."""
    rows, orders = [], []
    for slot in slots:
        rng = np.random.default_rng([config.seed, step, slot])
        rows.append(
            np.sort(rng.permutation(row_count)[: max(2, round(row_count * config.row_share))])
        )
        orders.append((rng.permutation if config.shuffle_variables else np.arange)(variable_count))
    return Augmentation(torch.from_numpy(np.stack(rows)), torch.from_numpy(np.stack(orders)))


class ProbeBatch(NamedTuple):
    """What all probes of a step share. Each takes its own layers, target and augmentation."""

    variable_count: int
    tokens: dict[Key, Tensor]
    targets: dict[str, Tensor]
    augmentations: dict[tuple[int, float, bool] | None, Augmentation]

    @classmethod
    def from_encoded(
        cls, batch: EncodedBatch, configs: Iterable[TrainingConfig], step: int, slots: Sequence[int]
    ) -> ProbeBatch:
        """`slots[i]` is the position in the global batch of this process's ith table."""
        sample = next(iter(batch.tokens.values()))
        arguments = step, [slots[i] for i in batch.indices], sample.shape[1], batch.variable_count
        distinct = {_get_augmentation_key(config): config for config in configs}
        drawn = {key: draw_augmentation(each, *arguments) for key, each in distinct.items() if key}
        augmentations = move_to_device(drawn, sample.device)
        return cls(batch.variable_count, batch.tokens, batch.targets, dict(augmentations.items()))

    def get_activations(self, job: ProbeJob, layers: Sequence[int]) -> Activations:
        tokens = {layer: self.tokens[job.get_key(layer)] for layer in layers}
        if augmentation := self.augmentations.get(_get_augmentation_key(job.recipe)):
            rows, order = augmentation
            batch_size, row_count, token_count, width = tokens[layers[0]].shape
            if token_count < self.variable_count:  # the tokens stand for whole rows
                order = order[:, :0]
            other_tokens = torch.arange(order.shape[1], token_count, device=rows.device)
            order = torch.cat([order, other_tokens.expand(batch_size, -1)], 1)
            rows = rows + row_count * torch.arange(batch_size, device=rows.device)[:, None]
            indices = rows[:, :, None] * token_count + order[:, None]
            tokens = {
                layer: each.reshape(-1, width)
                .index_select(0, indices.flatten())
                .view(*indices.shape, -1)
                for layer, each in tokens.items()
            }
        return Activations(tokens, self.variable_count)

    def get_truth(self, job: ProbeJob) -> Tensor:
        """Return the job's target [B, ...] as floats, in the order of its activations.

        Undefined entries are NaN. A graph has none.
        """
        truth, target = self.targets[job.target_key].float(), job.target_info
        augmentation = self.augmentations.get(_get_augmentation_key(job.recipe))
        if augmentation is None or target.level == "table":
            return truth
        rows, order = augmentation
        if target.level == "variable":
            return truth.take_along_dim(order, 1)
        first_axis = rows if target.level == "cell" else order
        return truth.take_along_dim(first_axis[:, :, None], 1).take_along_dim(order[:, None], 2)
