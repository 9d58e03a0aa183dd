"""Measurements that run on any checkout since 0.1.0, through the public API or the CLI only.

`comparison.py` runs this file as a script, with the checkout on PYTHONPATH:
workloads.py CHECKOUT FUNCTION JSON_ARGUMENTS. It prints the function's result as JSON.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import probekit
from probekit import Prior, Stream, build_cache, load_encoder, make_job, train_probes

# ATen operations whose result, or its shape, the host must read from the device.
SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",  # item(), bool(), int() and float()
    "_unique",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "is_nonzero",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
# The training loop calls these functions at every step on a CPU, but not on a GPU.
CPU_ONLY_FUNCTIONS = {"read_metrics", "check_finite"}


class StopTraining(Exception):
    pass


class CallbackReporter:
    """A reporter that calls `on_step(step, detail)` after each step."""

    def __init__(self, on_step):
        self.on_step = on_step

    def note(self, text):
        pass

    def advance(self, task, done, total, detail=""):
        self.on_step(done, detail)


def run_training(source, jobs, on_step=lambda step, detail: None, **options):
    """Train on the CPU in a temporary directory, until the end or until `StopTraining`."""
    with tempfile.TemporaryDirectory() as out, suppress(StopTraining):
        reporter = CallbackReporter(on_step)
        train_probes(source, jobs, out=out, device="cpu", reporter=reporter, **options)


def run_step_window(source, jobs, context, warmup_count, step_count, **options):
    """Run `warmup_count` steps, then `step_count` steps inside the context manager `context`."""
    with ExitStack() as stack:

        def on_step(step, detail):
            if step == warmup_count:
                stack.enter_context(context)
            if step == warmup_count + step_count:
                stack.close()
                raise StopTraining

        run_training(source, jobs, on_step, **options)


def measure_step_seconds(source, jobs, warmup_count=4, step_count=10):
    """Return the mean wall time of a training step after the warm-up."""
    durations = []

    @contextmanager
    def record_duration():
        start = time.perf_counter()
        yield
        durations.append(time.perf_counter() - start)

    run_step_window(source, jobs, record_duration(), warmup_count, step_count)
    return durations[0] / step_count


def measure_convergence(target_ap=0.45, layer=6, validation_count=50, **job_options):
    """Train streamed `standard` on `mini` until the validation AP first reaches `target_ap`.

    The wall time includes loading the encoder, encoding and validation. The curve holds each new
    best AP, to the three decimals that the reporter receives.
    """
    start, curve = time.perf_counter(), []

    def on_step(step, detail):
        match = re.search(r"AP ([\d.]+)", detail)
        if match and (not curve or float(match[1]) > curve[-1]["AP"]):
            elapsed = round(time.perf_counter() - start, 1)
            curve.append({"step": step, "seconds": elapsed, "AP": float(match[1])})
            print(curve[-1], file=sys.stderr, flush=True)
            if curve[-1]["AP"] >= target_ap:
                raise StopTraining

    job = make_job("standard", layer, **job_options)
    prior = Prior(block=job.recipe.batch_size)  # as in the CLI; it affects training tables only
    stream = Stream(load_encoder("mini", device="cpu"), prior, val=validation_count, test=1)
    run_training(stream, [job], on_step)
    is_reached = curve[-1]["AP"] >= target_ap
    return {
        f"seconds to AP {target_ap}": curve[-1]["seconds"] if is_reached else None,
        "steps": curve[-1]["step"] if is_reached else None,
        "best AP": curve[-1]["AP"],
        "curve": curve,
    }


def measure_cached_step(encoder, step_count=10, row_count=200):
    """Time a step of `standard` from a cache of layer 1."""
    job = make_job("standard", 1, row_share=1)
    counts = {"train": job.recipe.batch_size * step_count, "val": 1, "test": 1}
    prior = Prior(train_rows=row_count, test_rows=row_count)
    with tempfile.TemporaryDirectory() as out:
        cache = build_cache(
            load_encoder(encoder, device="cpu"), [1], out=out, prior=prior, **counts
        )
        return {"ms per step": 1e3 * measure_step_seconds(cache, [job], step_count=step_count)}


def measure_pretraining_step(cli_options=()):
    """Time `probekit pretrain` between its first two checkpoints after step 0, then kill it.

    With the default recipe, which is that of `mini`, these are steps 109 and 218.
    """
    with tempfile.TemporaryDirectory() as out:
        line = [sys.executable, "-P", "-m", "probekit", "pretrain", "--device=cpu", "--out", out]
        with subprocess.Popen([*line, *cli_options], stdout=subprocess.DEVNULL) as process:
            try:
                while len(paths := sorted(Path(out).glob("checkpoints/step-*.ckpt"))) < 3:
                    if process.poll() is not None:
                        raise RuntimeError(f"pretrain exited with status {process.returncode}")
                    time.sleep(0.5)
            finally:
                process.kill()
        first_step, last_step = (int(path.stem.removeprefix("step-")) for path in paths[1:3])
        elapsed = paths[2].stat().st_mtime - paths[1].stat().st_mtime
    return {"ms per step": 1e3 * elapsed / (last_step - first_step)}


class OperationCounter(TorchDispatchMode):
    """Counts this thread's ATen operations, and its host-synchronizing calls by call site."""

    def __init__(self):
        super().__init__()
        self.totals, self.call_sites = Counter(), Counter()

    def record(self, kind, name=None):
        frames = [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())]
        if any(code.co_name in CPU_ONLY_FUNCTIONS for code in frames):
            kind += ", CPU only"
        self.totals[kind] += 1
        if name:
            caller = next(
                code
                for code in frames
                if re.search(r"/(probekit|tabpfn|torch/optim)/", code.co_filename)
                and code.co_filename != __file__
            )
            self.call_sites[name, f"{Path(caller.co_filename).name}:{caller.co_name}", kind] += 1

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        self.record("views" if operation.is_view else "operations")
        has_boolean_index = name == "index" and any(
            index is not None and index.dtype == torch.bool for index in arguments[1]
        )
        if name in SYNCHRONIZING_OPERATIONS or has_boolean_index:
            self.record("synchronizations", name)
        return operation(*arguments, **options or {})

    @contextmanager
    def count_calls(self):
        def wrap_method(name):
            method = getattr(torch.Tensor, name)

            def call(*arguments, **options):
                self.record("synchronizations", name)
                return method(*arguments, **options)

            return patch.object(torch.Tensor, name, call)

        with wrap_method("tolist"), wrap_method("numpy"), self:  # these two dispatch nothing
            yield


