"""The adapter for TabPFN v3, and for v3.5 as a classifier."""

from typing import Any

import torch
from tabpfn.architectures.interface import PerformanceOptions
from torch import Tensor, nn

from probekit.models.inputs import ModelInput
from probekit.models.staged_encoder import StagedEncoder
from probekit.models.tabpfn.checkpoints import Network
from probekit.models.tabpfn.sites import list_sites


class TabPFNV3Encoder(StagedEncoder):
    """`network` is tabpfn's own module, and is never patched."""

    def __init__(self, network: Network, *, name: str, spec: str, device: torch.device) -> None:
        self.group_size = network.feature_group_size
        self.max_classes = network.config["max_num_classes"]
        super().__init__(network.eval(), list_sites(network), name=name, spec=spec, device=device)

    def list_blocks(self) -> list[nn.Module]:
        return [*super().list_blocks(), self.network.column_aggregator.blocks[-1]]

    def call_network(self, features_BRC: Tensor, labels_BN: Tensor) -> Tensor:
        # The default options split the rows into chunks, and call a hook once for each.
        options = {"task_type": "multiclass", "performance_options": PerformanceOptions()}
        return self.network(features_BRC.transpose(0, 1), labels_BN.T, **options).transpose(0, 1)

    def decode(self, task: ModelInput, cells_RTW: Tensor) -> Tensor:
        network, labels_BN = self.network, task.labels.T
        rows_BRW = network.output_norm(cells_RTW.transpose(0, 1))
        train, test = rows_BRW[:, task.train_rows], rows_BRW[:, task.test_rows]
        if task.classes is None:
            return network.output_projection(test)[0]
        if hasattr(network, "heads"):
            keys = network.heads.project_decoder_keys(train)
            options: Any = {"task_type": "multiclass", "num_present_classes": len(task.classes)}
            return network.heads(keys, test, labels_BN, **options)[:, 0]
        keys = network.many_class_decoder.project_keys(train)
        highest = len(task.classes) - 1
        return network.many_class_decoder(keys, test, labels_BN, highest_target=highest)[:, 0]
