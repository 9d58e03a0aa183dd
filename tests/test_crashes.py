"""Crash recovery of real processes. PROBEKIT_TEST_KILLS sets the kill count per command."""

import errno
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import probekit
from probekit.analysis.presets import BUDGETS
from probekit.cli.app import main
from probekit.training import checkpoint

KILL_COUNT = int(os.environ.get("PROBEKIT_TEST_KILLS", 2))
MAX_KILL_ATTEMPTS = 10
TIMEOUT_SECONDS = 600
CSV_OUTPUTS = ("scores.csv", "results.csv", "features.csv")
CONTEXT = multiprocessing.get_context("forkserver")  # imports the modules only once
CONTEXT.set_forkserver_preload(
    ["probekit.analysis.study", "probekit.cli.app", "probekit.sae.training", "torch._dynamo"]
)
COMMAND_LINES = {
    "cache": "cache --encoder {encoder} --train 40 --val 2 --test 2 --precision float32",
    "probe": "probe --cache {cache} --layer 2 --steps 24 --tokens 4 --workers 1",
    "sae": "sae --cache {cache} --hook-point 2.output --k 2 --k 4 --steps 24",
    "pretrain": "pretrain --steps 24 --width 16 --layers 2",
    "study": "study targets --encoder {encoder} --preset small --layer 1 --layers 1 --seeds 1",
}


def run_command(line, max_file_bytes=None, stderr=None):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    checkpoint.CHECKPOINT_SECONDS = 0.1
    prior = probekit.Prior(train_variables=[4], train_rows=30, test_variables=[4], test_rows=40)
    small = {"prior": prior, "settings": {"steps": 12, "validations": 1}, "test": 6}
    BUDGETS["small"] = BUDGETS["quick"].model_copy(update=small)
    if stderr:
        os.dup2(stderr.fileno(), 2)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    main(line.split())


def start_job(line, directory, **options):
    arguments = (f"{line} --device cpu --out {Path(directory).absolute()}",)
    process = CONTEXT.Process(target=run_command, args=arguments, kwargs=options)
    process.start()
    return process


def wait_for_exit(process):
    process.join(TIMEOUT_SECONDS)
    if process.is_alive():
        process.kill()
        pytest.fail(f"The job did not exit within {TIMEOUT_SECONDS} s.")
    return process.exitcode


def run_to_completion(line, directory, **options):
    return wait_for_exit(start_job(line, directory, **options))


def wait_until(predicate, timeout=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(0.01)


def wait_for_output_directory(process, directory):
    wait_until(lambda: Path(directory).exists() or not process.is_alive())
    assert Path(directory).exists(), f"The job exited with {process.exitcode} and wrote nothing."


def read_outputs(directory):
    """Return the contents of a job's output files, except those that contain timings."""
    outputs = {}
    for path in Path(directory).rglob("*"):
        if path.suffix == ".safetensors":
            outputs[path.relative_to(directory)] = [t.tolist() for t in load_file(path).values()]
        elif path.suffix in (".h5", ".ckpt") or path.name.endswith(CSV_OUTPUTS):
            outputs[path.relative_to(directory)] = path.read_bytes()
    return outputs


@pytest.fixture(scope="module", params=COMMAND_LINES)
def uninterrupted_run(request, tiny_path, tiny_cache, tmp_path_factory):
    """Return a command line, its outputs, and its duration from the first write."""
    line = COMMAND_LINES[request.param].format(encoder=tiny_path, cache=tiny_cache.directory)
    process = start_job(line, directory := tmp_path_factory.mktemp("uninterrupted") / "job")
    wait_for_output_directory(process, directory)
    start_time = time.monotonic()
    assert wait_for_exit(process) == 0 and read_outputs(directory)
    return line, read_outputs(directory), time.monotonic() - start_time


@pytest.mark.parametrize("kill_index", range(KILL_COUNT))
def test_killed_job_resumes_to_identical_outputs(uninterrupted_run, kill_index):
    line, expected, duration = uninterrupted_run
    delay = np.random.default_rng([kill_index, len(line.split())]).uniform(0.1, 0.9) * duration
    signal_number = signal.SIGINT if kill_index % 4 == 1 else signal.SIGKILL
    # The duration varies with the load, so halve the delay until the signal precedes completion.
    for attempt in range(MAX_KILL_ATTEMPTS):
        process = start_job(line, directory := f"job{attempt}")
        wait_for_output_directory(process, directory)
        process.join(delay / 2**attempt)
        assert process.exitcode in (None, 0), "The job failed before the signal."
        if process.is_alive():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal_number)
        if wait_for_exit(process) != 0 and read_outputs(directory).keys() < expected.keys():
            break
    else:
        pytest.fail("No signal interrupted the job before it had written all outputs.")
    if signal_number == signal.SIGKILL:
        assert process.exitcode == -signal.SIGKILL
    assert run_to_completion(line, directory) == 0
    assert read_outputs(directory) == expected


def test_full_disk_prints_one_error_and_job_resumes(uninterrupted_run):
    line, expected, _ = uninterrupted_run
    reader, writer = CONTEXT.Pipe(duplex=False)  # RLIMIT_FSIZE would also apply to a log file
    assert run_to_completion(line, "job", max_file_bytes=6000, stderr=writer) == 2
    writer.close()
    stderr = os.read(reader.fileno(), 1 << 16).decode()
    (message,) = (text for text in stderr.splitlines() if text.startswith("Error: "))
    assert os.strerror(errno.EFBIG) in message and "free disk space" in message
    assert "Traceback" not in stderr
    assert run_to_completion(line, "job") == 0
    assert read_outputs("job") == expected


def test_concurrent_jobs_share_directory_or_one_exits(uninterrupted_run):
    line, expected, _ = uninterrupted_run
    processes = [start_job(line, "job") for _ in range(2)]
    assert sorted(map(wait_for_exit, processes)) in ([0, 0], [0, 2])
    assert read_outputs("job") == expected


@pytest.mark.parametrize(
    "line",
    ["probe --stream --encoder raw:8 --probe linear --steps 100000 --workers 2", "evaluate dcdi"],
)
def test_workers_exit_when_parent_is_killed(line):
    parent = psutil.Popen([sys.executable, "-m", "probekit", *line.split()])
    while sum(child.cpu_times().user > 0.1 for child in parent.children()) < 2:
        assert parent.poll() is None
        time.sleep(0.1)
    workers = parent.children(recursive=True)
    parent.kill()

    def is_alive(worker):
        try:
            return worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:  # it exited between the two calls
            return False

    wait_until(lambda: not any(map(is_alive, workers)), timeout=30)


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="CUDA reserves more address space than the limit"
)
def test_oversized_jobs_are_rejected_under_memory_limit():
    lines = [
        "simulate --rows 10000000000",
        "simulate --variables 100000",
        "cache --encoder mini --train 10000000",
        "cache --encoder mini --train 100000000000",
        "cache --encoder raw:99999999",
        "pretrain --width 1024 --layers 48 --batch-size 4096",
        "probe --stream --encoder mini --steps 100000000000",
        "probe --stream --encoder random:tabpfn-v2 --layer 0-12 --batch-size 4096",
        "probe --stream --encoder raw:4096 --depth 48",
        "study all --encoder mini --seeds 1000000",
    ]
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
from probekit.cli.app import main
for line in {lines}:
    try:
        main(line.split())
    except SystemExit as error:
        assert error.code == 2, line
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Error: ") == len(lines) and not list(Path().iterdir())
