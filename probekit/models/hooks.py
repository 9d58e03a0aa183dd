"""The hook runner: records and edits the tensors at hook points during one forward pass."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from probekit.models.edits import Edit
from probekit.models.hook_points import HookPoint

type Side = Literal["input", "output"]
_registration_lock = threading.Lock()  # torch numbers its hooks with an unguarded counter


class HookRunner:
    """The state of one pass. An adapter calls `visit` with each hook point's tensor [B, ...].

    With `tracks_gradients`, every recorded tensor is a node of the autograd graph.
    """

    def __init__(
        self,
        points: Iterable[HookPoint],
        edits: Sequence[Edit] = (),
        *,
        tracks_gradients: bool = False,
    ) -> None:
        self.points, self.tracks_gradients = list(points), tracks_gradients
        self.edits = [(edit.point, edit) for edit in edits if edit.change is not None]
        self.schedule = {layer: blocks for edit in edits for layer, blocks in edit.schedule.items()}
        self.recorded: dict[HookPoint, Tensor] = {}
        self.is_paused = False  # while a block runs whose output is discarded

    def list_active_points(self) -> list[HookPoint]:
        """Return the points that are recorded or edited."""
        return [*self.points, *(point for point, _ in self.edits)]

    def list_inner_points(self, layer: int) -> list[HookPoint]:
        """Return the active points inside block `layer`."""
        return [
            each for each in self.list_active_points() if each.layer == layer and not each.is_output
        ]

    def get_blocks(self, layer: int) -> tuple[int, ...]:
        """Return the blocks that run, in order, to compute `layer` from the layer below."""
        return self.schedule.get(layer, (layer,))

    def find_last_layer(self) -> int:
        """Return the layer after which every point has been recorded."""
        layers = [point.layer for point in self.points]
        for layer, blocks in self.schedule.items():
            if any(point.layer in blocks and not point.is_output for point in self.points):
                layers.append(layer)
        return max(layers)

    def apply_edit(self, edit: Edit, tensor: Tensor) -> Tensor:
        return torch.stack([edit.apply(table) for table in tensor])

    def visit(self, point: HookPoint, tensor: Tensor) -> Tensor:
        """Apply the point's edits, record the result if it was requested, and return it.

        The result is `tensor` itself exactly if the model may continue with its own copy.
        """
        if self.is_paused:
            return tensor
        for edited_point, edit in self.edits:
            if edited_point == point:
                tensor = self.apply_edit(edit, tensor)
        if point in self.points:
            if self.tracks_gradients:
                tensor = tensor.clone().requires_grad_()
            self.recorded[point] = tensor
        return tensor


class Hook(NamedTuple):
    """`transform` replaces a module's (args, kwargs) or its output, unless it returns None."""

    module: nn.Module
    side: Side
    transform: Callable[[Any], Any]


def find_first_tensor(tree: Any) -> Tensor | None:
    """Return the first tensor in nested tuples, lists and dicts."""
    return next((leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)), None)


def map_first_tensor[Tree](function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Return a copy of the containers in `tree`, with `function` applied to its first tensor."""
    leaves, structure = tree_flatten(tree)
    index = [isinstance(leaf, Tensor) for leaf in leaves].index(True)
    leaves[index] = function(leaves[index])
    return tree_unflatten(leaves, structure)


def _call_hook(hook: Hook, thread_id: int, module: nn.Module, *arguments: Any) -> Any:
    if threading.get_ident() != thread_id or module is not hook.module:
        return None
    return hook.transform(arguments if hook.side == "input" else arguments[-1])


@contextmanager
def attach_hooks(hooks: Iterable[Hook]) -> Iterator[None]:
    """Attach hooks for the duration of a block. They ignore the calls of other threads."""
    with ExitStack() as stack:
        with _registration_lock:
            for hook in hooks:
                function = partial(_call_hook, hook, threading.get_ident())
                if hook.side == "input":
                    handle = hook.module.register_forward_pre_hook(function, with_kwargs=True)
                elif (
                    isinstance(hook.module, nn.TransformerEncoderLayer)
                    and not hook.module._forward_hooks
                ):
                    # A hook of its own would disable the layer's fused kernel.
                    handle = register_module_forward_hook(function)
                else:
                    handle = hook.module.register_forward_hook(function)
                stack.enter_context(handle)
        yield
