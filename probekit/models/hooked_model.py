"""A model whose hook points can be recorded and edited while it works on one task."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from probekit.errors import ProbekitError, check_type
from probekit.models.base import Encoder
from probekit.models.edits import Edit
from probekit.models.hook_points import HookPoint
from probekit.models.hooks import HookRunner
from probekit.models.inputs import ModelInput, make_task
from probekit.models.metadata import PREDICTIONS, Precision
from probekit.models.network_encoder import NetworkEncoder
from probekit.models.registry import load_encoder
from probekit.models.trace import Trace

type Metric = Callable[[Trace], Tensor]
_edits: ContextVar[tuple[tuple[HookedModel, Edit], ...]] = ContextVar("edits", default=())


class HookedModel:
    """A view of an adapter for one task at a time, in float32. Edits never reach its captures."""

    def __init__(self, encoder: NetworkEncoder) -> None:
        self.encoder = encoder.configure(Precision())
        self.info, self.device, self.network = encoder.info, encoder.device, encoder.network

    def __repr__(self) -> str:
        return f"<HookedModel of {self.encoder!r}>"

    @property
    def points(self) -> list[str]:
        """Every hook point's name."""
        return self.encoder.list_hook_points()

    def task(
        self, X_train: ArrayLike, y_train: ArrayLike, X_test: ArrayLike, *, grouped: bool = False
    ) -> ModelInput:
        """Return a prediction task.

        Args:
            X_train: An array or DataFrame [rows, columns], which may have categories and NaN.
            y_train: One label for each training row.
            X_test: The rows to predict, with the same columns.
            grouped: Whether TabPFN v2 packs columns as tabpfn does, instead of one in each token.

        Raises:
            ProbekitError: For invalid arrays, or a model that makes no predictions.
        """
        if PREDICTIONS in self.info.lacks:
            raise ProbekitError(f"{self.info.name} has no {PREDICTIONS}. Give it a `predict`.")
        return make_task(self.encoder, X_train, y_train, X_test, grouped=grouped)

    def table(self, values: ArrayLike, intervened: ArrayLike | None = None) -> ModelInput:
        """Return a table as probes see it: all rows are training rows, with a constant label.

        Args:
            values: An array or DataFrame [rows, variables].
            intervened: 0/1 flags of the same shape. The default is no intervention.

        Raises:
            ProbekitError: For invalid arrays.
        """
        labels = np.zeros(np.shape(values)[:1])
        return make_task(self.encoder, values, labels, None, intervened=intervened)

    @contextmanager
    def editing(self, *edits: Edit) -> Iterator[None]:
        """Apply the edits to this thread's runs within the block. Blocks may be nested.

        Raises:
            ProbekitError: If the model lacks an edit's hook point, or two edits replace one block.
        """
        self.encoder.validate_edits([*self._get_edits(), *edits])
        token = _edits.set((*_edits.get(), *((self, edit) for edit in edits)))
        try:
            yield
        finally:
            _edits.reset(token)

    @property
    def is_edited(self) -> bool:
        """Whether an `editing` block is active."""
        return bool(self._get_edits())

    def _get_edits(self) -> list[Edit]:
        return [edit for model, edit in _edits.get() if model is self]

    def _select_points(self, patterns: str | Iterable[str]) -> list[HookPoint]:
        patterns = [patterns] if isinstance(patterns, str) else list(patterns)
        names = self.encoder.expand_hook_points(patterns) if patterns else []
        return list(map(HookPoint.parse, names))

    def _run(self, task: ModelInput, runner: HookRunner, known_layers: list[Tensor]) -> Trace:
        logits = self.encoder.run_task(task, runner, known_layers)
        tensors = {point.name: tensor[0] for point, tensor in runner.recorded.items()}
        return Trace(self.encoder, task, tensors, logits, edited=self.is_edited)

    def _create_runner(
        self,
        task: ModelInput,
        points: list[HookPoint],
        last_layer: int,
        *,
        tracks_gradients: bool = False,
    ) -> HookRunner:
        check_type("task", task, ModelInput, "task")
        edits = [edit.resolve_columns(task.tokens_of) for edit in self._get_edits()]
        points = [*map(HookPoint, range(last_layer + 1)), *points]
        return HookRunner(points, edits, tracks_gradients=tracks_gradients)

    @torch.no_grad()
    def run(
        self,
        task: ModelInput,
        points: str | Iterable[str] = (),
        *,
        reuse: Trace | None = None,
        last_layer: int | None = None,
    ) -> Trace:
        """Run the model, and record every layer's output.

        Args:
            task: The result of `task` or `table`.
            points: The names or globs of other hook points to record.
            reuse: An unedited trace of the same task. TabPFN v2 to v2.6 keep its layers below the
                first edit, and other models compute them again.
            last_layer: The layer after which the pass ends. The default is the last.

        Raises:
            ProbekitError: For a hook point that the model lacks, or a `reuse` of another task.
        """
        last = self.info.depth if last_layer is None else last_layer
        (last,) = self.encoder.validate_layers([last])
        inner = [p for p in self._select_points(points) if p.layer <= last and not p.is_output]
        runner, known_layers = self._create_runner(task, inner, last), []
        if reuse is not None:
            if reuse.task is not task or reuse.edited or reuse.encoder.network is not self.network:
                raise ProbekitError("`reuse` must be this model's unedited trace of the same task.")
            # An edit of a layer's output needs nothing from inside its block.
            active = [*inner, *(point for point, _ in runner.edits)]
            limits = [point.layer + point.is_output for point in active]
            known_layers = reuse.layers[: min([last + 1, *limits, *runner.schedule])]
        return self._run(task, runner, known_layers)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def compute_gradients(
        self, task: ModelInput, metric: Metric, points: str | Iterable[str]
    ) -> tuple[Trace, dict[str, Tensor]]:
        """Differentiate a function of the trace, in one forward and one backward pass.

        Args:
            task: The result of `task` or `table`.
            metric: Maps the trace to a scalar tensor, as `lambda trace: trace.logits()[0, 1]`.
            points: The names or globs of the hook points.

        Returns:
            The trace, and each point's gradient in the shape of its activations. Edits apply.

        Raises:
            ProbekitError: For an unknown point, or a metric that is not a differentiable scalar.
        """
        selected = list(map(HookPoint.parse, self.encoder.expand_hook_points(points)))
        runner = self._create_runner(task, selected, self.info.depth, tracks_gradients=True)
        trace = self._run(task, runner, [])
        value = metric(trace)
        if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
            raise ProbekitError("`metric` must compute a scalar tensor from the trace's tensors.")
        inputs = {point.name: runner.recorded[point] for point in selected if point.name in trace}
        gradients = torch.autograd.grad(value, inputs, materialize_grads=True)
        return trace.detach(), {name: gradient[0] for name, gradient in gradients.items()}


def load_model(
    spec: str | Path | Encoder | None = None, *, device: str | torch.device = "auto"
) -> HookedModel:
    """Load any encoder but `raw`, to record and edit its hook points.

    Args:
        spec: As in `load_encoder`, or an encoder, which stays on its own device.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        ProbekitError: If the model cannot be loaded, or has no network.
    """
    if not isinstance(spec, Encoder):
        spec = load_encoder(spec, precision="float32", device=device)
    if not isinstance(spec, NetworkEncoder):
        raise ProbekitError(f"{spec.info.name} has no blocks. Choose another `encoder`.")
    return HookedModel(spec)
