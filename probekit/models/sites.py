"""Where each hook point is in an unmodified network, and the torch hooks that expose it there.

Axes: C model input columns, N rows that are attended to, S queries and K keys of one sequence.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from probekit.models.hook_points import HookPoint
from probekit.models.hooks import Hook, HookRunner, Side, find_first_tensor, map_first_tensor

type Layout = Literal["BRTW", "BTRW", "BRW"]


class Site(NamedTuple):
    """The first tensor of a module's input or output.

    Attributes:
        layout: The order of its axes. Leading axes may be flattened together.
        channels: The part of the last axis that belongs to the hook point, if not all.
        reserved: The number of leading tokens that stand for no column. They are shown last.
    """

    module: nn.Module
    side: Side = "output"
    layout: Layout = "BRTW"
    channels: slice | None = None
    reserved: int = 0


type Sites = Mapping[HookPoint, Site]  # in the order in which the network computes them


class PassShape(NamedTuple):
    """The sizes of one pass. `token_order` [C] is the network's index of each token as shown."""

    table_count: int
    row_count: int
    token_order: Tensor | None = None


def _to_cells(tensor: Tensor, layout: Layout, shape: PassShape) -> Tensor:
    """Return `tensor` as [B, R, T, W]. Keys and values of row attention have only N rows."""
    if layout == "BTRW":
        return tensor.reshape(shape.table_count, -1, *tensor.shape[-2:]).transpose(1, 2)
    sizes = (-1, 1) if layout == "BRW" else (shape.row_count, -1)
    return tensor.reshape(shape.table_count, *sizes, tensor.shape[-1])


def _get_token_order(site: Site, shape: PassShape, cells_BRTW: Tensor) -> Tensor | None:
    if site.layout == "BRW" or (shape.token_order is None and not site.reserved):
        return None
    indices = torch.arange(cells_BRTW.shape[2], device=cells_BRTW.device)
    columns = indices[site.reserved :]
    columns = columns if shape.token_order is None else columns[shape.token_order]
    return torch.cat([columns, indices[: site.reserved]])


def _visit_site(
    point: HookPoint, site: Site, shape: PassShape, runner: HookRunner, tensor: Tensor
) -> Tensor:
    cells = _to_cells(tensor, site.layout, shape)
    channels, order = site.channels or slice(None), _get_token_order(site, shape, cells)
    # Both branches copy, because a network may overwrite its tensor later.
    shown = cells[..., channels].clone() if order is None else cells[:, :, order, channels]
    if (visited := runner.visit(point, shown)) is shown:
        return tensor
    replaced = tensor.clone(memory_format=torch.contiguous_format)
    tokens = slice(None) if order is None else order
    _to_cells(replaced, site.layout, shape)[:, :, tokens, channels] = visited
    return replaced


def _make_weight_hooks(
    point: HookPoint, site: Site, shape: PassShape, runner: HookRunner
) -> Iterator[Hook]:
    """Compute the weights [B, R, H, T, K] of a TabPFN v2 attention, which its kernel hides."""
    attention: Any = site.module
    projected: dict[str, Tensor] = {}

    def save_projection(name: str, tensor: Tensor) -> None:
        projected[name] = tensor.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)

    def multiply(left_HS: Tensor, right_H: Tensor) -> Tensor:
        """Test rows, which are the queries beyond the keys, use the first key and value head."""
        count = projected["k"].shape[2]
        products = left_HS[:, :, :count] @ right_H, left_HS[:, :, count:] @ right_H[:, :1]
        return torch.cat(products, 2)

    def visit_weights(gathered: Tensor) -> Tensor:
        scores = multiply(projected["q"], projected["k"].mT) / attention.head_dim**0.5
        weights = scores.softmax(-1).unflatten(0, (shape.table_count, -1))
        shown = weights.transpose(1, 3) if site.layout == "BTRW" else weights
        if (visited := runner.visit(point, shown)) is shown:
            return gathered
        weights = visited.transpose(1, 3) if site.layout == "BTRW" else visited
        return multiply(weights.flatten(0, 1), projected["v"]).transpose(1, 2).flatten(2)

    for name in "qkv":
        yield Hook(
            getattr(attention, f"{name}_projection"), "output", partial(save_projection, name)
        )
    yield Hook(attention.out_projection, "input", partial(map_first_tensor, visit_weights))


def make_site_hooks(sites: Sites, shape: PassShape, runner: HookRunner) -> Iterator[Hook]:
    """Yield the hooks that pass the runner's active points in `sites` to `runner.visit`."""
    active = set(runner.list_active_points())
    for point, site in sites.items():
        if point in active and point.weights:
            yield from _make_weight_hooks(point, site, shape, runner)
        elif point in active:
            visit = partial(_visit_site, point, site, shape, runner)
            yield Hook(site.module, site.side, partial(map_first_tensor, visit))


def _make_schedule_hooks(layer: int, sites: Sites, runner: HookRunner) -> tuple[Hook, Hook]:
    """Return hooks that discard block `layer`'s output, and run its scheduled blocks instead."""
    calls = []

    def save_call(call: Any) -> None:
        calls.append(map_first_tensor(Tensor.clone, call))
        runner.is_paused = True

    def run_blocks(output: Any) -> Any:
        runner.is_paused, call = False, calls.pop()
        cells: Any = find_first_tensor(call)
        for block in runner.get_blocks(layer):
            args, kwargs = map_first_tensor(cells.type_as, call)  # replaces the input by `cells`
            cells = find_first_tensor(sites[HookPoint(block)].module.forward(*args, **kwargs))
        return map_first_tensor(cells.type_as, output)

    module = sites[HookPoint(layer)].module
    return Hook(module, "input", save_call), Hook(module, "output", run_blocks)


def make_pass_hooks(sites: Sites, shape: PassShape, runner: HookRunner) -> list[Hook]:
    """Return the hooks for a network's own forward pass, including changes to its blocks' order."""
    pairs = [_make_schedule_hooks(layer, sites, runner) for layer in runner.schedule]
    site_hooks = make_site_hooks(sites, shape, runner)
    # Layer 0 may be the first block's input, and is edited before that input is saved.
    return [*(after for _, after in pairs), *site_hooks, *(before for before, _ in pairs)]
