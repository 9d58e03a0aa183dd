"""Layer 0 of TabPFN v2, v2.5 and v2.6, for a whole batch and without host synchronization.

It equals tabpfn's own embedding, with two exceptions. Column embeddings are drawn on the CPU, so
they are the same on every device. Constant columns are not removed before grouping, as v2.5 does,
because that would shift every later token. Axes: G feature groups, F features in a group,
N training rows.
"""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from probekit.compilation import assume_constant_result
from probekit.models.tabpfn.checkpoints import Network, is_regressor

MISSING_INDICATOR = -2.0
_V2_5_COLUMN_SEED = 42


def count_thinking_rows(network: Network) -> int:
    """Return the number of learned rows that v2.5 and v2.6 put before a table's own."""
    return getattr(getattr(network, "add_thinking_rows", None), "num_thinking_rows", 0)


def draw_column_codes(group_count: int, width: int, seed: int) -> Tensor:
    """Return the random vectors [G, W / 4] from which tabpfn computes its column embeddings."""
    return torch.randn(group_count, width // 4, generator=torch.Generator().manual_seed(seed))


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _get_cached_codes(group_count: int, width: int, seed: int, device: torch.device) -> Tensor:
    return draw_column_codes(group_count, width, seed).to(device)


@assume_constant_result
def get_column_codes(network: Network, group_count: int, device: torch.device) -> Tensor:
    """Return the codes that the stock network uses on a CPU."""
    stored = getattr(network, "pre_generated_column_embeddings", None)
    if stored is not None and stored.shape[1] == network.emsize // 4:
        return stored[:group_count].to(device, torch.float32)
    seed = network.seed if network.architecture_name == "tabpfn_v2" else _V2_5_COLUMN_SEED
    return _get_cached_codes(group_count, network.emsize, seed, device)


def group_features(features_BRC: Tensor, group_size: int) -> Tensor:
    """Pack consecutive columns into groups [B, R, G, F], as tabpfn does."""
    return pad(features_BRC, (0, -features_BRC.shape[2] % group_size)).unflatten(
        2, (-1, group_size)
    )


def group_variables(values: Tensor, flags: Tensor, group_size: int) -> Tensor:
    """Give each variable a group of its own, [..., V, F]: its value, its flag, and zeros."""
    return pad(torch.stack([values, flags.to(values.dtype)], -1), (0, group_size - 2))


def _fill_missing(values: Tensor, train_row_count: int) -> tuple[Tensor, Tensor]:
    """Return `values` [R, ...] with NaN replaced by the training mean, and the indicator."""
    is_missing = values.isnan()
    zeroed = values.masked_fill(is_missing, 0)
    counts = (~is_missing[:train_row_count]).sum(0).clamp_min(1)
    means = zeroed[:train_row_count].sum(0) / counts
    return torch.where(is_missing, means, values), is_missing * MISSING_INDICATOR


def _embed_features(network: Network, groups_BRGF: Tensor, train_row_count: int) -> Tensor:
    batch_size, _, group_count, group_size = groups_BRGF.shape
    groups = groups_BRGF.transpose(0, 1).flatten(1, 2).contiguous()
    if network.architecture_name == "tabpfn_v2":  # a constant first feature yields its position
        varies = (groups != groups[:1]).any(0)
        groups = groups * varies
        groups = torch.where(varies[:, :1], groups, groups.flip(-1))
    groups, indicators = _fill_missing(groups, train_row_count)
    groups = network.standard_scaler(groups, train_row_count)
    varies = (groups != groups[:1]).any(0)
    groups = groups * varies * (group_size / varies.sum(-1, keepdim=True).clamp_min(1)).sqrt()
    embedded = network.feature_group_embedder(torch.cat([groups, indicators], -1))
    return embedded.unflatten(1, (batch_size, group_count)).transpose(0, 1)


def _embed_labels(network: Network, labels_BN: Tensor, row_count: int) -> Tensor:
    train_row_count = labels_BN.shape[1]
    labels_RB1 = pad(labels_BN.float(), (0, row_count - train_row_count), value=torch.nan)
    labels_RB1, indicators = _fill_missing(labels_RB1.T[..., None].contiguous(), train_row_count)
    if not is_regressor(network):
        if network.architecture_name == "tabpfn_v2":  # the rank among the classes that occur
            classes = torch.arange(network.n_out, device=labels_BN.device)
            occurs = (labels_RB1[:train_row_count] == classes).any(0)
            labels_RB1 = ((labels_RB1 > classes) & occurs).sum(-1, keepdim=True).float()
        else:
            labels_RB1 = labels_RB1.ceil()
    return network.target_embedder(torch.cat([labels_RB1, indicators], -1)).transpose(0, 1)


def embed(
    network: Network, groups_BRGF: Tensor, labels_BN: Tensor, column_codes: Tensor | None = None
) -> Tensor:
    """Return layer 0, in float32.

    Args:
        network: One of tabpfn's networks.
        groups_BRGF: Features, with NaN for a missing cell.
        labels_BN: The labels of the first N rows. The other rows are test rows.
        column_codes: [B, 1, G, W / 4], to replace the network's own.

    Returns:
        [B, thinking rows + R, G + 1, W], with the target's token last.
    """
    _, row_count, group_count, _ = groups_BRGF.shape
    if column_codes is None:
        column_codes = get_column_codes(network, group_count, groups_BRGF.device)
    with torch.autocast(groups_BRGF.device.type, enabled=False):
        features = _embed_features(network, groups_BRGF, labels_BN.shape[1])
        features = features + network.feature_positional_embedding_embeddings(column_codes)
        labels = _embed_labels(network, labels_BN, row_count)
    cells_BRTW = torch.cat([features, labels[:, :, None]], 2)
    if count_thinking_rows(network):
        return network.add_thinking_rows(cells_BRTW, 0)[0]
    return cells_BRTW