def count_operations(encoder="random:tabpfn-v2", row_count=8, step_count=3):
    """Count what an eager float32 step of the `paper` preset dispatches in the main process.

    As on a GPU, a worker process draws the tables. Small tables keep the batch in one piece.
    """
    os.environ["PROBEKIT_COMPILE"] = "0"
    torch.set_num_threads(1)  # a dispatch mode does not reach worker threads
    job, counter = make_job(preset="paper"), OperationCounter()
    prior = Prior(train_rows=row_count, train_variables=[4], block=job.recipe.batch_size)
    stream = Stream(load_encoder(encoder, precision="float32", device="cpu"), prior)
    run_step_window(stream, [job], counter.count_calls(), 2, step_count, workers=1)
    kinds = [
        kind + suffix
        for suffix in ("", ", CPU only")
        for kind in ("operations", "views", "synchronizations")
    ]
    call_sites = [
        {"call": name, "caller": caller, "kind": kind, "per step": count / step_count}
        for (name, caller, kind), count in counter.call_sites.most_common()
    ]
    return {kind: counter.totals[kind] / step_count for kind in kinds} | {"calls": call_sites}


def main(checkout, function_name, arguments):
    if Path(probekit.__file__).parents[1] != Path(checkout):
        sys.exit(f"Imported {probekit.__file__}; expected the package in {checkout}.")
    print(json.dumps(globals()[function_name](**json.loads(arguments))))


if __name__ == "__main__":
    main(*sys.argv[1:])
