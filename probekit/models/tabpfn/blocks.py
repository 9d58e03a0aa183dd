"""Run tabpfn's blocks, in a reduced precision or compiled. The residual stream stays in float32."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from tabpfn.architectures.shared.attention_gqa_check import gqa_is_supported
from torch import Tensor, nn
from torch.nn.functional import linear

from probekit.compilation import assume_constant_result, compile_dynamic

# It parses torch's version, which the compiler cannot trace.
assume_constant_result(getattr(gqa_is_supported, "__wrapped__", gqa_is_supported))

# In the order in which a block runs them, with tabpfn's names for their modules.
MODULE_NAMES = {
    "feature_attention": "per_sample_attention_between_features",
    "row_attention": "per_column_attention_between_cells",
    "mlp": "mlp",
}


def _call_block(block: nn.Module, cells_BRTW: Tensor, train_rows_N: Tensor | None) -> Tensor:
    """The number of training rows is passed as a length, which the compiler can keep symbolic."""
    count = cells_BRTW.shape[1] if train_rows_N is None else train_rows_N.shape[0]
    return block(cells_BRTW, count, None)[0]


def run_block(
    block: nn.Module, cells_BRTW: Tensor, train_row_count: int, *, is_compiled: bool = False
) -> Tensor:
    """Return the block's output. Rows from `train_row_count` on are test rows."""
    is_compiled = is_compiled and len(cells_BRTW) > 1  # a size of 1 would be compiled separately
    function = compile_dynamic(_call_block, 0, 3, 1) if is_compiled else _call_block
    has_test_rows = train_row_count < cells_BRTW.shape[1]
    train_rows_N = torch.empty(train_row_count, device=cells_BRTW.device) if has_test_rows else None
    return function(block, cells_BRTW, train_rows_N)


def share_parameters(blocks: nn.ModuleList) -> Any:
    """Return a copy of the modules that has the same parameter tensors."""
    return copy.deepcopy(blocks, {id(parameter): parameter for parameter in blocks.parameters()})


class _Float32(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, cells: Tensor) -> Tensor:
        with torch.autocast(cells.device.type, enabled=False):
            return self.module(cells)


def _subtract_mean(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] - inputs[0].mean(1, keepdim=True)


def _add_mean_output(attention: Any, inputs: tuple[Tensor], output: Any) -> Any:
    with torch.autocast(inputs[0].device.type, enabled=False):
        values = linear(inputs[0].mean(1, keepdim=True), attention.v_projection.weight)
        offset = linear(values, attention.out_projection.weight)
    return output + offset if isinstance(output, Tensor) else (output[0] + offset, output[1])


def center_attention(blocks: nn.ModuleList) -> nn.ModuleList:
    """Return blocks that halve the error of bfloat16, for tables without test rows.

    Rounding error scales with a token's norm, while the signal is the often much smaller difference
    between tokens. So keys and values are computed from deviations from the sequence's mean.
    Attention weights sum to one, so adding the mean's output in float32 gives the same result.
    """
    centered = share_parameters(blocks)
    # The first MLP receives near-identical rows wherever an outlier dominates a column's z-scores.
    centered[0].mlp = _Float32(centered[0].mlp)
    for block in centered:
        for part in "feature_attention", "row_attention":
            attention = getattr(block, MODULE_NAMES[part])
            attention.register_forward_hook(_add_mean_output)
            attention.k_projection.register_forward_pre_hook(_subtract_mean)
            attention.v_projection.register_forward_pre_hook(_subtract_mean)
    return centered


def fuse_feature_attention(blocks: nn.ModuleList, device: torch.device) -> nn.ModuleList:
    """Return blocks for float16 whose feature attention uses a GPU kernel for short sequences."""
    if device.type != "cuda" or not find_spec("triton"):
        return blocks
    from probekit.models.tabpfn.short_attention import ShortAttention

    fused = share_parameters(blocks)
    for block in fused:
        name = MODULE_NAMES["feature_attention"]
        setattr(block, name, ShortAttention(getattr(block, name)))
    return fused
