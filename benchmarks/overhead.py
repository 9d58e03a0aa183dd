"""What recording every layer adds to a model's own pass."""

from functools import partial

import numpy as np
import torch
from tabpfn import TabPFNClassifier
from torch import nn

from benchmarks.measure import compare_seconds, run_in_subprocess
from probekit import ModuleEncoder, load_model, trace_estimator

SIZES = [(120, 5), (500, 12)]  # rows, of which a third are test rows, and variables


def sample_task(row_count, variable_count):
    values = np.random.default_rng(0).normal(size=(row_count, variable_count))
    train, test = np.split(values, [2 * row_count // 3])
    return train, train[:, 0] > 0, test


@torch.no_grad()
def measure_adapter(spec, size):
    model = load_model(spec, device="cpu")
    task = model.task(*sample_task(*size))
    run_stock = partial(model.network, task.features, task.labels)
    if hasattr(model.encoder, "call_network"):
        run_stock = partial(
            model.encoder.call_network, task.features.transpose(0, 1), task.labels.T
        )
    return compare_seconds(run_stock, lambda: model.run(task).logits())


@torch.no_grad()
def measure_module(_, size):
    blocks = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(6))
    module = nn.Sequential(nn.Linear(1, 128), *blocks).eval()

    def run_module(module, values):
        return module(values.flatten(0, 1)[..., None])

    encoder = ModuleEncoder(
        module, ["*"], lambda module, batch: run_module(module, batch.values), device="cpu"
    )
    values = torch.randn(1, *size)
    return compare_seconds(
        partial(run_module, module, values), partial(encoder.activations, values)
    )


def measure_estimator(path, size):
    *train, test = sample_task(*size)
    classifier = TabPFNClassifier(model_path=path, n_estimators=2, device="cpu").fit(*train)

    def run_recorded():
        with trace_estimator(classifier):
            classifier.predict_proba(test)

    return compare_seconds(partial(classifier.predict_proba, test), run_recorded)


def benchmark_overhead(models, directory):
    """Milliseconds for a model's own pass, and for the same pass with every layer recorded."""
    cases = {
        "TabPFN v2": (measure_adapter, models["full"]),
        "TabPFN v3": (measure_adapter, "random:tabpfn-v3"),
        "TabICL": (measure_adapter, "random:tabicl"),
        "ModuleEncoder": (measure_module, None),
        "trace_estimator, TabPFN v2": (measure_estimator, models["full"]),
        "trace_estimator, mini": (measure_estimator, models["mini"]),
    }
    for name, (measure, spec) in cases.items():
        for size in SIZES:
            (stock, recorded), _ = run_in_subprocess(measure, spec, size)
            yield {
                "through": name,
                "table": "{} × {}".format(*size),
                "stock": round(1e3 * stock),
                "recorded": round(1e3 * recorded),
                "added": f"{recorded / stock - 1:.0%}",
            }
