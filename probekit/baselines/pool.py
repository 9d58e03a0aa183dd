"""Run methods in single-threaded worker processes, and kill a worker that exceeds its timeout."""

import os
import time
import warnings
import zlib
from collections.abc import Generator, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue

import numpy as np
from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from probekit.baselines.base import Fit, Loader
from probekit.data.tables import Bools, Floats, Table
from probekit.errors import ProbekitError
from probekit.workers import start_parent_watchdog

_SINGLE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
_loaded_fit: Fit  # set in a worker process


@dataclass(frozen=True)
class FitResult:
    """`probabilities` is None if the fit failed, and `failure` is then the cause."""

    probabilities: Floats | None
    seconds: float
    failure: str = ""


def _load_method(load: Loader) -> None:
    global _loaded_fit
    warnings.simplefilter("ignore")
    _loaded_fit = load()


def _run_method(values: Floats, intervened: Bools, seed: int) -> FitResult:
    rng = np.random.default_rng([seed, zlib.crc32(values.tobytes())])
    start = time.perf_counter()
    try:
        probabilities = np.asarray(_loaded_fit(values, intervened, rng))
        if probabilities.shape != (expected := values.shape[1:] * 2):
            raise ProbekitError(f"output of shape {probabilities.shape}; expected {expected}")
        if np.isfinite(probabilities).all():
            return FitResult(probabilities, time.perf_counter() - start)
        failure = "non-finite output"
    except Exception as error:  # each package raises its own exception types
        failure = str(error) if isinstance(error, ProbekitError) else type(error).__name__
    return FitResult(None, time.perf_counter() - start, failure)


def _initialize_worker(parent_id: int) -> None:
    from joblib.externals.loky import process_executor

    # loky takes an import of torch for a memory leak, and would replace the worker before the fit.
    process_executor._USE_PSUTIL = False
    start_parent_watchdog(parent_id)


class _Worker:
    """One process, which is started on first use and replaced after a timeout or a crash."""

    def __init__(self) -> None:
        self.executor: ProcessPoolExecutor | None = None

    def fit(self, load: Loader, table: Table, timeout: float, seed: int) -> FitResult:
        executor = self.executor = self.executor or ProcessPoolExecutor(
            1, initializer=_initialize_worker, initargs=(os.getpid(),), env=_SINGLE_THREAD
        )
        executor.submit(_load_method, load).result()  # imports do not count toward the timeout
        start = time.perf_counter()
        try:
            future = executor.submit(_run_method, table.values, table.intervened, seed)
            return future.result(timeout)
        except (TimeoutError, BrokenExecutor) as error:
            seconds = time.perf_counter() - start
            self.kill()
            is_timeout = isinstance(error, TimeoutError)
            return FitResult(None, seconds, f"over {timeout:g} s" if is_timeout else "worker crash")

    def kill(self) -> None:
        executor, self.executor = self.executor, None
        if executor:
            executor.shutdown(kill_workers=True)


def run_fits(
    fits: Sequence[tuple[Loader, Table]], timeout: float, seed: int = 0
) -> Generator[FitResult]:
    """Yield the result of each method on its table, in order, using one process per core.

    Args:
        fits: Pairs of a picklable function that returns the method, and a table. The table's
            graph is not sent to the worker.
        timeout: Seconds after which a fit is killed and counted as a failure.
        seed: Combined with the table's values to seed the method.
    """
    workers = [_Worker() for _ in range(max(1, min(len(fits), cpu_count())))]
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run_fit(fit: tuple[Loader, Table]) -> FitResult:
        worker = idle.get()
        try:
            return worker.fit(*fit, timeout, seed)
        finally:
            idle.put(worker)

    threads = ThreadPoolExecutor(len(workers))
    try:
        yield from threads.map(run_fit, fits)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.kill()
