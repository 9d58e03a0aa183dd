"""Tables of one shape as tensors.

Axes in names, throughout the package: B tables, R rows, V variables, T tokens in a row (the
variables and perhaps a target token), W width, H heads, D head width, Q learned query tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from probekit.data.labels import Label, make_labels
from probekit.data.preprocessing import fill_missing_cells, standardize
from probekit.data.tables import Bools, Floats, Table


class TableBatch(NamedTuple):
    """What an encoder reads: tables of one shape on one device.

    Attributes:
        values: Float32 z-scores [B, R, V].
        intervened: Boolean intervention flags [B, R, V].
        labels: The class that the encoder is given for each row, [B, R].
        label_variable: With `label="variable"`, the variable [B] that `labels` bins.
        adjacency: The true graphs [B, V, V], if all are known. No encoder reads them.
    """

    values: Tensor
    intervened: Tensor
    labels: Tensor
    label_variable: Tensor | None = None
    adjacency: Tensor | None = None

    @classmethod
    def from_arrays(
        cls, values: Floats, intervened: Bools, label: Label = "constant"
    ) -> TableBatch:
        """Standardize raw values [B, R, V] in float64, and derive each row's label."""
        values = fill_missing_cells(values)
        labels, variables = zip(
            *(make_labels(*table, label) for table in zip(values, intervened, strict=True)),
            strict=True,
        )
        return cls(
            torch.from_numpy(standardize(values).astype(np.float32)),
            torch.tensor(np.ascontiguousarray(intervened), dtype=torch.bool),
            torch.from_numpy(np.stack(labels)),
            torch.tensor(variables) if label == "variable" else None,
        )

    @classmethod
    def from_tables(cls, tables: Sequence[Table], label: Label = "constant") -> TableBatch:
        """Stack tables of one shape."""
        values, intervened = zip(*((each.values, each.intervened) for each in tables), strict=True)
        batch = cls.from_arrays(np.stack(values), np.stack(intervened), label)
        graphs = [table.adjacency for table in tables if table.adjacency is not None]
        if len(graphs) < len(tables):
            return batch
        return batch._replace(adjacency=torch.from_numpy(np.stack(graphs)))


def map_tensors[Tree](function: Callable[[Tensor], object], tree: Tree) -> Tree:
    """Apply `function` to each tensor in nested tuples, lists and dicts."""
    return tree_map_only(Tensor, function, tree)


def select_tables[Tree](batch: Tree, indices: slice) -> Tree:
    """Index the first axis of each tensor in `batch`."""
    return map_tensors(lambda tensor: tensor[indices], batch)


def move_to_device[Tree](batch: Tree, device: torch.device) -> Tree:
    """Copy each tensor to `device`, without making the host wait for a GPU."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, batch)
