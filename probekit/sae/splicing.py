"""The model's own prediction loss when an autoencoder replaces a hook point."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from probekit.data.tables import Bools, Floats, Table
from probekit.metrics.bootstrap import Estimate, bootstrap_function
from probekit.models.base import Encoder
from probekit.models.edits import Edit
from probekit.models.hooked_model import HookedModel
from probekit.models.metadata import PREDICTIONS
from probekit.models.network_encoder import NetworkEncoder
from probekit.sae.model import SparseAutoencoder

_MAX_ROWS = 200
_MIN_ABLATION_EFFECT = 1e-4  # in nats; below it, the recovered fraction is undefined


def _make_classification_task(table: Table) -> tuple[Floats, Bools] | None:
    """Split the most predictable variable at its median. Return the others, and the labels."""
    rows: NDArray[np.intp] = np.flatnonzero(~table.intervened.any(1))
    values = table.values[np.random.default_rng(0).permutation(rows)[:_MAX_ROWS]]
    if len(values) < 4 or (values := values[:, values.std(0) > 0]).shape[1] < 2:
        return None
    correlations = np.corrcoef(rankdata(values, axis=0).T) - np.eye(values.shape[1])
    target = abs(correlations).max(0).argmax()
    labels = values[:, target] > np.median(values[:, target])
    has_both_classes = len(set(labels[: len(labels) // 2])) == 2
    return (np.delete(values, target, 1), labels) if has_both_classes else None


@np.errstate(divide="ignore", invalid="ignore")
def _add_recovered_fraction(losses: dict[str, Floats]) -> dict[str, Floats]:
    effect = losses["ablated"] - losses["intact"]
    recovered = (losses["ablated"] - losses["spliced"]) / effect
    return losses | {"recovered": np.where(effect > _MIN_ABLATION_EFFECT, recovered, np.nan)}


def measure_splice(
    encoder: Encoder,
    edits: Sequence[Edit],
    autoencoder: SparseAutoencoder,
    hook_point: str,
    tables: Sequence[Table],
) -> dict[str, Estimate]:
    """Return `SAEResult.splice`, from one binary task per table.

    Only the tokens of input columns are replaced, since the autoencoder was trained on those.
    """
    if not isinstance(encoder, NetworkEncoder) or PREDICTIONS in encoder.info.lacks:
        return {}
    model, rows = HookedModel(encoder), []
    for inputs, labels in filter(None, map(_make_classification_task, tables)):
        count = len(labels) // 2
        task = model.task(inputs[:count], labels[:count].astype(int), inputs[count:])
        tokens, table_rows = slice(inputs.shape[1]), slice(task.train_rows.start, None)
        variants = {
            "intact": [],
            "spliced": [autoencoder.make_splice(hook_point, tokens=tokens, rows=table_rows)],
            "ablated": [Edit(hook_point, lambda *_: autoencoder.mean, tokens, table_rows)],
        }
        row = {}
        for name, variant in variants.items():
            with model.editing(*edits, *variant):
                row[name] = model.run(task).loss(labels[count:].astype(int))
        rows.append(row)
    if not rows:
        return {}
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return bootstrap_function(columns, _add_recovered_fraction)
