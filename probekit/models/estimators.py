"""Record and edit a fitted stock estimator, with its own preprocessing and ensemble."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models.edits import Edit, validate_edits
from probekit.models.estimator_members import Ensemble, NetworkCall, open_ensemble
from probekit.models.hook_points import HookPoint, expand_patterns
from probekit.models.hooks import Hook, HookRunner, attach_hooks
from probekit.models.inputs import TokenMap, name_tokens
from probekit.models.sites import PassShape, Sites, make_pass_hooks
from probekit.models.tabpfn.embedding import count_thinking_rows
from probekit.models.trace import Recording


class MemberTrace(Recording):
    """The hook points of one ensemble member, which has its own order of columns and classes."""

    def __init__(self, ensemble: Ensemble, network: Any, call: NetworkCall, index: int) -> None:
        self.member = call.members[index]
        super().__init__({}, f"{type(ensemble.estimator).__name__}, member {self.member}")
        self._ensemble, self._network = ensemble, network
        self._features_RC, self._train_row_count = call.features_BRC[index], call.train_row_count

    @cached_property
    def task(self) -> TokenMap:  # type: ignore[override]
        """It is computed on first use, because that runs the member's preprocessing again."""
        groups = self._ensemble.group_inputs(self._network, self._features_RC)
        first = count_thinking_rows(self._network)
        return TokenMap(
            tokens=name_tokens(groups, self._ensemble.name_inputs(self.member)),
            train_rows=slice(first, first + self._train_row_count),
            test_rows=slice(first + self._train_row_count, first + len(self._features_RC)),
        )

    def find_tokens(self, *columns: str) -> list[int]:
        """Like `task.tokens_of`, but a column that this member has dropped has no tokens."""
        held = {column for group in self.task.tokens for column in group}
        dropped = set(self._ensemble.column_names) - held
        return self.task.tokens_of(*(column for column in columns if column not in dropped))


class _MemberRunner(HookRunner):
    """Each table of the pass belongs to one member, and has that member's tokens."""

    traces: Sequence[MemberTrace] = ()

    def apply_edit(self, edit: Edit, tensor: Tensor) -> Tensor:
        pairs = zip(self.traces, tensor, strict=True)
        return torch.stack([edit.resolve_columns(t.find_tokens).apply(cells) for t, cells in pairs])


def _list_stages(sites: Sites) -> list[list[int]]:
    def get_block_kind(layer: int) -> tuple[type, str]:
        return type(sites[HookPoint(layer)].module), sites[HookPoint(layer)].layout

    layers = [point.layer for point in sites if point.is_output][1:]
    return [list(group) for _, group in groupby(layers, get_block_kind)]


def _make_chunk_guards(sites: Sites) -> Iterator[Hook]:
    """Yield hooks that fail when a block runs twice, as it does on chunks of its input."""
    called_layers = set()

    def count_call(layer: int, _: Any) -> None:
        if layer in called_layers:
            raise ProbekitError(
                "The estimator runs its blocks in several parts, which cannot be traced. Use fewer "
                "rows, a smaller batch_size, or no more classes than the model has."
            )
        called_layers.add(layer)

    for point, site in sites.items():
        if point.is_output and point.layer:
            yield Hook(site.module, "input", partial(count_call, point.layer))


class _NetworkTracer:
    """Attaches the hooks of each forward pass of one network, and collects its members' traces."""

    def __init__(
        self,
        ensemble: Ensemble,
        network: Any,
        patterns: Sequence[str],
        edits: Sequence[Edit],
        traces: list[MemberTrace],
    ) -> None:
        self.ensemble, self.network, self.edits, self.traces = ensemble, network, edits, traces
        self.sites, self.pass_hooks = ensemble.sites[network], ExitStack()
        self.points = self._select_points(patterns) if patterns else []
        validate_edits(
            edits, lambda point: self._select_points(point.name), _list_stages(self.sites)
        )

    def _select_points(self, patterns: str | Sequence[str]) -> list[HookPoint]:
        names, title = [point.name for point in self.sites], type(self.ensemble.estimator).__name__
        return list(map(HookPoint.parse, expand_patterns(patterns, names, title)))

    def start_pass(self, arguments: tuple[Any, Any]) -> Any:
        self.pass_hooks.close()  # after a pass that raised an exception
        self.runner = runner = _MemberRunner(self.points, self.edits)
        call = self.ensemble.prepare_call(self.network, *arguments, runner)
        table_count, row_count, _ = call.features_BRC.shape
        runner.traces = [
            MemberTrace(self.ensemble, self.network, call, i) for i in range(table_count)
        ]
        shape = PassShape(table_count, row_count + count_thinking_rows(self.network))
        hooks = [*_make_chunk_guards(self.sites), *make_pass_hooks(self.sites, shape, runner)]
        self.pass_hooks.enter_context(attach_hooks(hooks))
        return arguments

    def end_pass(self, _: Any) -> None:
        self.pass_hooks.close()
        for index, trace in enumerate(self.runner.traces):
            trace._tensors = {p.name: tensor[index] for p, tensor in self.runner.recorded.items()}
        by_member = {trace.member: trace for trace in (*self.traces, *self.runner.traces)}
        self.traces[:] = [by_member[member] for member in sorted(by_member)]


@contextmanager
def trace_estimator(
    estimator: Any, points: str | Iterable[str] = "*.output", *, edits: Sequence[Edit] = ()
) -> Iterator[list[MemberTrace]]:
    """Record and edit the predictions that this thread makes with `estimator` inside the block.

    Without edits they are bit-identical to the estimator's own. The exception is a table that is
    large enough for TabPFN to chunk it: v3, v3.5 and points inside a block turn chunking off.

    Args:
        estimator: A fitted `TabPFNClassifier`, `TabPFNRegressor` or `TabICLClassifier`.
        points: The names or globs of the hook points to record.
        edits: Applied to every member. Column names in `tokens` select each member's own tokens.

    Yields:
        A list that holds, after each prediction, one trace for each ensemble member.

    Raises:
        ProbekitError: For an unfitted or unsupported estimator, or a point that its model lacks.
    """
    ensemble, patterns = (
        open_ensemble(estimator),
        [points] if isinstance(points, str) else [*points],
    )
    traces: list[MemberTrace] = []
    with ExitStack() as stack:
        stack.enter_context(ensemble.track_members())
        for network in ensemble.sites:
            tracer = _NetworkTracer(ensemble, network, patterns, edits, traces)
            hooks = (
                Hook(network, "input", tracer.start_pass),
                Hook(network, "output", tracer.end_pass),
            )
            stack.enter_context(attach_hooks(hooks))
            stack.enter_context(tracer.pass_hooks)
        yield traces
