"""torch.compile and CUDA graphs, for jobs that are long enough to repay them."""

import os
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

COMPILE_VARIABLE = "PROBEKIT_COMPILE"
_MIN_TABLES_TO_COMPILE = 200_000  # compilation takes about a minute
_MIN_STEPS_FOR_GRAPHS = 100
_MAX_GRAPHS = 256


def should_compile(device: torch.device, table_count: int) -> bool:
    """Return whether to compile a job that processes `table_count` tables."""
    if (choice := os.environ.get(COMPILE_VARIABLE)) is not None:
        return choice == "1"
    return device.type == "cuda" and table_count >= _MIN_TABLES_TO_COMPILE


def should_capture_graphs(device: torch.device, step_count: int) -> bool:
    """Return whether to run the steps of a job as CUDA graphs."""
    is_allowed = device.type == "cuda" and os.environ.get(COMPILE_VARIABLE) != "0"
    return is_allowed and step_count >= _MIN_STEPS_FOR_GRAPHS


def assume_constant_result[Function](function: Function) -> Function:
    """Like `torch.compiler.assume_constant_result`, which takes seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@cache
def compile_dynamic(function: Callable[..., Any], *axis_counts: int) -> Callable[..., Any]:
    """Compile `function` once for all sizes of the first `axis_counts[i]` axes of argument i."""
    compiled = torch.compile(function)

    def call(*arguments: Any) -> Any:
        for argument, axis_count in zip(arguments, axis_counts, strict=True):
            if argument is not None and axis_count:
                torch._dynamo.maybe_mark_dynamic(argument, list(range(axis_count)))
        return compiled(*arguments)

    return call


class GraphedFunction:
    """Replays a function as a CUDA graph, with one graph for each shape of its arguments.

    The function must return nothing, write only to existing tensors, and never synchronize. Its
    arguments are nested containers of tensors and hashable constants. The first call with a shape
    runs eagerly, and the second captures the graph.
    """

    def __init__(self, function: Callable[..., None], device: torch.device) -> None:
        self.function, self.device = function, device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.seen_keys: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Any]]] = {}
        self.buffers: dict[Hashable, Tensor] = {}

    def __call__(self, *arguments: Any) -> None:
        leaves, structure = tree_flatten(arguments)
        key = (structure, *((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in leaves))
        if key in self.seen_keys and key not in self.graphs and len(self.graphs) < _MAX_GRAPHS:
            inputs = [self._get_static_input(*item) for item in enumerate(leaves)]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self.stream):
                graph.capture_begin(self.pool, capture_error_mode="thread_local")
                try:
                    self.function(*tree_unflatten(inputs, structure))
                finally:
                    graph.capture_end()
            self.graphs[key] = graph, inputs
        if key in self.graphs:
            graph, inputs = self.graphs[key]
            for static_input, leaf in zip(inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static_input.copy_(leaf)
            graph.replay()
            return
        # Libraries initialize their workspaces per stream, so warm up on the capturing stream.
        self.seen_keys.add(key)
        current_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current_stream)
        with torch.cuda.stream(self.stream):
            self.function(*arguments)
        current_stream.wait_stream(self.stream)

    def _get_static_input(self, index: int, leaf: Any) -> Any:
        """Return a view of a buffer that the graphs of all shapes share for this argument."""
        if not isinstance(leaf, Tensor):
            return leaf
        buffer = self.buffers.get((index, leaf.dtype))
        if buffer is None or len(buffer) < leaf.numel():
            buffer = self.buffers[index, leaf.dtype] = leaf.new_empty(leaf.numel() * 3 // 2)
        return buffer[: leaf.numel()].view(leaf.shape)
