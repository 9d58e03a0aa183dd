"""A step of the `paper` preset on TabPFN v2's shape, on a GPU: python -m benchmarks.gpu."""

import os
import tempfile
import time
from contextlib import ExitStack, suppress
from unittest.mock import patch

import torch

from probekit import Prior, Stream, load_encoder, make_job, train_probes
from probekit.progress import Reporter


class StopTraining(Exception):
    pass


class StepTimer(Reporter):
    """Times the steps between `start_step` and `stop_step`, then ends the run."""

    def __init__(self, start_step, stop_step):
        self.start_step, self.stop_step = start_step, stop_step

    def advance(self, task, done, total, detail=""):
        if done in (self.start_step, self.stop_step) and torch.cuda.is_available():
            torch.cuda.synchronize()
        if done == self.start_step:
            self.start_time = time.perf_counter()
        if done == self.stop_step:
            self.step_seconds = (time.perf_counter() - self.start_time) / (done - self.start_step)
            raise StopTraining


def measure_step_seconds(timer, *, is_eager):
    """The eager step has autocast, but no compilation, CUDA graphs or attention kernel."""
    with ExitStack() as stack, suppress(StopTraining):
        stack.enter_context(patch.dict(os.environ, PROBEKIT_COMPILE=str(int(not is_eager))))
        if is_eager:
            target = "probekit.models.tabpfn.adapter.fuse_feature_attention"
            stack.enter_context(patch(target, lambda blocks, device: blocks))
        stream = Stream(load_encoder("random:tabpfn-v2"), Prior(block=32))
        out = stack.enter_context(tempfile.TemporaryDirectory())
        train_probes(stream, [make_job(preset="paper")], out=out, reporter=timer)
    return timer.step_seconds, stream.precision.compute


def main():
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name()}, {os.process_cpu_count()} cores"
    )
    for name, timer in ("default", StepTimer(200, 600)), ("eager", StepTimer(40, 200)):
        seconds, compute = measure_step_seconds(timer, is_eager=name == "eager")
        print(f"{name}: {1e3 * seconds:.1f} ms per step, encoder in {compute}")


if __name__ == "__main__":
    main()
