"""Random weights and inert blocks for any torch module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from probekit.devices import fork_rng
from probekit.models.hooks import find_first_tensor, map_first_tensor


@torch.no_grad()
def redraw_parameters(module: nn.Module, seed: int) -> None:
    """Replace every parameter of a module on the CPU, independently of its current value.

    torch's own layers get torch's initialization, also where a model starts them at zero. Any other
    bias becomes 0, a vector named `weight` becomes 1, and the rest is drawn with unit-norm rows.
    """
    with fork_rng(seed):
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif parameter.ndim == 0 or (parameter.ndim == 1 and name.endswith("weight")):
                parameter.fill_(1)
            else:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
        for submodule in module.modules():
            for base in type(submodule).__mro__:
                if base.__module__.startswith("torch.nn") and "reset_parameters" in vars(base):
                    vars(base)["reset_parameters"](submodule)
                    break


def _normalize_input(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    cells: Any = find_first_tensor((args, kwargs))
    normalized: Tensor = layer_norm(cells, cells.shape[-1:])
    return map_first_tensor(normalized.type_as, forward(*args, **kwargs))


def bypass_block(block: nn.Module) -> None:
    """Make a block return its normalized input, in the containers of its usual output."""
    block.forward = partial(_normalize_input, block.forward)
