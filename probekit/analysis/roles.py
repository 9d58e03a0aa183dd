"""Prediction tasks on SCM tables, in which each input has a known causal role."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from probekit.data.graphs import reachability
from probekit.data.labels import LABEL_BINS
from probekit.data.random_streams import RandomStream
from probekit.data.tables import SPLITS, Bools, Floats, Split
from probekit.priors.scm import sample_table

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel
    from probekit.models.inputs import ModelInput

ROLES = ("parent", "child", "spouse", "distant", "unrelated")


def assign_roles(adjacency: Bools, target: int) -> NDArray[np.str_]:
    """Return, for each variable but `target`, the first role in `ROLES` that applies.

    A spouse is another parent of a child. A distant variable is outside the Markov blanket but
    depends on the target, and an unrelated one is outside it and independent.
    """
    reaches = reachability(adjacency)
    conditions = [
        adjacency[:, target],
        adjacency[target],
        adjacency @ adjacency[target],
        reaches[:, target] @ reaches,
    ]
    return np.delete(np.select(conditions, ROLES[:-1], ROLES[-1]), target)


def bin_target(values: Floats, train_row_count: int) -> Floats:
    """Return each value's quantile bin, among the bins that the first rows occupy."""
    quantiles = np.quantile(values[:train_row_count], np.arange(1, LABEL_BINS) / LABEL_BINS)
    bins = np.searchsorted(quantiles, values).astype(float)
    occupied = np.unique(bins[:train_row_count])
    return occupied[np.searchsorted(occupied, bins).clip(max=len(occupied) - 1)]


@dataclass(frozen=True, eq=False)
class RoleTask:
    """`roles[t]` is the role of token t, and `test_labels` are the test rows' targets.

    `values` is the table [rows, variables], with the target as its last column.
    """

    task: ModelInput
    test_labels: NDArray[Any]
    roles: NDArray[np.str_]
    values: Floats

    @classmethod
    def from_table(
        cls, model: HookedModel, values: Floats, adjacency: Bools, target: int
    ) -> RoleTask:
        """Two thirds of the rows train. A classifier gets the target cut into equal bins."""
        split, labels = 2 * len(values) // 3, values[:, target]
        if model.encoder.criterion is None:
            labels = bin_target(labels, split)
        inputs = np.delete(values, target, 1)
        task = model.task(inputs[:split], labels[:split], inputs[split:])
        columns = np.column_stack([inputs, values[:, target]])
        return cls(task, labels[split:], assign_roles(adjacency, target), columns)


def draw_role_task(
    model: HookedModel, split: Split, index: int, *, rows: int = 192, variables: int = 10
) -> RoleTask:
    """Sample an observational task from the paper's prior, whose target has a neighbor."""
    rng = np.random.default_rng([RandomStream.ROLE_TASKS, SPLITS.index(split), index])
    while True:
        table = sample_table(rng, variables=variables, rows=rows)
        graph = np.asarray(table.adjacency)
        if len(connected := np.flatnonzero((graph | graph.T).any(0))):
            return RoleTask.from_table(model, table.values, graph, int(rng.choice(connected)))
