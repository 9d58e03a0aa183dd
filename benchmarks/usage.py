"""Edits, the lens, the attention readout, targets, checkpoints and the newer architectures."""

from functools import partial

import numpy as np

from benchmarks.capture import sample_arrays
from benchmarks.measure import measure_best_seconds, measure_seconds, run_command, run_in_subprocess
from probekit import Prior, Stream, edits, load_encoder, load_model, make_job, train_probes
from probekit.analysis.interventions import apply_logit_lens, fit_role_codes, intervene
from probekit.analysis.roles import draw_role_task
from probekit.analysis.studies.targets import TARGETS
from probekit.baselines.attention import compute_attention_maps
from probekit.models.registry import open_network
from probekit.models.tabpfn.checkpoints import save_network
from probekit.training.degrade import EvaluationTasks

SIZES = {"small": (96, 5), "large": (600, 20)}


def _measure_edit_seconds(path, rows, variables):
    model = load_model(path, device="cpu")
    role_task = draw_role_task(model, "test", 0, rows=rows, variables=variables)
    task, layers = role_task.task, range(model.info.depth + 1)
    clean = model.run(task)

    def sweep(reuse):
        for layer in layers:
            with model.editing(edits.resample(f"{layer}.output", tokens=[0])):
                model.run(task, reuse=reuse)

    codes = fit_role_codes(model, [role_task], layers)
    values, flags = (each[0] for each in sample_arrays(rows, variables, 1))
    return {
        "stock pass": measure_best_seconds(
            lambda: model.network(task.features, task.labels), budget=0.5
        ),
        "lens": measure_best_seconds(lambda: list(apply_logit_lens(model, role_task)), budget=0.5),
        "attention": measure_best_seconds(
            lambda: compute_attention_maps(model, values, flags, layers[1:]), budget=0.5
        ),
        "sweep, whole passes": measure_seconds(partial(sweep, None)),
        "sweep": measure_seconds(partial(sweep, clean)),
        "intervene": measure_seconds(lambda: list(intervene(model, role_task, codes))),
    }


def usage(models, directory):
    """Seconds for one task. A sweep makes one edit at each layer, and intervene up to eight."""
    for name, size in ("mini", "small"), ("mini", "large"), ("full", "small"):
        timings, peak = run_in_subprocess(_measure_edit_seconds, models[name], *SIZES[size])
        ratio = timings["sweep, whole passes"] / timings["sweep"]
        row = {"model": name, "task": "{} × {}".format(*SIZES[size])}
        yield row | {
            k: round(v, 3) for k, v in (timings | {"ratio": ratio, "peak GB": peak}).items()
        }


def usage_commands(models, directory):
    """Seconds for whole commands on mini, with the quick preset."""
    quick = ["--encoder=mini", "--preset=quick", "--device=cpu"]
    for index, arguments in enumerate(
        [["intervene"], *(["study", s] for s in ("lens", "attention", "targets"))]
    ):
        elapsed = measure_seconds(
            partial(run_command, *arguments, *quick, "--out", directory / f"usage{index}")
        )
        yield {"command": " ".join(arguments), "seconds": round(elapsed)}


def _measure_target_seconds(rows, variables, out):
    prior = Prior(
        train_rows=rows, train_variables=[variables], test_rows=rows, test_variables=[variables]
    )
    source = Stream(load_encoder("mini", device="cpu"), prior, val=1, test=1)
    jobs = {t: make_job("linear", 1, target=t, steps=10, validations=1) for t in TARGETS}
    train_probes(source, [jobs["edges"]], out=out / "warm")
    return {
        t: round(measure_seconds(partial(train_probes, source, [j], root=out)), 2)
        for t, j in jobs.items()
    }


def targets(models, directory):
    """Seconds for 10 streamed steps of `linear` on layer 1 of mini, by target."""
    for name, size in SIZES.items():
        yield {"tables": "{} × {}".format(*size)} | run_in_subprocess(
            _measure_target_seconds, *size, directory / f"targets-{name}"
        )[0]


def _measure_checkpoint_seconds(path, directory):
    network = open_network(path)
    keep = measure_seconds(lambda: save_network(network, directory / "kept.ckpt"))
    return {
        "keep": round(keep, 2),
        "accuracy": round(measure_seconds(lambda: EvaluationTasks().accuracy(network)), 1),
    }


def emergence(models, directory):
    """Seconds that one checkpoint adds to pretraining, and to a study beyond its probes."""
    for name, path in models.items():
        yield {"model": name} | run_in_subprocess(_measure_checkpoint_seconds, path, directory)[0]


def _measure_capture_seconds(spec, size):
    encoder, batch = load_encoder(spec, device="cpu"), sample_arrays(*size, 2)
    return measure_best_seconds(lambda: encoder.activations(*batch), budget=0) / 2


def architectures(models, directory):
    """Milliseconds per table for every layer of the newer architectures, with random weights."""
    for spec in "random:tabpfn-v2.5", "random:tabpfn-v2.6":
        times = {
            "{} × {}".format(*s): run_in_subprocess(_measure_capture_seconds, spec, s)[0]
            for s in SIZES.values()
        }
        yield {"encoder": spec} | {size: np.round(1e3 * elapsed) for size, elapsed in times.items()}
