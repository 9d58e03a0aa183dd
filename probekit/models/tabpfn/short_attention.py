# mypy: ignore-errors
"""Attention between the few tokens of a row, as a Triton kernel.

Flash attention pads a sequence to 128 tokens, and a row has about 15. Here one program holds a
whole sequence of one head in registers. Axes: N rows, T tokens, H heads, D head width.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn.functional import linear

_MAX_TOKENS = 64
_HEAD_WIDTHS = (16, 32, 64)


@triton.jit(do_not_specialize=["length"])
def _attention_kernel(
    qkv,
    output,
    qkv_gradient,
    length,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Write `output`, or with `BACKWARD` read the output's gradient from it."""
    program = tl.program_id(0).to(tl.int64)
    width = HEADS * DEPTH
    tokens = tl.arange(0, BLOCK)
    is_token = (tokens < length)[:, None]
    rows = (program // HEADS * length + tokens)[:, None]
    channels = (program % HEADS * DEPTH + tl.arange(0, DEPTH))[None, :]
    inputs, outputs = rows * (3 * width) + channels, rows * width + channels
    q = tl.load(qkv + inputs, is_token, 0.0)
    k = tl.load(qkv + inputs + width, is_token, 0.0)
    v = tl.load(qkv + inputs + 2 * width, is_token, 0.0)
    scores = tl.where((tokens < length)[None, :], tl.dot(q, tl.trans(k)) * SCALE, -float("inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    weights = weights / tl.sum(weights, 1)[:, None]
    if BACKWARD:
        d_output = tl.load(output + outputs, is_token, 0.0)
        d_weights = tl.dot(d_output, tl.trans(v))
        d_scores = weights * (d_weights - tl.sum(weights * d_weights, 1)[:, None]) * SCALE
        d_half = d_scores.to(q.dtype)
        d_v = tl.dot(tl.trans(weights.to(q.dtype)), d_output)
        tl.store(qkv_gradient + inputs, tl.dot(d_half, k).to(q.dtype), is_token)
        tl.store(qkv_gradient + inputs + width, tl.dot(tl.trans(d_half), q).to(q.dtype), is_token)
        tl.store(qkv_gradient + inputs + 2 * width, d_v.to(q.dtype), is_token)
    else:
        tl.store(output + outputs, tl.dot(weights.to(q.dtype), v).to(q.dtype), is_token)


def _launch(qkv: Tensor, output: Tensor, qkv_gradient: Tensor | None, heads: int) -> None:
    count, length, width = output.shape
    block, depth = max(16, triton.next_power_of_2(length)), width // heads
    with torch.cuda.device_of(qkv):
        _attention_kernel[(count * heads,)](
            qkv.contiguous(),
            output,
            output if qkv_gradient is None else qkv_gradient,
            length,
            HEADS=heads,
            DEPTH=depth,
            BLOCK=block,
            SCALE=depth**-0.5,
            BACKWARD=qkv_gradient is not None,
            num_warps=block // 16,
        )


def _allocate_output(qkv: Tensor, heads: int) -> Tensor:
    return qkv.new_empty(qkv.shape[0], qkv.shape[1], qkv.shape[2] // 3)


@torch.library.custom_op("probekit::attend", mutates_args=())
def attend(qkv: Tensor, heads: int) -> Tensor:
    """Map half-precision queries, keys and values [N, T, 3 H D] to the output [N, T, H D]."""
    _launch(qkv, output := _allocate_output(qkv, heads), None, heads)
    return output


@torch.library.custom_op("probekit::attend_backward", mutates_args=())
def _attend_backward(qkv: Tensor, output_gradient: Tensor, heads: int) -> Tensor:
    _launch(qkv, output_gradient.contiguous(), gradient := qkv.new_empty(qkv.shape), heads)
    return gradient


def _save_inputs(ctx, inputs, output) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.heads = inputs[1]


attend.register_fake(_allocate_output)
_attend_backward.register_fake(lambda qkv, *_: qkv.new_empty(qkv.shape))
attend.register_autograd(
    lambda ctx, gradient: (_attend_backward(ctx.saved_tensors[0], gradient, ctx.heads), None),
    setup_context=_save_inputs,
)


class ShortAttention(nn.Module):
    """Wraps tabpfn's feature attention, and calls it for shapes that the kernel does not take."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def forward(self, cells_NTW: Tensor) -> Tensor:
        stock = self.attention
        if cells_NTW.shape[1] > _MAX_TOKENS or stock.head_dim not in _HEAD_WIDTHS:
            return stock(cells_NTW)
        projections = stock.q_projection, stock.k_projection, stock.v_projection
        qkv = linear(cells_NTW, torch.cat([each.weight for each in projections]))
        return stock.out_projection(attend(qkv, stock.num_heads))
