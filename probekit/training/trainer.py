"""The training step that probes, pretraining and degrading share."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from probekit.compilation import GraphedFunction, should_capture_graphs
from probekit.data.batch import select_tables
from probekit.devices import fork_rng, require_memory, use_format
from probekit.distributed import DistributedContext
from probekit.errors import ProbekitError
from probekit.parallel import count_workers, parallel_map
from probekit.training.objective import Objective
from probekit.training.optimizers import Optimizer, Schedule, get_learning_rate_scale

_STREAM_COUNT = 8
_PARAMETER_COPIES = 5  # the weights, a batch's gradients twice, their sum, and the momentum
_INITIAL_LOSS_SCALE, _LOSS_SCALE_GROWTH = 2.0**12, 2 ** (1 / 500)


def require_parameter_memory(
    build: Callable[[], nn.Module], device: torch.device, hint: str
) -> None:
    """Raise `ProbekitError` if the module's weights, gradients and moments cannot fit `device`."""
    with torch.device("meta"):
        byte_count = sum(parameter.nbytes for parameter in build().parameters())
    require_memory(_PARAMETER_COPIES * byte_count, device, "The model", hint)


class Learner:
    """A model with its objective and optimizer.

    Args:
        name: For error messages.
        model: Maps a batch to the objective's `outputs`. It must be on its device.
        matrices: The parameters that Muon trains. AdamW trains the others.
        compute: The number format of the forward pass.
        is_pure: Whether the model has no side effect, randomness or host synchronization.
        seed: Of the randomness in a model that is not pure.
    """

    def __init__(
        self,
        name: str,
        model: nn.Module,
        objective: Objective,
        matrices: Iterable[nn.Parameter],
        *,
        steps: int,
        learning_rate: float,
        weight_decay: float,
        schedule: Schedule | None,
        compute: str = "float32",
        is_pure: bool = True,
        seed: int = 0,
    ) -> None:
        self.name, self.model, self.compute = name, model, compute
        self.steps, self.learning_rate, self.schedule = steps, learning_rate, schedule
        self.is_pure, self.seed = is_pure, seed
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        if not self.parameters:
            raise ProbekitError(f"{name} has no parameter to train. Add one.")
        self.device = self.parameters[0].device
        self.objective = objective.to(self.device)
        dtype = torch.float32 if compute == "float32" else torch.bfloat16
        self.optimizer = Optimizer(
            self.parameters, matrices, weight_decay=weight_decay, dtype=dtype
        )
        # One buffer holds all gradients and then the metrics, so one all-reduce sums them.
        sizes = [parameter.numel() for parameter in self.parameters]
        self.sums = torch.zeros(sum(sizes) + len(objective.metric_names), device=self.device)
        self.gradients, self.metrics = self.sums[: sum(sizes)], self.sums[sum(sizes) :]
        for parameter, gradient in zip(self.parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)
        scale = _INITIAL_LOSS_SCALE if compute == "float16" else 1.0
        self.loss_scale = torch.tensor(scale, device=self.device)
        self.step = 0
        self._unread_metrics: list[Tensor] = []

    def compute_gradients(self, batch: Any) -> Tensor:
        """Return this batch's term of `sums`."""
        with use_format(self.compute, self.device):
            outputs = self.model(batch)
        loss, metrics = self.objective.compute_loss(outputs, batch)
        scaled_loss = loss * self.loss_scale
        gradients = torch.autograd.grad(scaled_loss, self.parameters, materialize_grads=True)
        return torch.cat([*(gradient.flatten() for gradient in gradients), metrics.detach()])

    def prepare_update(self) -> None:
        """Do the part of the update that depends on the step's number."""
        self._unread_metrics.append(self.metrics.clone())
        scale = get_learning_rate_scale(self.schedule, self.step, self.steps)
        self.optimizer.learning_rate.fill_(self.learning_rate * scale)

    @torch.no_grad()
    def update(self) -> None:
        """Clip the summed gradients to norm 1, apply them, and clear them."""
        norm = self.gradients.norm() / self.loss_scale
        self.gradients.mul_((1 / (norm + 1e-6)).clamp_max(1) / self.loss_scale)
        if self.compute == "float16":  # an overflow zeroes this gradient and halves the scale
            self.gradients.nan_to_num_(0, 0, 0)
            self.loss_scale.mul_(torch.where(norm.isfinite(), _LOSS_SCALE_GROWTH, 0.5))
        self.optimizer.step()
        self.objective.observe(self.metrics)
        self.sums.zero_()

    def read_metrics(self) -> list[list[float]]:
        """Return the metrics of each step since the last call. The host waits for the device.

        Raises:
            ProbekitError: If one is not finite.
        """
        rows = torch.stack(self._unread_metrics).tolist() if self._unread_metrics else []
        self._unread_metrics = []
        for step, row in enumerate(rows, self.step - len(rows) + 1):
            if not math.isfinite(sum(row)):
                raise ProbekitError(
                    f"{self.name} has a loss of {row[0]} at step {step}. "
                    "Lower `learning_rate`, or try `precision=float32`."
                )
        return rows

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state. The caller stores the weights and the step."""
        scale = {"loss_scale": self.loss_scale.item()} if self.compute == "float16" else {}
        return {"optimiser": self.optimizer.state_dict()} | scale

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        self.optimizer.load_state_dict(state["optimiser"])
        if self.compute == "float16":
            self.loss_scale.fill_(state.get("loss_scale", _INITIAL_LOSS_SCALE))
        self.step = step


class Trainer:
    """Steps learners on the same batches. On a GPU, a step never makes the host wait.

    Pure learners run as CUDA graphs on concurrent streams, or on separate CPU cores.
    """

    def __init__(self, learners: Sequence[Learner], context: DistributedContext) -> None:
        self.learners, self.context, self.device = learners, context, learners[0].device
        self.workers = count_workers(self.device)
        self._accumulate_pure: Callable[..., None] = self._accumulate
        self._update_pure: Callable[..., None] = self._update
        self._streams: list[torch.cuda.Stream] = []
        if should_capture_graphs(self.device, learners[0].steps):
            self._accumulate_pure = GraphedFunction(self._accumulate, self.device)
            self._update_pure = GraphedFunction(self._update, self.device)
            count = min(len(learners), _STREAM_COUNT)
            self._streams = [torch.cuda.Stream(self.device) for _ in range(count)]

    def step(self, batches: Sequence[Any], learners: Sequence[Learner] | None = None) -> None:
        """Update `learners`, by default all, with the gradient that is summed over `batches`.

        A batch is a nested tuple or dict on the device. Each tensor's first axis is the tables.
        """
        learners = self.learners if learners is None else learners
        pure = [learner for learner in learners if learner.is_pure]
        impure = [learner for learner in learners if not learner.is_pure]
        for batch in batches if pure else ():
            self._accumulate_pure(pure, batch)
        for learner in impure:
            seed = (learner.seed * learner.steps + learner.step) * self.context.world_size
            with fork_rng(seed + self.context.rank, self.device):
                for batch in batches:
                    learner.sums += learner.compute_gradients(batch)
        for learner in learners:
            self.context.all_reduce(learner.sums)
            learner.prepare_update()
        self._update_pure(learners)
        for learner in learners:
            learner.objective.finish_step(learner.step)
            learner.step += 1

    @property
    def _is_parallel_over_learners(self) -> bool:
        return len(self.learners) > self.workers

    def _accumulate(self, learners: Sequence[Learner], batch: Any) -> None:
        # With few learners, each core takes some of the tables.
        table_count = next(len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
        count = 1 if self._is_parallel_over_learners else min(self.workers, table_count)
        bounds = [table_count * index // count for index in range(count + 1)]
        parts = [select_tables(batch, slice(*bounds[index : index + 2])) for index in range(count)]

        def accumulate(learner: Learner) -> None:
            for term in parallel_map(learner.compute_gradients, parts, count):
                learner.sums += term

        self._run_concurrently(accumulate, learners)

    def _update(self, learners: Sequence[Learner]) -> None:
        self._run_concurrently(Learner.update, learners)

    def _run_concurrently(
        self, function: Callable[[Learner], None], learners: Sequence[Learner]
    ) -> None:
        if len(self._streams) < 2:
            workers = self.workers if self._is_parallel_over_learners else 1
            list(parallel_map(function, learners, workers))
            return
        main_stream = torch.cuda.current_stream(self.device)
        streams = self._streams[: len(learners)]
        for stream in streams:
            stream.wait_stream(main_stream)
        for index, learner in enumerate(learners):
            with torch.cuda.stream(streams[index % len(streams)]):
                function(learner)
        for stream in streams:
            main_stream.wait_stream(stream)
