"""Benchmarks of activation capture and caching."""

import itertools
import shutil
from collections import deque
from functools import partial

import numpy as np
import torch

from benchmarks.measure import (
    compare_seconds,
    measure_best_seconds,
    measure_seconds,
    run_command,
    run_in_subprocess,
)
from benchmarks.reference import capture_with_hooks, load_reference_model
from probekit import Prior, build_cache, load_encoder
from probekit.data.batch import TableBatch
from probekit.devices import list_reduced_formats

SIZES = [(200, 5, 8), (200, 14, 4), (600, 20, 2), (1500, 12, 2)]  # rows, variables, batch size
CACHE_TABLE_COUNTS = {"full": (8, 48), "mini": (16, 128)}
HAS_BFLOAT16 = "bfloat16" in list_reduced_formats(torch.device("cpu"))


def stack_tables(tables):
    return np.stack([t.values for t in tables]), np.stack([t.intervened for t in tables])


def sample_arrays(row_count, variable_count, table_count):
    prior = Prior(test_rows=row_count, test_variables=[variable_count])
    return stack_tables([prior.table("test", index) for index in range(table_count)])


def measure_reference_seconds(path, size, use_autocast):
    """Time a batch of one table, which is the reference model's fastest batch size on a CPU."""
    model, (values, intervened) = load_reference_model(path), sample_arrays(*size)

    def run():
        with torch.autocast("cpu", enabled=use_autocast):
            capture_with_hooks(model, values[:1], intervened[:1])

    return measure_best_seconds(run, budget=1.5)


def count_multiplications(model, row_count, variable_count):
    """Return the multiply-accumulates of one table's pass."""
    token_count = variable_count + 1
    per_token = model.emsize * (16 * model.emsize + 2 * row_count + 2 * token_count)
    return len(model.blocks) * row_count * token_count * per_token


def measure_capture_seconds(path, size):
    """Return the seconds per table for all layers, up to layer 4 and at the matmul limit.

    The limit is the time of the table's multiply-accumulates at the rate of one large matmul.
    """
    encoder, batch = load_encoder(path, device="cpu"), sample_arrays(*size)
    square = torch.ones(2048, 2048, dtype=getattr(torch, encoder.precision.compute))
    all_layers, layer_4, matmul = compare_seconds(
        partial(encoder.activations, *batch),
        partial(encoder.activations, *batch, [4]),
        lambda: square @ square.T,
    )
    limit = matmul * count_multiplications(encoder.network, *size[:2]) / len(square) ** 3
    return all_layers / size[2], layer_4 / size[2], limit, encoder.precision.compute


def benchmark_capture(models, directory):
    """Milliseconds per table through the API, against forward hooks on tabpfn's own model."""
    for name, path in models.items():
        for size in SIZES:
            measure_reference = partial(run_in_subprocess, measure_reference_seconds, path, size)
            reference_seconds, reference_memory = measure_reference(False)
            autocast_seconds = measure_reference(True)[0] if HAS_BFLOAT16 else np.nan
            (seconds, layer_4_seconds, limit_seconds, compute), memory = run_in_subprocess(
                measure_capture_seconds, path, size
            )
            yield {
                "model": name,
                "table": f"{size[0]} × {size[1]}",
                "reference": round(1e3 * reference_seconds),
                "autocast": np.round(1e3 * autocast_seconds),
                "probekit": round(1e3 * seconds),
                "of matmul limit": f"{limit_seconds / seconds:.0%}",
                "ratio": round(reference_seconds / seconds, 1),
                "layer 4 ratio": round(reference_seconds / layer_4_seconds, 1),
                "compute": compute,
                "peak GB, reference": round(reference_memory, 1),
                "peak GB, probekit": round(memory, 1),
            }


def measure_cache_seconds(path, counts, out):
    """Return the seconds to capture the tables, and to sample, capture and store them."""
    encoder, prior = load_encoder(path, device="cpu"), Prior()
    tables = [prior.table(split, i) for split, count in counts.items() for i in range(count)]
    requests = [
        (TableBatch.from_tables([table]), encoder.validate_layers(None)) for table in tables
    ]
    directories = (out / str(index) for index in itertools.count())
    return compare_seconds(
        lambda: deque(encoder.encode(requests), maxlen=0),
        lambda: build_cache(encoder, out=next(directories), **counts),
        min_repeat_count=2,
    )


def benchmark_cache(models, directory):
    """Seconds to cache every layer, against only capturing the same tables."""
    out = directory / "cache"
    for name, path in models.items():
        for train_count in CACHE_TABLE_COUNTS[name]:
            counts = {"train": train_count, "val": 2, "test": 0}
            (capture_seconds, api_seconds), peak_memory = run_in_subprocess(
                measure_cache_seconds, path, counts, out
            )
            shutil.rmtree(out)
            options = [f"--{split}={count}" for split, count in counts.items()]
            options += ["--encoder", path, "--out", out, "--device=cpu"]
            command_seconds = measure_seconds(partial(run_command, "cache", *options))
            shutil.rmtree(out)
            yield {
                "model": name,
                "tables": sum(counts.values()),
                "capture": round(capture_seconds, 1),
                "API": round(api_seconds, 1),
                "ratio": round(api_seconds / capture_seconds, 2),
                "command": round(command_seconds, 1),
                "peak GB": round(peak_memory, 1),
            }


def benchmark_startup(models, directory):
    """Wall seconds of commands that need no model."""
    out = directory / "small"
    run_command(
        "cache", "--encoder=raw:2", "--layers=0", "--out", out
    )  # the default number of shards
    for arguments in ["--help"], ["inspect", out]:
        elapsed = measure_best_seconds(partial(run_command, *arguments), budget=2)
        yield {"command": arguments[0], "seconds": round(elapsed, 2)}
