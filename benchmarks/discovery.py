"""`discover`, beside one fit of GIES."""

from pathlib import Path

import numpy as np

from benchmarks.measure import measure_best_seconds, measure_seconds, run_command, run_in_subprocess
from probekit import discover as discover_graph
from probekit.baselines import gies
from probekit.io.datasets import write_table
from probekit.priors.scm import sample_table
from probekit.progress import Reporter

SIZES = [(100, 5), (600, 20), (2000, 50), (2000, 100), (10_000, 50), (100_000, 50)]
_COMPARED_TABLE_COUNT = 5


def sample_benchmark_table(row_count, variable_count, seed=0):
    rng = np.random.default_rng([seed, row_count, variable_count])
    return sample_table(
        rng, variables=variable_count, rows=row_count, interventional_rows=row_count // 2
    )


def measure_warm_seconds(row_count, variable_count, seed=0):
    table, warmup_table = (
        sample_benchmark_table(row_count, variable_count, seed),
        sample_benchmark_table(50, 3),
    )
    discover_graph(warmup_table.values, device="cpu")

    def run_discover():
        discover_graph(table.values, table.intervened, device="cpu", reporter=Reporter())

    return (
        measure_best_seconds(run_discover, budget=1)
        if row_count < 10_000
        else measure_seconds(run_discover)
    )


def measure_gies_seconds(row_count, variable_count, seed):
    table = sample_benchmark_table(row_count, variable_count, seed)
    return measure_seconds(lambda: gies.fit(table.values, table.intervened, None))


def race(models, directory):
    """Seconds for warm `discover` and for one GIES fit, on tables of 600 × 20."""
    for seed in range(_COMPARED_TABLE_COUNT):
        discover_seconds, gies_seconds = (
            run_in_subprocess(measure, 600, 20, seed)[0]
            for measure in (measure_warm_seconds, measure_gies_seconds)
        )
        table = sample_benchmark_table(600, 20, seed)
        yield {
            "table": f"{table.graph}, {table.mechanism}, {table.noise}",
            "GIES": round(gies_seconds, 2),
            "ours": round(discover_seconds, 3),
            "ratio": round(gies_seconds / discover_seconds),
        }


def measure_command_seconds(path):
    return measure_seconds(lambda: run_command("discover", path, "--device=cpu"))


def discover(models, directory):
    """Seconds for `discover`: warm from Python, and as a command on a CSV file."""
    for row_count, variable_count in SIZES:
        path = Path(directory, "table.csv")
        write_table(
            sample_benchmark_table(row_count, variable_count), path, Path(directory, "edges.csv")
        )
        (api, api_peak), (cli, cli_peak) = (
            run_in_subprocess(measure_warm_seconds, row_count, variable_count),
            run_in_subprocess(measure_command_seconds, path),
        )
        yield {
            "table": f"{row_count:,} × {variable_count}",
            "API": round(api, 2),
            "peak GB": round(api_peak, 1),
            "command": round(cli, 1),
            "its peak GB": round(cli_peak, 1),
        }
