"""The interpretability tools on mini, on a small and a large input, from Python and as commands."""

from functools import partial

import pandas as pd

from benchmarks.capture import sample_arrays
from benchmarks.measure import measure_best_seconds, measure_seconds, run_command, run_in_subprocess
from benchmarks.patching import make_example
from benchmarks.workloads import run_training
from probekit import Prior, Stream, load_encoder, load_model, make_job, train_saes
from probekit.analysis.layer_edits import measure_layer_edits
from probekit.analysis.similarity import measure_cka, measure_transfer
from probekit.progress import SILENT

SIZES = [(120, 5), (500, 16)]  # rows, variables


def measure_task_tools(size):
    model = load_model("mini", device="cpu")
    example = make_example(model, *size, "test")
    task, trace = example.task, model.run(example.task)
    tools = {
        "a pass": partial(model.run, task),
        "a pass that records every hook point": partial(model.run, task, "**"),
        "gradients at every MLP": partial(
            model.compute_gradients, task, lambda each: each.logits()[0, 0], "*.mlp"
        ),
        "CKA of all layers": lambda: list(measure_cka(trace, trace)),
        "probe transfer": lambda: list(measure_transfer(trace, example.y_test)),
    }
    seconds = {name: measure_best_seconds(run, budget=0.3) for name, run in tools.items()}
    edits = measure_layer_edits(model, example)
    return seconds | {"every skip, repeat and swap": measure_seconds(partial(list, edits))}


def measure_training_tools(size, out):
    rows, variables = size
    prior = Prior(
        train_rows=rows, train_variables=[variables], test_rows=rows, test_variables=[variables]
    )
    source = Stream(load_encoder("mini", device="cpu"), prior, val=4, test=4)
    jobs = [make_job("linear", layer, target="depth", steps=4, reuse=1) for layer in range(13)]
    settings = {"steps": 32, "control": "none", "out": out, "device": "cpu", "reporter": SILENT}
    return {
        "ridge probes of 13 layers, 32 tables": measure_seconds(
            partial(run_training, source, jobs)
        ),
        "an autoencoder, 32 steps": measure_seconds(
            partial(train_saes, source, "3.output", **settings)
        ),
    }


def measure_study_command(size, directory):
    path = directory / "labeled.csv"
    pd.DataFrame(sample_arrays(*size, 1)[0][0]).add_prefix("x").to_csv(path, index=False)
    options = ["--encoder=mini", "--preset=quick", "--tasks=2", "--device=cpu"]
    options += ["--data", path, "--target-column=x0", "--out", directory / "study"]
    seconds = measure_seconds(partial(run_command, "study", "similarity", "layer-edits", *options))
    return {"the command study similarity layer-edits, 2 tasks": seconds}


def benchmark_tools(models, directory):
    """Seconds on mini, by rows × variables."""
    columns = {}
    for size in SIZES:
        (out := directory / f"tools-{size[0]}").mkdir()
        columns["{} × {}".format(*size)] = (
            run_in_subprocess(measure_task_tools, size)[0]
            | run_in_subprocess(measure_training_tools, size, out / "sae")[0]
            | measure_study_command(size, out)
        )
    yield from pd.DataFrame(columns).round(3).reset_index(names="tool").to_dict("records")
