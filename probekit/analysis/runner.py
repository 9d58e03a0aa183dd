"""Run the missing work of a study, and write its results and report once nothing is left."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from probekit.activations.stream import Stream
from probekit.analysis.collect import write_results
from probekit.analysis.compatibility import check_compatible, merge_designs
from probekit.analysis.config import MIXED, OBSERVATIONAL, PRETRAINED, Run, StudyConfig
from probekit.analysis.definition import get_definition
from probekit.analysis.measurements import list_measurement_files
from probekit.analysis.report import write_report
from probekit.analysis.study import SCORE_FILES, BaselineFile, Study
from probekit.baselines.base import Fit
from probekit.baselines.pool import run_fits
from probekit.baselines.runner import score_fit
from probekit.errors import ProbekitError
from probekit.io.writers import format_csv
from probekit.models.metadata import IN_MEMORY, Label
from probekit.storage import acquire_lock, validate_shard, write_text
from probekit.training.inference import load_probe, score_together
from probekit.training.jobs import train_probes

STAGES = ("encoders", "runs", "baselines", "measurements")
_TIMED_TABLES, _TIMING_TIMEOUT_SECONDS = 20, 3600


@dataclass(frozen=True)
class StudyStatus:
    """`left` counts the unfinished runs and files in `folder`. `report` is None until it is 0."""

    folder: Path
    left: int
    report: Path | None


def run_study(
    study: Study, *, shard: tuple[int, int] = (0, 1), only: Sequence[str] | None = None
) -> StudyStatus:
    """Do the missing work. The call that leaves none writes the results and the report.

    Args:
        study: The return value of `open_study`.
        shard: (I, N), to do part I of N. An encoder pass is never split.
        only: The stages to do, by default all of `STAGES`. `encoders` creates the degraded
            checkpoints, which `runs` also does when it needs them.

    Raises:
        ProbekitError: An argument is invalid, a required baseline or encoder is unavailable, or
            another process is working on the same shard.
    """
    validate_shard(shard)
    stages = STAGES if only is None else only
    if unknown_stages := set(stages) - set(STAGES):
        raise ProbekitError(f"`only` has {min(unknown_stages)!r}; expected {', '.join(STAGES)}.")
    _write_design(study, check_baselines="baselines" in stages)
    (shard_index, shard_count), design = shard, study.design
    lock_name = "-".join(["part", str(shard_index), "of", str(shard_count), *(only or ())])
    with acquire_lock(study.directory, lock_name):
        study.index_runs()
        groups = design.group_runs()
        for key, label in assign_passes(groups, shard_count)[shard_index]:
            runs = [run for run in groups[key, label] if not study.is_finished(*run)]
            if runs and {"encoders", "runs"} & set(stages):
                _prepare_encoder(study, key)
            if runs and "runs" in stages:
                _train_runs(study, key, label, runs)
        if "baselines" in stages:
            _run_baselines(study, shard)
        if "measurements" in stages:
            files = list_measurement_files(study)
            files = [file for file in files if _is_assigned(file.path, shard)]
            for index, file in enumerate(files):
                study.reporter.advance("Measuring", index, len(files), file.study_name)
                file.write(study)

    with acquire_lock(study.directory, "report", timeout=-1):
        study.index_runs()
        remaining_count = (
            sum(not study.is_finished(*run) for runs in groups.values() for run in runs)
            + len(_list_missing_baseline_files(study))
            + sum(not file.path.exists() for file in list_measurement_files(study))
        )
        if remaining_count:
            return StudyStatus(study.directory, remaining_count, None)
        _time_probes(study)
        write_results(study)
        return StudyStatus(study.directory, 0, write_report(study.directory))


def assign_passes[Key](groups: Mapping[Key, Sequence[Run]], shard_count: int) -> list[list[Key]]:
    """Return the encoder passes of each shard: the costliest first, to the least loaded shard.

    The cost is the number of encoder and decoder blocks in a step. It depends only on the grid, so
    all shards agree whenever they start.
    """
    costs = {
        key: max(spec.layer for spec, _ in runs)
        + sum(1 if spec.probe == "linear" else 1 + spec.depth for spec, _ in runs)
        for key, runs in groups.items()
    }
    shards: list[list[Key]] = [[] for _ in range(shard_count)]
    for key in sorted(costs, key=costs.__getitem__, reverse=True):
        min(shards, key=lambda keys: sum(map(costs.__getitem__, keys))).append(key)
    return shards


def _is_assigned(path: Path, shard: tuple[int, int]) -> bool:
    """Assign files by name, so that the assignment does not change as others finish."""
    return zlib.crc32(path.name.encode()) % shard[1] == shard[0]


def _write_design(study: Study, *, check_baselines: bool) -> None:
    update = {"not_run": _find_unavailable_baselines(study)} if check_baselines else {}
    with acquire_lock(study.directory, "design", timeout=600):
        stored = StudyConfig.find(study.directory) or study.design
        check_compatible(study.directory, stored, study.design)  # it may be newer than `study`
        design = merge_designs(stored, study.design.model_copy(update={"not_run": stored.not_run}))
        study.design = study.encoders.design = design.model_copy(update=update)
        study.design.write(study.directory)


def _find_unavailable_baselines(study: Study) -> dict[str, str]:
    """Return the reason for each unfinished baseline that cannot run on this machine."""
    reasons = {}
    for name in study.design.baselines:
        try:
            if study.read_baseline_scores(name) is None:
                study.create_baseline_loader(name)
        except ProbekitError as error:
            if name in study.required_baselines:
                raise
            reasons[name] = str(error)
            study.reporter.note(f"Omitting {name}: {error}")
    return reasons


def _prepare_encoder(study: Study, key: str) -> None:
    """Record all that results need from an encoder, so that its checkpoint may be deleted."""
    design = study.design
    study.encoders.prepare_encoder(key)
    if any(
        design.get_encoder_key(spec.weights, seed) == key
        for name, specs in design.grid.items()
        if get_definition(name).measures_accuracy
        for spec in specs
        for seed in range(design.seeds)
    ):
        study.encoders.measure_accuracy(key)


def _train_runs(study: Study, key: str, label: Label, runs: Sequence[Run]) -> None:
    """Train runs on one encoder and label together, and score them on observational rows."""
    encoder, device = study.encoders.load_encoder(key), str(study.device)
    directories = train_probes(
        study.make_stream(encoder, label),
        [study.make_job(*run) for run in runs],
        root=study.runs_directory,
        device=device,
        alone=True,
        reporter=study.reporter,
    )
    probes = [
        load_probe(directory, encoder=encoder, target=study.target, device=device)
        for directory in directories
    ]
    tables = study.make_tables(OBSERVATIONAL, study.table_indices[OBSERVATIONAL])
    scores = score_together(probes, tables, study.reporter)
    for directory, rows in zip(directories, scores, strict=True):
        content = format_csv([{"encoder": encoder.info.name} | row for row in rows])
        write_text(directory / SCORE_FILES[OBSERVATIONAL], content)


def _list_missing_baseline_files(study: Study) -> list[BaselineFile]:
    return [
        file
        for name in study.design.available_baselines
        if study.read_baseline_scores(name) is None
        for file in study.list_baseline_files(name)
        if file.read() is None
    ]


def _run_baselines(study: Study, shard: tuple[int, int]) -> None:
    budget = study.design.budget
    files = [file for file in _list_missing_baseline_files(study) if _is_assigned(file.path, shard)]
    tables = [study.make_tables(file.rows, file.indices) for file in files]
    loaders = {name: study.create_baseline_loader(name) for name in {f.baseline for f in files}}
    fits = [
        (loaders[file.baseline], table)
        for file, file_tables in zip(files, tables, strict=True)
        for table in file_tables
    ]
    with closing(run_fits(fits, budget.seconds)) as results:
        numbered_results = enumerate(results, 1)
        for file, file_tables in zip(files, tables, strict=True):
            rows = []
            for table, (count, result) in zip(file_tables, numbered_results, strict=False):
                rows.append(score_fit(table, result))
                study.reporter.advance("Running baselines", count, len(fits), file.baseline)
            with acquire_lock(study.directory, file.path.name, timeout=-1):
                write_text(file.path, format_csv(rows))


@cache
def _load_probe_as_baseline(directory: Path, encoder_spec: str, probe: str) -> Fit:
    trained = load_probe(directory, encoder=encoder_spec, probe=probe, device="cpu")
    trained.predict([[0, 1], [1, 0]])  # loads the encoder before the timer starts
    return lambda values, intervened, _: trained.predict(values, intervened)


def _time_probes(study: Study) -> None:
    """Time encoder and probe as a baseline is timed: on one core, table by table.

    The time does not depend on the weights, so a run of one step replaces the trained one, whose
    weights file may be on another machine.
    """
    specs = [
        spec
        for spec in study.design.grid.get("baselines", ())
        if spec.weights == PRETRAINED
        and not study.get_timing_path(spec.probe).exists()
        and not study.previous.has_timing(spec)
    ]
    if not specs:
        return
    encoder = study.encoders.load_encoder(PRETRAINED)
    if encoder.info.spec.startswith(IN_MEMORY):  # a worker process cannot load it
        return
    tables = study.make_tables(MIXED, study.table_indices[MIXED][:_TIMED_TABLES])
    jobs = [study.design.make_job(spec, 0, steps=1, batch_size=1, validations=1) for spec in specs]
    with TemporaryDirectory() as root:
        source = Stream(encoder, study.prior, val=1, test=1)
        directories = train_probes(
            source, jobs, root=Path(root), device=str(study.device), alone=True
        )
        fits = [
            (partial(_load_probe_as_baseline, directory, encoder.info.spec, spec.probe), table)
            for spec, directory in zip(specs, directories, strict=True)
            for table in tables
        ]
        seconds = [{"seconds": fit.seconds} for fit in run_fits(fits, _TIMING_TIMEOUT_SECONDS)]
    for index, spec in enumerate(specs):
        rows = seconds[index * len(tables) : (index + 1) * len(tables)]
        write_text(study.get_timing_path(spec.probe), format_csv(rows))
