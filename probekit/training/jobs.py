"""From jobs to run directories: naming, reuse, locks and the checks before training."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from probekit.activations.source import Source
from probekit.config import check_config_matches, compute_fingerprint
from probekit.devices import (
    configure_malloc,
    fork_rng,
    list_reduced_formats,
    require_memory,
    select_device,
)
from probekit.distributed import DistributedContext
from probekit.errors import ProbekitError, check_type
from probekit.models.base import Encoder
from probekit.models.metadata import format_layers, slug
from probekit.plugins import digest_source_file
from probekit.probes.base import Probe
from probekit.probes.pooled_linear import PooledLinearProbe
from probekit.probes.registry import (
    PROBES,
    check_variables,
    code_digest,
    resolve_probe,
    select_probe_class,
)
from probekit.progress import PROGRESS_BAR, Reporter
from probekit.storage import acquire_lock
from probekit.training.curve_logging import open_tensorboard, require_tensorboard
from probekit.training.dataloader import get_default_workers
from probekit.training.loop import TrainingLoop
from probekit.training.predict import make_setup
from probekit.training.probe_run import ProbeRun
from probekit.training.ridge import RidgeLoop, RidgeRun
from probekit.training.run_group import RunGroup
from probekit.training.runs import RUNS, ProbeJob, Result, RunConfig
from probekit.training.trainer import require_parameter_memory
from probekit.training.warm_start import read_initial_weights


def train_probes(
    source: Source,
    jobs: Sequence[ProbeJob],
    *,
    out: str | Path | None = None,
    root: str | Path = RUNS,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
    alone: bool = False,
    tensorboard: bool = False,
    reporter: Reporter = PROGRESS_BAR,
) -> list[Path]:
    """Train or resume each job, and return the run directories. Finished runs are not repeated.

    A `linear` probe of a continuous target is solved in closed form.

    Args:
        source: A cache or a `Stream`.
        jobs: Results of `make_job`.
        out: The run directory of one job, or the parent of several.
        root: Without `out`, the parent of directories that are named after the runs' fingerprints.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: `float32` forbids bfloat16 in the probes' steps. By default they use it where
            the device has it, unless the source's encoder runs in float32.
        workers: The processes that draw and read tables. The default is 0 on a CPU.
        alone: Under torchrun, train without the other processes.
        tensorboard: Also log each run's curve to `tensorboard/` in its directory.
        reporter: Receives notes and progress. The default draws a bar in a terminal or notebook.

    Raises:
        ProbekitError: If a job does not fit the source or the memory, if a directory holds another
            run, or if a loss is not finite.
    """
    check_type("source", source, Source, "open_cache() or Stream")
    check_type("jobs", jobs, list | tuple)
    for job in jobs:
        check_type("jobs", job, ProbeJob, "make_job")
    configure_malloc()
    target_device = select_device(device)
    context = DistributedContext() if alone else DistributedContext.initialize(target_device)
    plans = _plan_runs(source, jobs, out, Path(root))
    if tensorboard:
        require_tensorboard()
    groups: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for directory, config in dict(plans).items():
        if Result.exists(directory):
            continue
        job, recipe = config.job, config.job.recipe
        _check_tables(source, job)
        probe, width = _build_probe(source, job, target_device)
        config = config.model_copy(update={"width": width})
        key = recipe.steps, recipe.batch_size, recipe.reuse, recipe.validations
        if type(probe) is PooledLinearProbe and job.target_info.kind == "continuous":
            groups[RidgeLoop, *key].append(RidgeRun(config, directory, probe))
        else:
            compute = _choose_compute(source, precision, target_device)
            groups[TrainingLoop, *key].append(ProbeRun(config, directory, probe, compute))
    loops: list[RunGroup[Any]] = [
        loop_class(source, runs, target_device, context, reporter)
        for (loop_class, *_), runs in groups.items()
    ]
    for loop in loops:
        source.require_layers(loop.layers)
        loop.fit_scalings()
        hint = "Lower `batch_size` or `reuse`, or sweep fewer layers."
        require_memory(loop.estimate_buffer_bytes(), target_device, "The batches", hint)
    context.all_gather(None)  # all processes have read the directories before any is written

    with ExitStack() as stack:
        for run in (run for loop in loops for run in loop.runs):
            if context.is_main_process:
                stack.enter_context(acquire_lock(run.directory))
                _find_stored_run(run.directory, run.config)  # another process may have been faster
                run.config.write(run.directory)
            run.resume()
            if tensorboard and context.is_main_process:
                run.log_point = stack.enter_context(open_tensorboard(run.directory, run.state.step))
        for loop in loops:
            loop.train(get_default_workers(target_device) if workers is None else workers)
    context.all_gather(None)
    return [directory for directory, _ in plans]


def plan_run(
    source: Source, job: ProbeJob, out: str | Path | None, root: Path
) -> tuple[Path, RunConfig]:
    """Return a job's directory, which is `out` or else lies in `root`, and its record."""
    config = RunConfig(
        job=job,
        probe_code=code_digest(job.probe),
        provenance=source.provenance,
        train_tables=None if source.prior else source.counts.train,
        val_tables=source.counts.val,
        test_tables=source.counts.test,
        precision=source.precision,
        cache=source.directory and str(source.directory),
    )
    config = config.model_copy(update={"fingerprint": compute_fingerprint(config.get_identity())})
    name = f"{source.provenance.encoder.slug}-{_format_name(job)}-{config.fingerprint[:8]}"
    directory = root / name if out is None else Path(out)
    return directory, _find_stored_run(directory, config) or config


