"""The size of a cache on disk, and the cost of computing it."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

from probekit.activations.manifest import Counts, Storage
from probekit.data.tables import SPLITS, Split, Table
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior

DEFAULT_MAX_BYTES = 10e9
_SHAPE_SAMPLE_SIZE = 2000


class TableSequence(Protocol):
    """A prior, or a user's tables."""

    @property
    def most_variables(self) -> int: ...

    def shape(self, split: Split, index: int) -> tuple[int, int]: ...

    def table(self, split: Split, index: int) -> Table: ...


class ShapeCache:
    """A table sequence that computes each shape once. A user's prior samples a table for it."""

    def __init__(self, tables: TableSequence) -> None:
        self.shape, self.table = cache(tables.shape), tables.table
        self.most_variables = tables.most_variables


def estimate_table_bytes(shape: tuple[int, int], widths: Sequence[int], storage: Storage) -> int:
    """Return an upper bound on the bytes of one table with hook points of these `widths`."""
    row_count, token_count, width = shape[0], shape[1] + 1, sum(widths)
    token_bytes = {"float32": 4 * width, "float16": 2 * width, "int8": width + 4 * len(widths)}
    activation_bytes = token_count * (row_count * token_bytes[storage] + 4 * width)
    metadata_bytes = 1500 * len(widths) + 10_000
    return activation_bytes + row_count * token_count * 17 + 8 * token_count**2 + metadata_bytes


def estimate_pass_cost(shape: tuple[int, int], width: int) -> float:
    """Return a number that is proportional to the multiplications in a pass over one table."""
    row_count, token_count = shape[0], shape[1] + 1
    return row_count * token_count * (8 * width + row_count + token_count)


def estimate_cache_bytes(
    tables: TableSequence, counts: Counts, widths: Sequence[int], storage: Storage
) -> float:
    """Return the size of a whole cache, extrapolated from the first tables of each split."""
    total = 0.0
    for split in SPLITS:
        shapes = [tables.shape(split, i) for i in range(min(counts[split], _SHAPE_SAMPLE_SIZE))]
        sizes = [estimate_table_bytes(shape, widths, storage) for shape in shapes]
        total += sum(sizes) * counts[split] / max(1, len(sizes))
    return total


def get_default_counts(prior: BasePrior, widths: Sequence[int], storage: Storage) -> Counts:
    """Return the default counts, all scaled down together if they would take over 10 GB."""
    counts, defaults, fraction = Counts(), Counts(), 1.0
    shapes = ShapeCache(prior)
    size_count = len(prior.test_variables) if isinstance(prior, Prior) else 1
    while (
        fraction > 0.01
        and estimate_cache_bytes(shapes, counts, widths, storage) > DEFAULT_MAX_BYTES
    ):
        fraction *= 0.97
        counts = Counts(
            train=int(defaults.train * fraction) // prior.block * prior.block,
            val=max(1, int(defaults.val * fraction) // size_count) * size_count,
            test=max(1, int(defaults.test * fraction) // size_count) * size_count,
        )
    return counts
