"""The base of models with three stages: within columns, within rows, and one token per row.

Their token j embeds columns j + 1, j + 2, j + 4 and so on (modulo their number), but not column j.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from probekit.data.batch import TableBatch
from probekit.models.hook_points import HookPoint
from probekit.models.hooks import HookRunner
from probekit.models.inputs import ModelInput, TokenColumns, standardize_labels
from probekit.models.site_encoder import SiteEncoder
from probekit.models.sites import PassShape


def list_shifted_groups(column_count: int, group_size: int) -> TokenColumns:
    """Return the columns in each token."""
    return [
        tuple((token + 2**index) % column_count for index in range(group_size))
        for token in range(column_count)
    ]


def _interleave(values: Tensor, flags: Tensor) -> Tensor:
    return torch.stack([values, flags.to(values.dtype)], -1).flatten(-2)


def _order_tokens(column_count: int, device: torch.device) -> Tensor:
    """Put token 2j - 1 at index j. Of interleaved columns it holds value j, and no other value."""
    return torch.arange(column_count, device=device).roll(1).view(-1, 2).T.flatten()


class StagedEncoder(SiteEncoder):
    """Values and flags are separate columns. A capture keeps one token per variable."""

    group_size: int

    @abstractmethod
    def call_network(self, features_BRC: Tensor, labels_BN: Tensor) -> Tensor:
        """Return the stock logits [B, test rows, outputs], without chunking."""

    def _run_columns(
        self, features_BRC: Tensor, labels_BN: Tensor, runner: HookRunner, *, has_flags: bool
    ) -> None:
        table_count, row_count, column_count = features_BRC.shape
        order = _order_tokens(column_count, self.device) if has_flags else None
        call = partial(self.call_network, features_BRC, labels_BN.float())
        self.call_with_hooks(
            call, PassShape(table_count, row_count, order), runner, ends_early=True
        )

    def run(self, batch: TableBatch, runner: HookRunner) -> None:
        features, labels = _interleave(batch.values, batch.intervened), batch.labels.float()
        if self.criterion is not None:
            labels = standardize_labels(labels)
        self._run_columns(features, labels, runner, has_flags=True)
        for point, tensor in runner.recorded.items():
            runner.recorded[point] = tensor[:, :, : batch.values.shape[2]]

    def count_elements(self, point: HookPoint, row_count: int, variable_count: int) -> int:
        return super().count_elements(
            point, row_count, 2 * variable_count + self.sites[point].reserved
        )

    def pack_columns(
        self, values_RV: Tensor, flags_RV: Tensor | None, *, grouped: bool
    ) -> tuple[Tensor, TokenColumns]:
        if flags_RV is None:
            return values_RV, list_shifted_groups(values_RV.shape[1], self.group_size)
        features = _interleave(values_RV, flags_RV)
        groups = list_shifted_groups(features.shape[1], self.group_size)
        order = _order_tokens(len(groups), features.device).tolist()
        return features, [tuple(c // 2 for c in groups[token] if c % 2 == 0) for token in order]

    def run_task(
        self, task: ModelInput, runner: HookRunner, known_layers: Sequence[Tensor] = ()
    ) -> None:
        features = task.features.transpose(0, 1)
        self._run_columns(features, task.labels.T, runner, has_flags=task.flags is not None)
