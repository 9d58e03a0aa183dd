"""Run independent tensor operations on separate CPU cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_MAX_WORKERS = 8  # beyond this, threads mostly wait for the interpreter lock


def count_workers(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MAX_WORKERS) if device.type == "cpu" else 1


@cache
def _get_pool(process_id: int, workers: int, threads_per_worker: int) -> ThreadPoolExecutor:
    def limit_threads() -> None:
        torch.get_num_threads()  # runs torch's per-thread set-up, which would undo the next line
        torch.set_num_threads(threads_per_worker)

    return ThreadPoolExecutor(workers, initializer=limit_threads)


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Like `map`, in order, on `workers` threads that divide torch's cores between them.

    At TabPFN's sizes, one table per core is faster than all cores on each table: a core keeps its
    data in its own cache and never waits for the others.
    """
    if workers <= 1:
        yield from map(function, items)
        return
    thread_count = torch.get_num_threads()
    pool = _get_pool(os.getpid(), workers, max(1, thread_count // workers))
    try:
        yield from pool.map(function, items, buffersize=2 * workers)
    finally:
        torch.set_num_threads(thread_count)  # the workers also changed the default for new threads
