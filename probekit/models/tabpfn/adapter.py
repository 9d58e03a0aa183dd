"""The adapter for TabPFN v2, v2.5 and v2.6, with one token per variable."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Self

import torch
from tabpfn.architectures.kv_cache import KVCacheEntry
from torch import Tensor

from probekit.data.batch import TableBatch
from probekit.devices import use_format
from probekit.models.hook_points import HookPoint
from probekit.models.hooks import HookRunner, attach_hooks
from probekit.models.inputs import TARGET_INDEX, ModelInput, TokenColumns, standardize_labels
from probekit.models.metadata import EncoderInfo, Precision
from probekit.models.network_encoder import NetworkEncoder
from probekit.models.sites import PassShape, make_site_hooks
from probekit.models.tabpfn.blocks import center_attention, fuse_feature_attention, run_block
from probekit.models.tabpfn.checkpoints import Network, count_heads, digest_weights, is_regressor
from probekit.models.tabpfn.embedding import (
    count_thinking_rows,
    embed,
    group_features,
    group_variables,
)
from probekit.models.tabpfn.sites import list_sites

# A block processes a larger input in chunks of this size, in place.
CHUNK_BYTES = {"cpu": 1 << 22, "cuda": 1 << 30}


def list_packed_groups(column_count: int, group_size: int) -> TokenColumns:
    """Return the columns in each token: consecutive ones, and then the target."""
    return [*batched(range(column_count), group_size), (TARGET_INDEX,)]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _TestRowInput(ModelInput):
    """A task's embedded test rows, and each block's keys and values of its training rows."""

    embedding_BMTW: Tensor
    cached_keys: Sequence[KVCacheEntry]


class TabPFNEncoder(NetworkEncoder):
    """`network` is tabpfn's own module, and is never patched."""

    def __init__(self, network: Network, *, name: str, spec: str, device: torch.device) -> None:
        info = EncoderInfo(
            name=name,
            spec=spec,
            weights=digest_weights(network),
            width=network.emsize,
            depth=len(network.blocks),
        )
        network.to(device).eval().requires_grad_(False)
        super().__init__(info, network, list_sites(network), device)
        self.stages, self.head_layers = [range(1, info.depth + 1)], range(info.depth + 1)
        self.max_classes = network.n_out
        self.head_count = count_heads(network)
        self.thinking_row_count = count_thinking_rows(network)
        self._blocks = self.network.blocks

    def configure(self, precision: Precision, *, is_compiled: bool = False) -> Self:
        encoder = super().configure(precision, is_compiled=is_compiled)
        encoder._blocks = self.network.blocks
        if precision.compute == "bfloat16":
            encoder._blocks = center_attention(self.network.blocks)
        elif precision.compute == "float16":
            encoder._blocks = fuse_feature_attention(self.network.blocks, self.device)
        return encoder

    def count_elements(self, point: HookPoint, row_count: int, variable_count: int) -> int:
        width = self.info.width
        if point.weights:
            key_count = row_count if point.part == "row_attention" else variable_count + 1
            width = self.head_count * key_count
        elif point.detail == "neurons":
            width = self.network.blocks[0].mlp[-1].in_features
        return row_count * (variable_count + 1) * width

    def pack_columns(
        self, values_RV: Tensor, flags_RV: Tensor | None, *, grouped: bool
    ) -> tuple[Tensor, TokenColumns]:
        size, variable_count = self.network.features_per_group, values_RV.shape[1]
        if grouped:
            return values_RV, list_packed_groups(variable_count, size)
        flags_RV = torch.zeros_like(values_RV) if flags_RV is None else flags_RV
        features = group_variables(values_RV, flags_RV, size).flatten(1)
        return features, list_packed_groups(variable_count, 1)

    def run_task(
        self, task: ModelInput, runner: HookRunner, known_layers: Sequence[Tensor] = ()
    ) -> None:
        layers = [cells[None] for cells in known_layers]
        if isinstance(task, _TestRowInput):
            self.run_layers(layers or [task.embedding_BMTW], 0, runner, task.cached_keys)
        else:
            self.run_layers(layers or [self._embed_task(task)], task.train_rows.stop, runner)

    def _embed_task(self, task: ModelInput) -> Tensor:
        groups = group_features(task.features.transpose(0, 1), self.network.features_per_group)
        return embed(self.network, groups, task.labels.T)

    @torch.no_grad()
    def cache_training_rows(self, tasks: Sequence[ModelInput]) -> Sequence[ModelInput]:
        count = tasks[0].train_rows.stop
        embeddings = [self._embed_task(task) for task in tasks]
        cells, test_row_count = embeddings[0][:, :count], embeddings[0].shape[1] - count
        if not test_row_count or not all(cells.equal(each[:, :count]) for each in embeddings):
            return tasks
        keys = []
        for block in self.network.blocks:
            cells, entry = block(cells, count, None, return_kv=True)
            keys.append(entry)
        rows: dict[str, Any] = {"train_rows": slice(0, 0), "test_rows": slice(0, test_row_count)}
        return [
            _TestRowInput(**vars(task) | rows, embedding_BMTW=each[:, count:], cached_keys=keys)
            for task, each in zip(tasks, embeddings, strict=True)
        ]

    def decode(self, task: ModelInput, cells_RTW: Tensor) -> Tensor:
        return self.network.output_projection(cells_RTW[task.test_rows, -1:])[:, 0]

    def run(self, batch: TableBatch, runner: HookRunner) -> None:
        groups = group_variables(batch.values, batch.intervened, self.network.features_per_group)
        labels, order = batch.labels.float(), None
        if batch.label_variable is not None:  # that variable moves to the target's token
            variable_B1 = batch.label_variable[:, None]
            others = torch.arange(groups.shape[2] - 1, device=self.device)
            others = others + (others >= variable_B1)
            groups = groups.take_along_dim(others[:, None, :, None], 2)
            order = torch.cat([others, variable_B1], 1).argsort(1)
            if is_regressor(self.network):
                labels = batch.values.take_along_dim(variable_B1[:, None], 2)[..., 0].nan_to_num()
        if is_regressor(self.network):
            labels = standardize_labels(labels)
        cells_BRTW = embed(self.network, groups, labels)
        self.run_layers([cells_BRTW], cells_BRTW.shape[1], runner)

        for point, tensor in runner.recorded.items():
            tensor = tensor[:, self.thinking_row_count :]
            if order is not None and point.weights:
                tensor = tensor.take_along_dim(order[:, None, None, :, None], 3)
                if point.part == "feature_attention":
                    tensor = tensor.take_along_dim(order[:, None, None, None], 4)
            elif order is not None:
                tensor = tensor.take_along_dim(order[:, None, :, None], 2)
            runner.recorded[point] = tensor

    def run_layers(
        self,
        known_layers: Sequence[Tensor],
        train_row_count: int,
        runner: HookRunner,
        cached_keys: Sequence[KVCacheEntry] = (),
    ) -> None:
        """Visit each layer up to the runner's last point.

        `known_layers` are the unedited layers from 0 on, [B, R, T, W], which are not computed
        again. Rows from `train_row_count` on are test rows. They attend to `cached_keys`, if there
        are no training rows.
        """
        cells = known_layers[0]
        with use_format(self.precision.compute, self.device):
            for layer in range(runner.find_last_layer() + 1):
                if layer < len(known_layers):
                    cells = known_layers[layer]
                else:
                    for block in runner.get_blocks(layer):
                        keys = cached_keys[block - 1] if cached_keys else None
                        cells = self._run_block(block, cells, train_row_count, runner, keys)
                cells = runner.visit(HookPoint(layer), cells)

    def _run_block(
        self,
        layer: int,
        cells_BRTW: Tensor,
        train_row_count: int,
        runner: HookRunner,
        keys: KVCacheEntry | None,
    ) -> Tensor:
        if (points := runner.list_inner_points(layer)) or keys:
            sites = {point: site for point, site in self.sites.items() if point in points}
            block = self.network.blocks[layer - 1]
            with attach_hooks(make_site_hooks(sites, PassShape(*cells_BRTW.shape[:2]), runner)):
                return block(cells_BRTW, train_row_count, None, cached_kv=keys)[0]
        block = self._blocks[layer - 1]
        chunk_count = math.ceil(cells_BRTW.numel() * 4 / CHUNK_BYTES[self.device.type])
        if chunk_count > 1 and not cells_BRTW.requires_grad:
            return block(cells_BRTW.clone(), train_row_count, chunk_count)[0]
        return run_block(block, cells_BRTW, train_row_count, is_compiled=self.is_compiled)

    def run_test_rows(self, test_BMTW: Tensor, block_inputs: Sequence[Tensor]) -> Tensor:
        """Pass M extra rows through the first blocks, as test rows of already encoded tables.

        `block_inputs[k]` is layer k of those tables, [B, R, T, W]. Gradients reach the extra rows.
        """
        if self.thinking_row_count:  # test rows attend to them too, and no cache holds them
            block_inputs = self._restore_thinking_rows(block_inputs)
        for block, train_BRTW in zip(self.network.blocks, block_inputs, strict=False):
            test_BMTW, _ = block(test_BMTW, 0, None, cached_kv=_compute_keys(block, train_BRTW))
        return test_BMTW

    @torch.no_grad()
    def _restore_thinking_rows(self, layers: Sequence[Tensor]) -> list[Tensor]:
        restored = [self.network.add_thinking_rows(layers[0], 0)[0]]
        for block in self.network.blocks[: len(layers) - 1]:
            restored.append(run_block(block, restored[-1], restored[0].shape[1]))
        return restored


@torch.no_grad()
def _compute_keys(block: Any, train_BRTW: Tensor) -> KVCacheEntry:
    """Return what test rows attend to: the first key and value head of the training rows."""
    update = block.per_sample_attention_between_features(train_BRTW.flatten(0, 1))
    columns = block.layernorm_mha1(train_BRTW + update.view(train_BRTW.shape))
    attention = block.per_column_attention_between_cells
    key, value = (
        (columns @ projection.weight[: attention.head_dim].T).transpose(1, 2).flatten(0, 1)
        for projection in (attention.k_projection, attention.v_projection)
    )
    return KVCacheEntry(key=key.unsqueeze(2), value=value.unsqueeze(2))
