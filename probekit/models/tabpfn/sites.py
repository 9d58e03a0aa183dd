"""The hook points of tabpfn's networks."""

from typing import Any

from probekit.models.hook_points import WEIGHTS, HookPoint
from probekit.models.sites import Layout, Site
from probekit.models.tabpfn.blocks import MODULE_NAMES
from probekit.models.tabpfn.checkpoints import Network

_PROJECTIONS = {"queries": "q_projection", "keys": "k_projection", "values": "v_projection"}


def _list_attention_sites(
    point: HookPoint, attention: Any, layout: Layout, *, has_weights: bool = False
) -> dict[HookPoint, Site]:
    sites = {
        detail: Site(getattr(attention, name), "output", layout)
        for detail, name in _PROJECTIONS.items()
    }
    if has_weights:
        sites[WEIGHTS] = Site(attention, "output", layout)
    for head in range(attention.num_heads):
        channels = slice(head * attention.head_dim, (head + 1) * attention.head_dim)
        sites[f"head{head}"] = Site(attention.out_projection, "input", layout, channels)
    sites[""] = Site(attention, "output", layout)
    return {point._replace(detail=detail): site for detail, site in sites.items()}


def _list_final_sites(layer: int, block: Any, layout: Layout) -> dict[HookPoint, Site]:
    return {
        HookPoint(layer, "mlp", "neurons"): Site(block.mlp[-1], "input", layout),
        HookPoint(layer, "mlp"): Site(block.mlp, "output", layout),
        HookPoint(layer): Site(block, "output", layout),
    }


def _list_v2_sites(network: Network) -> dict[HookPoint, Site]:
    sites = {HookPoint(0): Site(network.blocks[0], "input")}
    layouts: dict[str, Layout] = {"feature_attention": "BRTW", "row_attention": "BTRW"}
    for layer, block in enumerate(network.blocks, 1):
        for part, layout in layouts.items():
            attention = getattr(block, MODULE_NAMES[part])
            sites |= _list_attention_sites(
                HookPoint(layer, part), attention, layout, has_weights=True
            )
        sites |= _list_final_sites(layer, block, "BRTW")
    return sites


def _list_v3_sites(network: Network) -> dict[HookPoint, Site]:
    """The aggregator's last block computes only the class tokens, and is not a layer."""
    column_blocks = network.feature_distribution_embedder.layers
    aggregator = network.column_aggregator
    sites = {HookPoint(0): Site(column_blocks[0], "input")}
    sites |= {HookPoint(layer): Site(block) for layer, block in enumerate(column_blocks, 1)}
    for layer, block in enumerate(aggregator.blocks[:-1], len(column_blocks) + 1):
        inner = _list_attention_sites(
            HookPoint(layer, "feature_attention"), block.attention, "BRTW"
        )
        for point, site in (inner | _list_final_sites(layer, block, "BRTW")).items():
            sites[point] = site._replace(reserved=aggregator.num_cls_tokens)
    for layer, block in enumerate(network.icl_blocks, len(column_blocks) + len(aggregator.blocks)):
        sites |= _list_attention_sites(
            HookPoint(layer, "row_attention"), block.icl_attention, "BRW"
        )
        sites |= _list_final_sites(layer, block, "BRW")
    return sites


def list_sites(network: Network) -> dict[HookPoint, Site]:
    """Return the hook points of any of tabpfn's architectures."""
    return _list_v3_sites(network) if hasattr(network, "icl_blocks") else _list_v2_sites(network)
