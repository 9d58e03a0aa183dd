"""The adapter for a user's own torch module."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from probekit.config import compute_fingerprint
from probekit.data.batch import TableBatch
from probekit.devices import configure_malloc, select_device
from probekit.errors import ProbekitError, check_type
from probekit.models import edits
from probekit.models.hook_points import OUTPUT, HookPoint, match_names
from probekit.models.hooks import Hook, HookRunner, attach_hooks, find_first_tensor
from probekit.models.inputs import TARGET_INDEX, ModelInput, TokenColumns
from probekit.models.metadata import IN_MEMORY, PREDICTIONS
from probekit.models.site_encoder import SiteEncoder, make_example_batch, require_logits
from probekit.models.sites import Layout, PassShape, Site
from probekit.plugins import digest_code

# By spec, so that a study can build the controls of an encoder that has no importable name.
LIVE_ENCODERS: WeakValueDictionary[str, ModuleEncoder] = WeakValueDictionary()
_EXAMPLE_SHAPES = (2, 11, 5), (3, 13, 7)  # no layout of one has the sizes of another layout
_forward_lock = threading.RLock()  # a user's module need not be thread-safe


class ModuleEncoder(SiteEncoder):
    """A frozen copy of any torch module, in evaluation mode.

    Each layer's module must be called once in a pass. The first tensor of its output must be
    [tables, rows, variables, width], with at most one extra token after the variables, or
    [tables, rows, width]. Variables may precede rows, and the first two axes may be merged.

    Args:
        module: It must accept any number of tables, rows and variables.
        layers: The paths or globs of the submodules whose outputs are layers 0, 1 and so on.
        forward: Calls the module that it is given on a `TableBatch`. The default passes
            `batch.values`: z-scores [tables, rows, variables].
        parts: More hook points. `{"mlp": "ffn"}` makes the output of layer 3's `ffn` `3.mlp`.
        predict: Takes the module, z-scores [tables, rows, variables] and the classes
            [tables, training rows] of the first rows. It returns the other rows' logits
            [tables, test rows, classes]. Predictions, gradients and their studies require it.
        accepts_missing: Whether a missing cell is passed as NaN, and not as its column's mean.
        name: For figures and directories. The default is the name of the module's class.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        ProbekitError: If a path matches nothing, or if on example tables `forward` fails or a
            layer has another shape or is out of order.
    """

    is_thread_safe = False

    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[str],
        forward: Callable[[Any, TableBatch], Any] = lambda module, batch: module(batch.values),
        *,
        parts: Mapping[str, str] | None = None,
        predict: Callable[[Any, Tensor, Tensor], Tensor] | None = None,
        accepts_missing: bool = False,
        name: str | None = None,
        device: str | torch.device = "auto",
    ) -> None:
        check_type("module", module, nn.Module)
        configure_malloc()
        selected_device = select_device(device)
        network = copy.deepcopy(module).eval().to(selected_device)
        self._forward, self._predict, self.accepts_missing = forward, predict, accepts_missing
        paths = _find_paths(network, [layers] if isinstance(layers, str) else layers, parts or {})
        # The module is inspected on a copy, because a pass may change its attributes.
        layouts = _infer_layouts(copy.deepcopy(network), paths, forward, selected_device)
        self._has_extra_token = any(extra for _, extra, _ in layouts.values())
        sites = {
            point: Site(network.get_submodule(paths[point]), "output", layout)
            for point, (layout, _, _) in layouts.items()
        }
        classes = dict.fromkeys(type(submodule) for submodule in network.modules())
        code = [forward, predict, *(c for c in classes if not c.__module__.startswith("torch."))]
        identity = [digest_code(each) for each in code if each], [*paths.values()], accepts_missing
        super().__init__(
            network,
            sites,
            name=name or type(module).__name__,
            spec="",
            device=selected_device,
            identity=compute_fingerprint(identity),
            lacks=() if predict else (PREDICTIONS,),
        )
        self.info = self.info.model_copy(update={"spec": IN_MEMORY + self.info.weights})
        # Copies inherit the reference, and so keep the entry alive. Equal encoders share one.
        self._registered = _Reference(LIVE_ENCODERS.setdefault(self.info.spec, self))

    def run(self, batch: TableBatch, runner: HookRunner) -> None:
        shape = PassShape(*batch.values.shape[:2])
        with _forward_lock:
            call = partial(self._forward, self.network, batch)
            self.call_with_hooks(call, shape, runner, ends_early=True)

    def pack_columns(
        self, values_RV: Tensor, flags_RV: Tensor | None, *, grouped: bool
    ) -> tuple[Tensor, TokenColumns]:
        tokens: TokenColumns = [(index,) for index in range(values_RV.shape[1])]
        return values_RV, tokens + [(TARGET_INDEX,)] * self._has_extra_token

    def run_task(
        self, task: ModelInput, runner: HookRunner, known_layers: Sequence[Tensor] = ()
    ) -> Tensor | None:
        values_BRV, labels_BN = task.features.transpose(0, 1), task.labels.T.long()
        if task.flags is not None:
            self.run(TableBatch(values_BRV, task.flags[None], labels_BN), runner)
            return None
        assert self._predict is not None
        call = partial(self._predict, self.network, values_BRV.clone(), labels_BN)
        ends_early, shape = runner.find_last_layer() < self.info.depth, values_BRV.shape[:2]
        with _forward_lock:
            logits = self.call_with_hooks(call, PassShape(*shape), runner, ends_early=ends_early)
        test_row_count = shape[1] - labels_BN.shape[1]
        return None if ends_early else require_logits(logits, test_row_count, self.info.name)

    def decode(self, task: ModelInput, cells_RTW: Tensor) -> Tensor:
        """The head has no name, so the whole model runs with `cells_RTW` as its last layer."""
        last = HookPoint(self.info.depth)
        replacement = edits.patch(last.name, {last.name: cells_RTW})
        logits = self.run_task(task, HookRunner([last], [replacement]))
        assert logits is not None
        return logits


class _Reference:
    """Holds an object that `deepcopy` does not copy."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __deepcopy__(self, memo: Any) -> _Reference:
        return self


