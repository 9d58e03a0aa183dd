"""Stages that run the same workload on this checkout and on a baseline checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd

from benchmarks import workloads

CURRENT_CHECKOUT = Path(__file__).resolve().parents[1]


def run_workload(checkout, workload, **arguments):
    """Return the result of a function of `workloads`, run with the probekit of `checkout`."""
    line = [sys.executable, "-P", workloads.__file__, checkout, workload.__name__]
    output = subprocess.check_output(
        [*line, json.dumps(arguments)], env=os.environ | {"PYTHONPATH": str(checkout)}
    )
    return json.loads(output.splitlines()[-1])


def compare_checkouts(baseline, workload, **arguments):
    """Yield one row per scalar result of `workload`, and print each result that is a table."""
    checkouts = {"current": CURRENT_CHECKOUT} | ({"baseline": baseline} if baseline else {})
    columns = {}
    for label, checkout in checkouts.items():
        columns[label] = {}
        for name, value in run_workload(checkout, workload, **arguments).items():
            if not isinstance(value, list):
                columns[label][name] = value
            elif value:
                print(f"{label}, {name}:\n{pd.DataFrame(value).to_string(index=False)}", flush=True)
    frame = pd.DataFrame(columns, dtype=float)
    if baseline:
        frame["baseline / current"] = frame["baseline"] / frame["current"].where(lambda x: x > 0)
    yield from frame.round(3).reset_index(names="measure").to_dict("records")


def compare_convergence(models, baseline):
    """Wall seconds until streamed `standard` on layer 6 of mini has a validation AP of 0.45."""
    return compare_checkouts(baseline, workloads.measure_convergence)


def compare_pretraining(models, baseline):
    """Milliseconds per step of `probekit pretrain` with the recipe of mini."""
    return compare_checkouts(baseline, workloads.measure_pretraining_step)


def compare_operations(models, baseline):
    """ATen operations and host synchronizations per streamed step of the `paper` preset."""
    return compare_checkouts(baseline, workloads.count_operations)


def compare_cached_step(models, baseline):
    """Milliseconds per step of `standard` from a cache."""
    for name, path in models.items():
        for row in compare_checkouts(baseline, workloads.measure_cached_step, encoder=str(path)):
            yield {"model": name} | row
