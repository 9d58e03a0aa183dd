"""The effect of reduced precision on trained probes: python -m benchmarks.precision RUN [RUN ...].

The runs must share an encoder. Each row is the change in mean AP from float32, on the same
validation tables. The `noise` row is a positive control: it adds to every column four times the
error that the precision check tolerates.
"""

import sys
from contextlib import nullcontext
from itertools import batched

import pandas as pd
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.capture import HAS_BFLOAT16
from probekit import Prior, load_probe
from probekit.activations.batches import collate_examples, encode_batches
from probekit.activations.codec import compress
from probekit.activations.examples import Example
from probekit.metrics.scores import ranking_scores
from probekit.models.metadata import Precision
from probekit.models.precision import TOLERANCE
from probekit.training.predict import predict

TABLE_COUNT = 150
NOISE_FRACTION = 4 * TOLERANCE
CPU = torch.device("cpu")


def simulate_storage(batches, storage, noise_fraction=0.0):
    """Add noise, relative to each column's row-to-row deviation, and round as a cache does."""
    generator = torch.Generator().manual_seed(0)

    def round_trip(tokens_RTW):
        deviation = (tokens_RTW - tokens_RTW.median(0).values).norm(dim=-1).median(0).values
        noise = torch.randn(tokens_RTW.shape, generator=generator) / tokens_RTW.shape[-1] ** 0.5
        noisy_tokens = tokens_RTW + noise_fraction * deviation[:, None] * noise
        return compress(noisy_tokens, storage).decompress()

    return [
        batch._replace(
            tokens={key: torch.stack(list(map(round_trip, x))) for key, x in batch.tokens.items()}
        )
        for batch in batches
    ]


class EmulatedBfloat16(TorchDispatchMode):
    """Emulates bfloat16 matmul hardware: float32 accumulation, rounded once."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        is_matmul = operation.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm)
        if not is_matmul or arguments[0].dtype != torch.bfloat16:
            return operation(*arguments, **options)
        with torch.autocast("cpu", enabled=False):
            product = (arguments[0].float() @ arguments[1].float()).bfloat16()
        return options["out"].copy_(product) if "out" in options else product


def encode_variants(encoder, tables, layers, label):
    """Return the tables' encoded batches for each precision setting."""
    loaded = collate_examples([Example(table) for table in tables], label)
    exact = encode_batches(loaded, layers, encoder, CPU)
    reduced_encoder = encoder.configure(Precision(compute="bfloat16"))
    with nullcontext() if HAS_BFLOAT16 else EmulatedBfloat16():
        reduced = encode_batches(loaded, layers, reduced_encoder, CPU)
    return {
        "exact": exact,
        "bfloat16, float16": simulate_storage(reduced, "float16"),
        "bfloat16, int8": simulate_storage(reduced, "int8"),
        "noise": simulate_storage(exact, "float32", NOISE_FRACTION),
    }


def main(directories):
    if not HAS_BFLOAT16:
        torch.set_num_threads(1)  # a dispatch mode does not reach worker threads
    probes = [load_probe(directory, device="cpu") for directory in directories]
    layers = sorted({layer for trained in probes for layer in trained.probe.layers})
    prior, rows = Prior(seed=1), []
    for tables in batched((prior.table("val", index) for index in range(TABLE_COUNT)), 10):
        variants = encode_variants(
            probes[0].encoder, tables, layers, probes[0].run.provenance.label
        )
        for trained in probes:
            name = f"{trained.result.probe}, layer {trained.result.layer}"
            for setting, batches in variants.items():
                predictions = predict(trained.probe, batches, CPU)
                for table, probabilities in zip(tables, predictions, strict=True):
                    ap = ranking_scores(probabilities, table.adjacency)["ap"]
                    rows.append((name, setting, table.noise, ap))
    frame = pd.DataFrame(rows, columns=["probe", "setting", "noise", "ap"])
    means = frame.pivot_table("ap", ["probe", "setting"], "noise")
    print(f"Encoder {probes[0].result.encoder}")
    print(means.sub(means.xs("exact", level=1), level=0).drop("exact", level=1).round(4))


if __name__ == "__main__":
    main(sys.argv[1:])
