"""The base of adapters that call a network's own forward pass, with hooks on its modules."""

import copy
import hashlib
from collections.abc import Callable
from contextlib import suppress
from itertools import chain, groupby
from typing import Any, Self

import torch
from torch import Tensor, nn

from probekit.config import compute_digest
from probekit.data.batch import TableBatch
from probekit.devices import use_format
from probekit.errors import ProbekitError
from probekit.models.controls import bypass_block, redraw_parameters
from probekit.models.hook_points import HookPoint
from probekit.models.hooks import Hook, HookRunner, attach_hooks, find_first_tensor
from probekit.models.metadata import (
    INNER_POINTS,
    RESIDUAL_BLOCKS,
    V2_BLOCKS,
    EncoderInfo,
    get_control_seed,
)
from probekit.models.network_encoder import NetworkEncoder
from probekit.models.sites import PassShape, Sites, make_pass_hooks


class _EndOfPass(BaseException):
    """Unwinds a forward pass after the last requested layer. Networks may catch `Exception`."""


def _end_pass(_: Any) -> None:
    raise _EndOfPass


def make_example_batch(shape: tuple[int, int, int], device: torch.device) -> TableBatch:
    """Return fixed random tables [B, R, V], with flags and two classes."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
    return TableBatch(values, values > 1, (values[..., 0] > 0).long())


def digest_module(module: nn.Module) -> str:
    """Return a digest of the parameters, the buffers and the scalar attributes of a module."""
    digest = hashlib.sha256()
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    for name, submodule in module.named_modules():
        options = sorted(
            (key, value)
            for key, value in vars(submodule).items()
            if isinstance(value, int | float | str) and not key.startswith("_")
        )
        digest.update(repr((name, type(submodule).__name__, options)).encode())
    return digest.hexdigest()[:16]


class SiteEncoder(NetworkEncoder):
    """Widths and stages come from one pass over example tables.

    `identity` is everything but the network's state that determines the activations, and `lacks`
    is as in `EncoderInfo`.
    """

    chooses_precision = False

    def __init__(
        self,
        network: nn.Module,
        sites: Sites,
        *,
        name: str,
        spec: str,
        device: torch.device,
        identity: str = "",
        lacks: tuple[str, ...] = (),
    ) -> None:
        layers = [point for point in sites if point.is_output]
        lacks += (V2_BLOCKS,) if len(layers) < len(sites) else (V2_BLOCKS, INNER_POINTS)
        weights = compute_digest(identity.encode(), digest_module(network).encode())
        info = EncoderInfo(name=name, spec=spec, weights=weights, width=0, depth=len(layers) - 1)
        super().__init__(info, network.to(device).requires_grad_(False), sites, device)
        self._inspect_layers()
        widths = [self._shapes[point][-1] for point in layers]
        self.info = info.model_copy(
            update={
                "width": widths[0],
                "widths": tuple(widths) if len(set(widths)) > 1 else (),
                "row_layers": tuple(each.layer for each in layers if sites[each].layout == "BRW"),
                "lacks": lacks if self.stages else (*lacks, RESIDUAL_BLOCKS),
            }
        )

    @torch.no_grad()
    def _inspect_layers(self) -> None:
        """Set the shape of each hook point, `stages` and `head_layers`."""
        shapes: dict[tuple[int, str], torch.Size | None] = {}

        def make_hook(layer: int, side: Any) -> Hook:
            def save_shape(tree: Any) -> None:
                shapes[layer, side] = getattr(find_first_tensor(tree), "shape", None)

            return Hook(self.sites[HookPoint(layer)].module, side, save_shape)

        layers, runner = range(1, self.info.depth + 1), HookRunner(self.sites)
        with attach_hooks(make_hook(n, side) for n in layers for side in ("input", "output")):
            self.run(make_example_batch((2, 11, 5), self.device), runner)
        self._shapes = {point: tensor.shape for point, tensor in runner.recorded.items()}

        def get_block_kind(layer: int) -> tuple[type, Any] | None:
            is_residual = shapes[layer, "input"] == shapes[layer, "output"]
            kind = type(self.sites[HookPoint(layer)].module), shapes[layer, "output"]
            return kind if is_residual else None

        self.stages = [list(group) for kind, group in groupby(layers, get_block_kind) if kind]
        first = self.info.depth
        while first and self._shapes[HookPoint(first - 1)] == self._shapes[HookPoint(first)]:
            first -= 1
        self.head_layers = range(first, self.info.depth + 1)

    def count_elements(self, point: HookPoint, row_count: int, variable_count: int) -> int:
        token_count = 1 if self.sites[point].layout == "BRW" else variable_count + 1
        return row_count * token_count * self._shapes[point][-1]

    def call_with_hooks(
        self, call: Callable[[], Any], shape: PassShape, runner: HookRunner, *, ends_early: bool
    ) -> Any:
        """Return the result of `call`, or None if `ends_early` stops it at the last point."""
        hooks = make_pass_hooks(self.sites, shape, runner)
        if ends_early:
            last = self.sites[HookPoint(runner.find_last_layer())]
            hooks.append(Hook(last.module, last.side, _end_pass))
        with (
            attach_hooks(hooks),
            use_format(self.precision.compute, self.device),
            suppress(_EndOfPass),
        ):
            return call()
        return None

    def list_blocks(self) -> list[nn.Module]:
        """Return the modules after the embedding."""
        return [self.sites[HookPoint(layer)].module for layer in range(1, self.info.depth + 1)]

    def copy_to(self, device: torch.device) -> Self:
        """Return an encoder with its own copy of the weights on `device`."""
        encoder = copy.deepcopy(self)
        encoder.network.to(device)
        encoder.device = device
        return encoder

    def create_control(self, prefix: str) -> Self:
        """Return the control `random:`, `random-SEED:` or `untrained:` of this encoder.

        In `untrained:`, blocks get random weights, and those that keep the shape only normalize.
        """
        control, seed = self.copy_to(torch.device("cpu")), get_control_seed(prefix)
        if seed is None:
            redraw_parameters(nn.ModuleList(control.list_blocks()), 0)
            for layer in chain.from_iterable(self.stages):
                bypass_block(control.sites[HookPoint(layer)].module)
        else:
            redraw_parameters(control.network, seed)
        control.network.to(self.device)
        control.device, info = self.device, self.info
        weights = compute_digest(prefix.encode(), info.weights.encode())
        names = {"name": prefix + info.name, "spec": prefix + info.spec, "weights": weights}
        control.info = info.model_copy(update=names)
        return control


def require_logits(logits: Any, row_count: int, name: str) -> Tensor:
    """Return the only table's logits. Raise `ProbekitError` unless they are [1, rows, classes]."""
    if not (isinstance(logits, Tensor) and logits.shape[:-1] == (1, row_count)):
        actual = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ProbekitError(
            f"`predict` of {name} returned {actual}; expected logits "
            f"[tables, test rows, classes], here [1, {row_count}, classes]."
        )
    return logits[0]
