"""An encoder's feature attention, read as a graph with no training."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Literal

import numpy as np

from probekit.baselines.base import Fit
from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError
from probekit.models.hook_points import WEIGHTS, HookPoint

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel

# Which end of an edge does the attending.
Direction = Literal["effect", "cause"]


def compute_attention_maps(
    model: HookedModel, values: Floats, intervened: Bools, layers: Sequence[int]
) -> Floats:
    """Return the row-averaged attention of variable i to variable j, as [layers, heads, i, j]."""
    task, names = (
        model.table(values, intervened),
        [f"{n}.feature_attention.weights" for n in layers],
    )
    trace = model.run(task, names, last_layer=max(layers))
    maps = [trace[name][task.train_rows, :, :-1, :-1].mean(0).cpu().numpy() for name in names]
    return np.array(maps, dtype=float)


def convert_to_edge_scores(attention: Floats, direction: Direction) -> Floats:
    """Edge scores from 0 to 1. They rank edges, and are not probabilities."""
    scores = (attention.T if direction == "effect" else attention) * (1 - np.eye(len(attention)))
    return scores / max(scores.max(), 1e-300)


@cache
def attention_readout(spec: str | None, layer: int, head: int | None, direction: Direction) -> Fit:
    """Return a baseline that reads `head` in `layer` of the encoder `spec`. None averages heads."""
    from probekit.models.hooked_model import load_model

    model = load_model(spec, device="cpu")
    model.encoder.validate_point(HookPoint(layer, "feature_attention", WEIGHTS))
    head_count = len(model.encoder.expand_hook_points(f"{layer}.feature_attention.head*"))
    if head is not None and not 0 <= head < head_count:
        raise ProbekitError(f"There is no head {head}. Choose `head` from 0-{head_count - 1}.")

    def fit(values: Floats, intervened: Bools, _: object) -> Floats:
        (heads,) = compute_attention_maps(model, values, intervened, [layer])
        return convert_to_edge_scores(heads.mean(0) if head is None else heads[head], direction)

    return fit