def _format_name(job: ProbeJob) -> str:
    location = slug(job.hook_point) if job.hook_point else f"layer{job.layer:02}"
    target = "" if job.target_info.is_graph else f"-{slug(job.target)}"
    return f"{slug(job.probe)}-{location}{target}"


def _plan_runs(
    source: Source, jobs: Sequence[ProbeJob], out: str | Path | None, root: Path
) -> list[tuple[Path, RunConfig]]:
    if out is None or len(jobs) == 1:
        return [plan_run(source, job, out, root) for job in jobs]
    # Jobs with the same probe and layer are told apart by their seed, or else by all settings.
    names = {job: _format_name(job) for job in jobs}
    for make_suffix in (
        lambda job: f"-seed{job.recipe.seed}",
        lambda job: f"-{compute_fingerprint(job.dump_identity())[:8]}",
    ):
        counts = Counter(names.values())
        names |= {job: name + make_suffix(job) for job, name in names.items() if counts[name] > 1}
    return [plan_run(source, job, Path(out, names[job]), root) for job in jobs]


def _find_stored_run(directory: Path, config: RunConfig) -> RunConfig | None:
    """Return the directory's record. Raise `ProbekitError` if it describes another run."""
    if (stored := RunConfig.find(directory)) is None:
        return None
    # Release 0.1 recorded the digest of a probe's file, and not of its definition.
    if config.probe_code and stored.probe_code:
        file_digest = digest_source_file(resolve_probe(config.job.probe))
        if stored.probe_code == file_digest:
            config = config.model_copy(update={"probe_code": file_digest})
    check_config_matches(directory, "run", stored.get_identity(), config.get_identity())
    return config.model_copy(update={"fingerprint": stored.fingerprint})


def _choose_compute(source: Source, precision: str, device: torch.device) -> str:
    """A probe's arithmetic follows the device, whatever format its cache was computed in."""
    encoder = source.loaded_encoder
    requested = encoder.precision.compute if encoder and precision == "auto" else precision
    is_reduced = requested != "float32" and "bfloat16" in list_reduced_formats(device)
    return "bfloat16" if is_reduced else "float32"


def _build_probe(source: Source, job: ProbeJob, device: torch.device) -> tuple[Probe, int]:
    """Return the job's probe on `device`, and the width of its input."""
    info = source.provenance.encoder
    if job.layer > info.depth:
        raise ProbekitError(
            f"{info.name} has no layer {job.layer}. Choose `layer` from 0-{info.depth}."
        )

    def get_encoder() -> Encoder:
        if source.provenance.edits:
            raise ProbekitError(
                f"The probe {job.probe} runs the encoder itself, where edits do not apply. "
                "Choose another `probe`."
            )
        with torch.device("cpu"):  # also while the probe is built on the meta device
            return source.encoder(device)

    if source.prior:
        source.encoder(device)
    probe_class = select_probe_class(job.probe, job.target_info)
    # no-decoder reads only the layers before its own.
    width = source.get_width(0 if job.probe == "no-decoder" else job.get_key(job.layer))
    setup = make_setup(probe_class, job, width, get_encoder)
    if job.probe in PROBES:  # a user's constructor may not work on the meta device
        require_parameter_memory(lambda: probe_class(setup), device, "Lower `depth`.")
    with fork_rng(job.recipe.seed):
        probe = probe_class(setup)
    if job.hook_point and probe.layers != (job.layer,):
        raise ProbekitError(
            f"The probe {job.probe} reads the outputs of layers {format_layers(probe.layers)}, "
            f"so it cannot read {job.hook_point}. Choose another `probe`."
        )
    check_variables(probe, source.most_variables)
    if job.initial_weights:
        probe.load_state_dict(safetensors.torch.load(read_initial_weights(job, source.provenance)))
    return probe.to(device), width


def _check_tables(source: Source, job: ProbeJob) -> None:
    source.require_splits("A probe")
    if job.target_info.is_graph and not source.has_graphs:
        raise ProbekitError(
            f"The tables of {source.directory or source.provenance.describe_tables()} have no true "
            "graphs to learn from. Use tables that come with their edges, or another `target`."
        )
