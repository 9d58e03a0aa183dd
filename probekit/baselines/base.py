"""The interface of a baseline."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from probekit.data.preprocessing import find_redundancy, standardize
from probekit.data.tables import Bools, Floats
from probekit.errors import ProbekitError

# Raw values and flags [rows, variables] to a graph. An undirected edge is 0.5 each way.
Fit = Callable[[Floats, Bools, Generator], Floats]
Loader = Callable[[], Fit]  # picklable, and called in a worker process


def group_rows_by_regime(intervened: Bools) -> dict[tuple[int, ...], NDArray[np.intp]]:
    """Map each tuple of intervention targets to its rows. Observational rows have ()."""
    patterns, pattern_indices = np.unique(intervened, axis=0, return_inverse=True)
    return {
        tuple(np.flatnonzero(pattern).tolist()): np.flatnonzero(pattern_indices.ravel() == index)
        for index, pattern in enumerate(patterns)
    }


def standardize_full_rank(values: Floats) -> Floats:
    """Return z-scores. Raise `ProbekitError` on a singular covariance, on which GIES hangs."""
    if redundancy := find_redundancy(values):
        raise ProbekitError(
            f"variable {redundancy[0] + 1} is constant or an exact linear function of others"
        )
    return standardize(values)


@dataclass(frozen=True)
class Bootstrap:
    """The mean graph over resampled rows, drawn within each regime."""

    fit: Fit
    resamples: int

    def __call__(self, values: Floats, intervened: Bools, rng: Generator) -> Floats:
        groups, graphs = group_rows_by_regime(intervened).values(), []
        for _ in range(self.resamples):
            rows = np.concatenate([rng.choice(group, len(group)) for group in groups])
            graphs.append(self.fit(values[rows], intervened[rows], rng))
        return np.mean(graphs, 0)
