"""A study directory: its tables, and where its runs and scores are stored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.activations.stream import Stream
from probekit.analysis.config import MIXED, OBSERVATIONAL, RunSpec, StudyConfig
from probekit.analysis.encoders import StudyEncoders
from probekit.analysis.results import PreviousResults
from probekit.analysis.tasks import LabeledTable, draw_task
from probekit.baselines.base import Loader
from probekit.baselines.registry import BASELINES, create_loader, get_baseline
from probekit.data.preprocessing import impute_table
from probekit.data.probe_target import Target
from probekit.data.tables import Table
from probekit.data.targets import drop_interventional_rows
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.models.hooked_model import HookedModel
from probekit.models.metadata import Label, slug
from probekit.models.patching import PatchingTask
from probekit.priors.base import BasePrior
from probekit.probes.registry import code_digest
from probekit.progress import SILENT, Reporter
from probekit.training.runs import SCORES_FILE, ProbeJob, RunConfig

SCORE_FILES = {MIXED: SCORES_FILE, OBSERVATIONAL: "observational_scores.csv"}
BASELINES_DIRECTORY = "baselines"
_TABLES_PER_FILE = 20


@dataclass(frozen=True)
class BaselineFile:
    """The scores of one baseline on the test tables `indices`, with the kind of `rows`."""

    baseline: str
    rows: str
    indices: Sequence[int]
    path: Path

    def read(self) -> pd.DataFrame | None:
        """Return the scores, or None if some are missing."""
        frame = pd.read_csv(self.path, nrows=len(self.indices)) if self.path.exists() else None
        return frame if frame is not None and len(frame) == len(self.indices) else None


class Study:
    """What `open_study` returns. `design` is the content of study.json.

    `required_baselines` are those that the user named. Any other one is omitted if it is not
    installed, or is a plug-in with work left.
    `user_prior` is the prior that `design` describes, if that is not a built-in one.
    `target` is the user's argument behind `design.target`.
    """

    def __init__(
        self,
        directory: Path,
        design: StudyConfig,
        encoders: Sequence[Encoder],
        reporter: Reporter = SILENT,
        required_baselines: Sequence[str] = (),
        data: LabeledTable | None = None,
        user_prior: BasePrior | None = None,
        target: str | Target | None = None,
    ) -> None:
        self._user_prior, self.target = user_prior, target
        self.directory, self.design, self.reporter = directory, design, reporter
        self.required_baselines, self.data = required_baselines, data
        self.encoders = StudyEncoders(directory, design, encoders, reporter)
        self.device = self.encoders.device
        self.runs_directory = directory / "runs"
        self.previous = PreviousResults(directory)
        self._finished_runs: dict[tuple[str | None, Label, ProbeJob, str | None], Path] = {}

    @cached_property
    def prior(self) -> BasePrior:
        batch_size = self.design.training["standard"].recipe.batch_size
        prior = self._user_prior or self.design.budget.prior
        assert isinstance(prior, BasePrior)
        return prior.model_copy(update={"block": batch_size})

    @cached_property
    def table_indices(self) -> dict[str, Sequence[int]]:
        """The test tables of each kind of rows. A table may have too few observational rows."""
        indices = range(0 if self.design.target else self.design.budget.observational)
        tables = zip(indices, self.make_tables(OBSERVATIONAL, indices), strict=True)
        return {
            MIXED: range(self.design.budget.test),
            OBSERVATIONAL: [index for index, table in tables if table.shape[0] >= 2],
        }

    def make_tables(self, rows: str, indices: Sequence[int]) -> list[Table]:
        tables = [impute_table(self.prior.table("test", index)) for index in indices]
        return tables if rows == MIXED else list(map(drop_interventional_rows, tables))

    def draw_task(self, model: HookedModel, index: int) -> PatchingTask:
        """Return a test task from the study's table, or from the prior if it has none."""
        if self.design.data and self.data is None:
            raise ProbekitError(
                f"This study has work left on {self.design.data.name}. Pass it as `data`, "
                f"with `target_column={self.design.data.target_column}`."
            )
        return draw_task(model, self.data, index)

    def make_stream(self, encoder: Encoder, label: Label) -> Stream:
        budget = self.design.budget
        return Stream(encoder, self.prior, label=label, val=budget.val, test=budget.test)

    def make_job(self, spec: RunSpec, seed: int, **recipe_changes: Any) -> ProbeJob:
        """Return `design.make_job` with the code of the study's target, ready to train."""
        job = self.design.make_job(spec, seed, **recipe_changes)
        return job.replace_target(self.target) if self.target else job

    def index_runs(self) -> None:
        """Read the record of each finished run, for `find_run_directory`."""
        indexed = set(self._finished_runs.values())
        for path in sorted(self.runs_directory.glob(f"*/{SCORE_FILES[OBSERVATIONAL]}")):
            if path.parent not in indexed:
                run = RunConfig.read(path.parent)
                key = run.provenance.encoder.weights, run.provenance.label, run.job, run.probe_code
                self._finished_runs[key] = path.parent

    def find_run_directory(self, spec: RunSpec, seed: int) -> Path | None:
        """Return the directory of a run that was finished at the last `index_runs`."""
        if not self._finished_runs:
            return None
        digest = self.encoders.find_digest(self.design.get_encoder_key(spec.weights, seed))
        job = self.design.make_job(spec, seed)
        return self._finished_runs.get((digest, spec.label, job, code_digest(spec.probe)))

    def is_finished(self, spec: RunSpec, seed: int) -> bool:
        """Whether the run's scores are in its directory, or else in results.csv."""
        if self.find_run_directory(spec, seed):
            return True
        # results.csv does not record the code of a user's probe, which may have changed.
        return code_digest(spec.probe) is None and self.previous.find_run(spec, seed) is not None

    def create_baseline_loader(self, name: str) -> Loader:
        """Raise `ProbekitError` if `name` is not installed, or is an unrequested plug-in."""
        if name not in BASELINES and name not in self.required_baselines:
            raise ProbekitError(
                f"A stored file never imports code. If you trust {name}, name it again in "
                "`baselines`."
            )
        return create_loader(name, self.design.budget.resamples)

    def list_baseline_files(self, name: str) -> list[BaselineFile]:
        budget = self.design.budget
        if code := self.design.baseline_codes.get(name):
            stem = f"{slug(name)}-{slug(code)}"
        else:
            stem = name if (version := get_baseline(name).version) == 1 else f"{name}-v{version}"
        counts = {MIXED: budget.get_table_count(name)}
        counts[OBSERVATIONAL] = max(1, counts[MIXED] * budget.observational // budget.test)
        return [
            BaselineFile(
                name,
                rows,
                indices[start : start + _TABLES_PER_FILE],
                self.directory / BASELINES_DIRECTORY / f"{stem}-{rows}-{start:05}.csv",
            )
            for rows, count in counts.items()
            for indices in [self.table_indices[rows][:count]]
            for start in range(0, len(indices), _TABLES_PER_FILE)
        ]

    def read_baseline_scores(self, name: str) -> pd.DataFrame | None:
        """Return a baseline's scores from its files, or else results.csv, if either has all."""
        files = self.list_baseline_files(name)
        frames = [file.read() for file in files]
        if any(frame is None for frame in frames):
            frames = [self.previous.find_baseline(name, file.rows, file.indices) for file in files]
        complete = [
            frame.assign(rows=file.rows, table=file.indices)
            for file, frame in zip(files, frames, strict=True)
            if frame is not None
        ]
        return pd.concat(complete) if len(complete) == len(files) else None

    def get_timing_path(self, probe: str) -> Path:
        return self.directory / BASELINES_DIRECTORY / f"seconds-{probe.replace(':', '-')}.csv"
