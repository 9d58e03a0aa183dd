"""A user's own tables, divided into splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.neighbors import KDTree

from probekit.activations.manifest import Counts
from probekit.config import compute_digest
from probekit.data.preprocessing import standardize
from probekit.data.tables import SPLITS, Floats, Split, Table, digest_tables
from probekit.errors import ProbekitError

_MIN_TABLES_TO_SPLIT = 10
_COPY_TOLERANCE = 2e-3  # covers values that were saved with four significant digits


def _compute_signature(table: Table) -> Floats:
    """Return statistics of the rows that ignore units and the order of rows and columns."""
    bounded = np.tanh(standardize(table.values))
    return np.concatenate([np.sort(bounded.mean(1)), np.sort(np.square(bounded).mean(1))])


def drop_copies(tables: Sequence[Table]) -> list[Table]:
    """Keep the first of tables that hold the same data, also reordered, rescaled or rounded."""
    indices_by_shape, copies = defaultdict(list), set()
    for index, table in enumerate(tables):
        indices_by_shape[table.shape].append(index)
    for indices in indices_by_shape.values():
        signatures = np.stack([_compute_signature(tables[index]) for index in indices])
        neighbors = KDTree(signatures, metric="chebyshev").query_radius(signatures, _COPY_TOLERANCE)
        copies |= {indices[n] for n, close in enumerate(neighbors) if close.min() < n}
    return [table for index, table in enumerate(tables) if index not in copies]


@dataclass(frozen=True)
class UserDataset:
    """It has the methods of a prior that a cache needs."""

    splits: dict[Split, list[Table]]

    @classmethod
    def from_tables(
        cls, tables: Sequence[Table], requested_counts: Mapping[str, int], seed: int
    ) -> UserDataset:
        """Shuffle and split 70/15/15. Tables that cannot train a probe are all test tables.

        Copies of a table are dropped, since they could end up in different splits.
        """
        tables = drop_copies(tables)
        total = len(tables)
        is_trainable = total >= _MIN_TABLES_TO_SPLIT and all(
            t.adjacency is not None or t.ground_truth for t in tables
        )
        remaining_count = total - sum(requested_counts.values())
        if remaining_count < 0:
            raise ProbekitError(
                f"`train`, `val` and `test` add up to {total - remaining_count}, "
                f"but the data has {total} distinct tables. Request fewer."
            )
        weights = {"train": 70, "val": 15, "test": 15} if is_trainable else {"test": 1}
        weights = {split: each for split, each in weights.items() if split not in requested_counts}
        counts = dict.fromkeys(SPLITS, 0) | dict(requested_counts)
        for split in list(weights):
            total_weight = sum(weights.values())
            counts[split] = round(remaining_count * weights.pop(split) / total_weight)
            remaining_count -= counts[split]
        order = np.random.default_rng(seed).permutation(total)
        if counts["test"] == total:
            order.sort()
        parts = np.split(order, np.cumsum([counts[split] for split in SPLITS]))
        return cls({s: [tables[i] for i in part] for s, part in zip(SPLITS, parts, strict=False)})

    @property
    def all_tables(self) -> list[Table]:
        return [table for split in SPLITS for table in self.splits[split]]

    @property
    def counts(self) -> Counts:
        return Counts(**{str(split): len(tables) for split, tables in self.splits.items()})

    @property
    def digest(self) -> str:
        return "-".join(digest_tables(self.splits[split]) for split in SPLITS)

    @property
    def ground_truth_digest(self) -> str | None:
        parts = [
            repr((index, name, np.shape(array))).encode() + np.asarray(array).tobytes()
            for index, table in enumerate(self.all_tables)
            for name, array in sorted(table.ground_truth.items())
        ]
        return compute_digest(*parts) if parts else None

    @property
    def most_variables(self) -> int:
        return max((table.shape[1] for table in self.all_tables), default=0)

    def shape(self, split: Split, index: int) -> tuple[int, int]:
        return self.splits[split][index].shape

    def table(self, split: Split, index: int) -> Table:
        return self.splits[split][index]
