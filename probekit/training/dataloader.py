"""Load batches in worker processes, ahead of the training step."""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from probekit.data.batch import map_tensors
from probekit.errors import ProbekitError
from probekit.workers import limit_blas_threads, start_parent_watchdog

_MAX_WORKERS = 14


class _ArrayDataset(Dataset[Any]):
    """Returns numpy arrays, which reach the main process through a pipe.

    Tensors would go through shared memory, where each takes a file descriptor and /dev/shm space.
    """

    def __init__(self, load: Callable[[int], Any]) -> None:
        self.load = load

    def __getitem__(self, index: int) -> Any:
        try:
            return map_tensors(Tensor.numpy, self.load(index))
        except ProbekitError as error:  # a DataLoader would add a traceback to the message
            return ProbekitError(str(error))


def _initialize_worker(parent_id: int, _: int) -> None:
    gc.freeze()  # a forked worker must not collect its parent's CUDA objects
    limit_blas_threads()
    start_parent_watchdog(parent_id)


def _return_unchanged(item: object) -> object:
    return item


def get_default_workers(device: torch.device) -> int:
    """Return the number of worker processes: none for a CPU, and the spare cores for a GPU."""
    core_count = (os.process_cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(_MAX_WORKERS, max(1, core_count - 1)) if device.type == "cuda" else 0


def load_batches[Batch](
    load: Callable[[int], Batch], indices: Iterable[int], workers: int
) -> Iterator[Batch]:
    """Yield `load(index)` in order. It must return CPU tensors, in nested containers."""
    if not workers:
        yield from map(load, indices)
        return
    gc.collect()  # else each worker may free an earlier job's CUDA graphs while it starts
    loader = DataLoader(
        _ArrayDataset(load),
        sampler=indices,
        batch_size=None,
        collate_fn=_return_unchanged,
        num_workers=workers,
        # Forked workers start at once, and a user's script needs no main guard.
        multiprocessing_context="fork" if sys.platform == "linux" else None,
        worker_init_fn=partial(_initialize_worker, os.getpid()),
        generator=torch.Generator(),
    )
    for item in loader:
        if isinstance(item, ProbekitError):
            raise item
        yield tree_map_only(np.ndarray, torch.from_numpy, item)
