"""Timing helpers. A subprocess per measurement isolates its memory and torch's settings."""

import multiprocessing
import resource
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["probekit.models.registry", "probekit.training.jobs"])


def _call_with_peak_memory(function, arguments):
    result = function(*arguments)
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    peaks = (
        resource.getrusage(target).ru_maxrss
        for target in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    return result, max(peaks) * unit_bytes / 1e9


def run_in_subprocess(function, *arguments):
    """Call `function` in a subprocess. Return its result and the peak RSS in GB, children too."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_call_with_peak_memory, function, arguments).result()


def measure_seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare_seconds(*runs, budget=3.0, min_repeat_count=3):
    """Return each function's minimum time. They alternate, so that all see the same machine."""
    times = []
    while len(times) < min_repeat_count or np.sum(times) < budget:
        times.append([measure_seconds(run) for run in runs])
    return np.min(times, 0).tolist()


def measure_best_seconds(run, *, budget=2.0):
    """Return the minimum time of repeated calls: at least two, and until `budget` seconds pass."""
    return compare_seconds(run, budget=budget, min_repeat_count=2)[0]


def run_command(*arguments):
    line = [sys.executable, "-m", "probekit", *map(str, arguments)]
    subprocess.run(line, check=True, capture_output=True)
