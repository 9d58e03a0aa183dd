"""Muon for hidden weight matrices, AdamW for the rest, and their learning-rate schedules."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

Schedule = Literal["cosine", "trapezoid"]
# A large square matrix is orthogonalized in blocks of rows, for a fifth of the work.
_MIN_SIZE_TO_SPLIT, _BLOCK_COUNT = 256, 4

_BETA_1, _BETA_2 = 0.9, 0.999


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of stacked matrices towards 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-12)
    for _ in range(5):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        result = torch.baddbmm(result, polynomial, result, beta=3.4445)
    return result


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum, scaled so that AdamW's learning rates carry over.

    torch's own Muon takes one matrix at a time in bfloat16, which CPUs without bfloat16 units
    emulate some fifty times slower. This one stacks equal shapes, and iterates in `dtype`.
    """

    def __init__(
        self, matrices: Iterable[Tensor], *, lr: Tensor, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})
        self.dtype = dtype
        self.matrices_by_shape: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        for matrix in self.param_groups[0]["params"]:
            self.matrices_by_shape[tuple(matrix.shape)].append(matrix)
            self.state[matrix]["velocity"] = torch.zeros_like(matrix)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for shape, matrices in self.matrices_by_shape.items():
            gradients = [matrix.grad for matrix in matrices]
            velocities = [self.state[matrix]["velocity"] for matrix in matrices]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            directions = torch.stack(gradients).lerp(torch.stack(velocities), group["momentum"])
            if shape[0] == shape[1] >= _MIN_SIZE_TO_SPLIT and shape[0] % _BLOCK_COUNT == 0:
                directions = directions.view(-1, shape[0] // _BLOCK_COUNT, shape[1])
            updates = orthogonalize(directions.to(self.dtype)).reshape(-1, *shape).contiguous()
            updates = updates.float() * (group["lr"] * (0.2 * math.sqrt(max(shape))))
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(matrices, updates.unbind())


class AdamW(torch.optim.Optimizer):
    """AdamW with torch's default betas. torch's own class breaks a compiled graph at each step."""

    def __init__(self, parameters: Sequence[Tensor], *, lr: Tensor, weight_decay: float) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        for parameter in parameters:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.state[parameter] = {"step": parameter.new_zeros(())} | moments

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parameters = group["params"]
        steps, means, squares = (
            [self.state[parameter][name] for parameter in parameters]
            for name in ("step", "exp_avg", "exp_avg_sq")
        )
        torch._foreach_add_(steps, 1)
        gradients = [parameter.grad for parameter in parameters]
        torch._foreach_lerp_(means, gradients, 1 - _BETA_1)
        torch._foreach_lerp_(squares, torch._foreach_mul(gradients, gradients), 1 - _BETA_2)
        corrections = [-(steps[0] * math.log(beta)).expm1() for beta in (_BETA_1, _BETA_2)]
        denominators = torch._foreach_sqrt(torch._foreach_div(squares, corrections[1]))
        torch._foreach_add_(denominators, 1e-8)
        updates = torch._foreach_div(means, denominators)
        torch._foreach_mul_(updates, group["lr"] / corrections[0])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(parameters, updates)


class Optimizer:
    """Muon on `matrices` and AdamW on the other `parameters`, stepped together.

    `learning_rate` is a tensor, so that a CUDA graph reads its current value.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        matrices: Iterable[nn.Parameter],
        *,
        weight_decay: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.learning_rate = rate = parameters[0].new_zeros(())
        selected = set(matrices)
        self.parts: list[torch.optim.Optimizer] = []
        if hidden := [p for p in parameters if p in selected]:
            self.parts.append(Muon(hidden, lr=rate, weight_decay=weight_decay, dtype=dtype))
        if others := [p for p in parameters if p not in selected]:
            self.parts.append(AdamW(others, lr=rate, weight_decay=weight_decay))

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        """Load the moments. The hyperparameters depend on the device, and stay as they are."""
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(part.state_dict() | {"state": state["state"]})
            part.param_groups[0]["lr"] = self.learning_rate
            for entry in part.state.values():  # torch leaves a step count on the CPU
                entry |= {name: each.to(self.learning_rate.device) for name, each in entry.items()}


def get_learning_rate_scale(schedule: Schedule | None, step: int, step_count: int) -> float:
    """Return the fraction of the peak learning rate at a step, counted from 0."""
    if schedule is None:
        return 1.0
    if schedule == "cosine":
        return (1 + math.cos(math.pi * step / step_count)) / 2
    warmup_steps = min(50, step_count / 10)
    return min(1.0, (step + 1) / warmup_steps, (step_count - step) / (0.5 * step_count))
