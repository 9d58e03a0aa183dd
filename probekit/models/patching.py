"""The effect of giving a hook point the activations of another task: exact, or estimated."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Literal, get_args

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.models import edits
from probekit.models.hook_points import HookPoint

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel
    from probekit.models.inputs import ModelInput
    from probekit.models.trace import Trace

Method = Literal["exact", "sampled", "attribution"]
MetricName = Literal["margin", "loss"]
type Location = tuple[str, int | None]  # a hook point, and its token or None for all
type Effect = tuple[str, int | None, float]  # a location, and the change in the metric
_LOCATIONS_PER_PASS = 10  # of the method `sampled`


@dataclass(frozen=True, eq=False)
class PatchingTask:
    """`y_test` are the targets of `task`, and `donor` is a task of the same shape."""

    task: ModelInput
    y_test: ArrayLike
    donor: ModelInput


def _compute_metric(
    metric: MetricName | Callable[[Trace], Tensor],
    y_test: ArrayLike,
    trace: Trace,
    logits: Tensor | None = None,
) -> Tensor:
    """Return `metric` of `trace`. A named metric reads `logits` in place of the trace's own."""
    if callable(metric):
        return metric(trace)
    return getattr(trace, f"compute_{metric}")(trace.logits() if logits is None else logits, y_test)


def select_points(model: HookedModel, points: str | Iterable[str] | None) -> list[str]:
    """Return the matching points that can be patched. None is each head, and each other part."""
    matched = [
        HookPoint.parse(name)
        for name in model.encoder.expand_hook_points("**" if points is None else points)
    ]
    selected = [point for point in matched if not point.weights]
    if points is None:
        selected = [
            point
            for point in selected
            if point.detail.startswith("head")
            or not (point.detail or point.is_output or point._replace(detail="head0") in matched)
        ]
    if not selected:
        raise ProbekitError(
            f"`points` selects no head, MLP or layer of {model.info.name}. Attention weights "
            "cannot be patched. Pass names or globs, such as *.output."
        )
    return [point.name for point in selected]


def compute_effects(
    model: HookedModel,
    example: PatchingTask,
    points: str | Iterable[str] | None = None,
    *,
    method: Method = "exact",
    metric: MetricName | Callable[[Trace], Tensor] = "margin",
    by_token: bool = False,
    seed: int = 0,
) -> Iterator[Effect]:
    """Yield the effects on one task. `probekit.measure_patching` documents the arguments.

    `seed` selects the rows of the method `sampled`.
    """
    if method not in get_args(Method):
        raise ProbekitError(f"`method` is {method!r}; expected exact, sampled or attribution.")
    if not callable(metric) and metric not in get_args(MetricName):
        raise ProbekitError(f"`metric` is {metric!r}; expected margin, loss or a function.")
    task, donor_task = example.task, example.donor
    if (task.features.shape, task.test_rows) != (donor_task.features.shape, donor_task.test_rows):
        raise ProbekitError(
            "`donor` must have as many training rows, test rows and columns as `task`."
        )
    names, evaluate = select_points(model, points), partial(_compute_metric, metric, example.y_test)
    # A user's metric or edit, and the keys and values of row attention, may need training rows.
    has_keys = any(name.endswith(("keys", "values")) for name in names)
    if not (callable(metric) or model.is_edited or has_keys):
        task, donor_task = model.encoder.cache_training_rows([task, donor_task])
    donor = model.run(donor_task, names)
    locations = [
        (name, token)
        for name in names
        if name in donor  # an active edit may skip a block
        for token in (range(donor[name].shape[1]) if by_token else [None])
    ]
    if method == "attribution":
        return _estimate_from_gradients(model, task, donor, locations, evaluate)
    if method == "sampled" and task is not example.task:  # the remaining rows are independent
        return _estimate_from_rows(model, task, donor, locations, evaluate, seed)
    return _measure_exactly(model, task, donor, locations, evaluate)


def _create_patch(location: Location, donor: Trace, rows: list[int] | None = None) -> edits.Edit:
    name, token = location
    return edits.patch(name, donor, tokens=None if token is None else [token], rows=rows)


@torch.no_grad()
def _measure_exactly(
    model: HookedModel,
    task: ModelInput,
    donor: Trace,
    locations: Sequence[Location],
    evaluate: Callable[[Trace], Tensor],
) -> Iterator[Effect]:
    clean = model.run(task)
    baseline, reuse = evaluate(clean), None if clean.edited else clean
    for location in locations:
        with model.editing(_create_patch(location, donor)):
            effect = evaluate(model.run(task, reuse=reuse)) - baseline
        yield *location, effect.item()


@torch.no_grad()
def _estimate_from_rows(
    model: HookedModel,
    task: ModelInput,
    donor: Trace,
    locations: Sequence[Location],
    evaluate: Callable[[Trace, Tensor], Tensor],
    seed: int,
) -> Iterator[Effect]:
    """Patch several locations in one pass, each in its own random subset of the test rows."""
    clean, generator = model.run(task), torch.Generator().manual_seed(seed)
    clean_logits = clean.logits()
    baseline, row_count = evaluate(clean, clean_logits), len(clean_logits)
    for group in batched(locations, min(_LOCATIONS_PER_PASS, row_count), strict=False):
        subsets = torch.randperm(row_count, generator=generator).tensor_split(len(group))
        rows_by_location = dict(zip(group, map(Tensor.tolist, subsets), strict=True))
        patches = [_create_patch(each, donor, rows) for each, rows in rows_by_location.items()]
        with model.editing(*patches):
            patched_logits = model.run(task, reuse=clean).logits()
        for location, rows in rows_by_location.items():
            logits = clean_logits.clone()
            logits[rows] = patched_logits[rows]
            yield *location, (evaluate(clean, logits) - baseline).item() * row_count / len(rows)


def _estimate_from_gradients(
    model: HookedModel,
    task: ModelInput,
    donor: Trace,
    locations: Sequence[Location],
    evaluate: Callable[[Trace], Tensor],
) -> Iterator[Effect]:
    clean, gradients = model.compute_gradients(task, evaluate, {name for name, _ in locations})
    effects = {
        name: ((donor[name] - clean[name]) * gradient).sum((0, 2)).cpu()
        for name, gradient in gradients.items()
    }
    for name, token in locations:
        yield name, token, (effects[name].sum() if token is None else effects[name][token]).item()
