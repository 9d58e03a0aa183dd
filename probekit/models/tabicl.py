"""The adapter for TabICL classifiers. The package `tabicl` is optional."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from probekit.devices import fork_rng
from probekit.errors import ProbekitError
from probekit.models.hook_points import HookPoint
from probekit.models.inputs import ModelInput
from probekit.models.sites import Layout, Site
from probekit.models.staged_encoder import StagedEncoder

ARCHITECTURE = "tabicl"


def create_tabicl(**config: Any) -> nn.Module:
    """Return an untrained network, by default in the shape of TabICL v2."""
    try:
        from tabicl._model.tabicl import TabICL
    except ImportError as error:
        raise ProbekitError("TabICL is not installed. Run: pip install tabicl") from error
    with fork_rng(0):
        return TabICL(**config | {"dropout": 0.0, "recompute": False})


def is_tabicl_checkpoint(content: Mapping[str, Any]) -> bool:
    return any(key.startswith("icl_predictor.") for key in content["state_dict"])


def list_tabicl_sites(network: Any) -> dict[HookPoint, Site]:
    """The last block within rows computes only the class tokens, and is not a layer."""
    reserved, column_blocks = network.row_num_cls, network.col_embedder.tf_col.blocks
    sites = {HookPoint(0): Site(column_blocks[0], "input", "BTRW", reserved=reserved)}
    for layer, block in enumerate(column_blocks, 1):
        sites[HookPoint(layer)] = Site(block, "output", "BTRW", reserved=reserved)
    blocks: list[tuple[Any, str, Layout]] = [
        *(
            (each, "feature_attention", "BRTW")
            for each in network.row_interactor.tf_row.blocks[:-1]
        ),
        *((each, "row_attention", "BRW") for each in network.icl_predictor.tf_icl.blocks),
    ]
    for layer, (block, part, layout) in enumerate(blocks, len(column_blocks) + 1):
        output = Site(block, "output", layout, reserved=reserved)
        sites |= {
            HookPoint(layer, part): output._replace(module=block.attn),
            HookPoint(layer, "mlp", "neurons"): output._replace(module=block.linear2, side="input"),
            HookPoint(layer, "mlp"): output._replace(module=block.linear2),
            HookPoint(layer): output,
        }
    return sites


def get_group_size(network: Any) -> int:
    """Return the number of columns in a token. Raise `ProbekitError` for another grouping."""
    if network.col_feature_group not in (True, "same"):
        raise ProbekitError(
            f"This TabICL has col_feature_group={network.col_feature_group!r}; expected 'same'. "
            "Use a checkpoint of TabICL v2."
        )
    return int(network.col_feature_group_size)


class TabICLEncoder(StagedEncoder):
    """The network is in training mode, without dropout: in evaluation mode it chunks its input."""

    accepts_missing = False
    missing_category = -1.0
    is_thread_safe = False  # its rotary embedding caches frequencies

    def __init__(self, network: Any, *, name: str, spec: str, device: torch.device) -> None:
        if not network.max_classes:
            raise ProbekitError(f"{spec} is a TabICL regressor. Use a classifier's checkpoint.")
        self.group_size, self.max_classes = get_group_size(network), network.max_classes
        sites = list_tabicl_sites(network)
        super().__init__(network.train(), sites, name=name, spec=spec, device=device)

    def list_blocks(self) -> list[nn.Module]:
        return [*super().list_blocks(), self.network.row_interactor.tf_row.blocks[-1]]

    def call_network(self, features_BRC: Tensor, labels_BN: Tensor) -> Tensor:
        return self.network(features_BRC, labels_BN)

    def decode(self, task: ModelInput, cells_RTW: Tensor) -> Tensor:
        predictor, rows = self.network.icl_predictor, cells_RTW[task.test_rows, 0]
        return predictor.decoder(predictor.ln(rows) if predictor.norm_first else rows)