def _find_paths(
    network: nn.Module, patterns: Sequence[str], parts: Mapping[str, str]
) -> dict[HookPoint, str]:
    """Return the path of each hook point's module."""
    names, layers = [name for name, _ in network.named_modules() if name], []
    for pattern in patterns or [""]:
        if not (matches := match_names(pattern, names)):
            raise ProbekitError(
                f"`layers` has {pattern!r}, which matches no submodule. "
                f"Use paths such as {', '.join(names[:12])}."
            )
        layers += matches
    paths = {HookPoint(layer): path for layer, path in enumerate(dict.fromkeys(layers))}
    blocks = list(paths.items())[1:]
    for part, suffix in parts.items():
        found = {
            HookPoint.parse(f"{point.layer}.{part}"): f"{path}.{suffix}"
            for point, path in blocks
            if f"{path}.{suffix}" in names
        }
        if not found or any(point.part == OUTPUT or point.weights for point in found):
            raise ProbekitError(
                f"`parts` maps {part!r} to {suffix!r}; expected a name other than {OUTPUT} and "
                "weights, and the path of a submodule within a layer from 1 on."
            )
        paths |= found
    return paths


def _match_layout(shape: Sequence[int], sizes: Sequence[int]) -> tuple[Layout, int, int] | None:
    """Return the layout, the number of extra tokens and the width of an output."""
    (tables, rows, variables), leading = sizes, tuple(shape[:-1])
    if leading in ((tables, rows), (tables * rows,)):
        return "BRW", 0, shape[-1]
    for extra, tokens in enumerate((variables, variables + 1)):
        if leading in ((tables, rows, tokens), (tables * rows, tokens)):
            return "BRTW", extra, shape[-1]
        if leading in ((tables, tokens, rows), (tables * tokens, rows)):
            return "BTRW", extra, shape[-1]
    return None


@torch.no_grad()
def _record_shapes(
    network: nn.Module, paths: Mapping[HookPoint, str], call: Callable[[], Any]
) -> dict[HookPoint, list[int]]:
    """Return the shape of each point's tensor during `call`, in the order of their calls."""
    calls: list[tuple[HookPoint, list[int]]] = []

    def save_shape(point: HookPoint, output: Any) -> None:
        calls.append((point, list(getattr(find_first_tensor(output), "shape", []))))

    with attach_hooks(
        Hook(network.get_submodule(path), "output", partial(save_shape, point))
        for point, path in paths.items()
    ):
        call()
    points = [point for point, _ in calls]
    for point, path in paths.items():
        if points.count(point) != 1:
            raise ProbekitError(
                f"`forward` called {path} {points.count(point)} times; expected once. It must use "
                "the module that it is given, and a container needs a glob such as blocks.*."
            )
    if [point.layer for point in points] != sorted(point.layer for point in points):
        order = ", ".join(paths[point] for point in points if point.is_output)
        raise ProbekitError(f"`layers` must be in the order in which they run: {order}.")
    return dict(calls)


def _infer_layouts(
    network: nn.Module,
    paths: Mapping[HookPoint, str],
    forward: Callable[[Any, TableBatch], Any],
    device: torch.device,
) -> dict[HookPoint, tuple[Layout, int, int]]:
    layouts: dict[HookPoint, tuple[Layout, int, int]] = {}
    for sizes in _EXAMPLE_SHAPES:
        call = partial(forward, network, make_example_batch(sizes, device))
        try:
            shapes = _record_shapes(network, paths, call)
        except ProbekitError:
            raise
        except Exception as error:  # it is the user's code
            raise ProbekitError(
                f"`forward` failed on tables of shape {list(sizes)}, as [tables, rows, variables]: "
                f"{type(error).__name__}: {error}"
            ) from error
        for point, shape in shapes.items():
            layout = _match_layout(shape, sizes)
            if layout is None or layouts.setdefault(point, layout) != layout:
                raise ProbekitError(
                    f"{paths[point]} has output shape {shape} on tables of shape {list(sizes)}; "
                    "expected [tables, rows, variables, width] or [tables, rows, width], "
                    "with a fixed width."
                )
    return layouts
