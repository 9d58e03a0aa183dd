"""The records in a run directory, as probes/README.md describes them."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from probekit.activations.keys import Key
from probekit.activations.manifest import Provenance
from probekit.config import Config, Record, compute_digest, compute_fingerprint
from probekit.data.probe_target import GRAPH_INFO, Target, TargetInfo
from probekit.errors import ProbekitError
from probekit.metrics.summary import Summary
from probekit.models.metadata import Precision
from probekit.plugins import digest_code
from probekit.priors.targets import GRAPH_TARGETS, TARGETS, resolve_target
from probekit.probes.options import ProbeOptions

RUNS = Path("probes")
BUNDLED_RUN = "small-standard"
WEIGHTS_FILE = "weights.safetensors"
CURVE_FILE = "curve.csv"
SCORES_FILE = "test_scores.csv"


class TrainingConfig(Config):
    """How a probe is trained. `make_job` takes each field by keyword.

    Attributes:
        steps: The number of optimizer steps.
        batch_size: The tables in a step, over all processes.
        optimiser: `muon` for hidden matrices and AdamW for the rest, or `adamw` for all.
        learning_rate: The peak of the schedule.
        schedule: `trapezoid` or `cosine`.
        weight_decay: The optimizer's weight decay.
        reuse: The number of steps that use each table.
        row_share: The fraction of a table's rows in each use, drawn afresh.
        shuffle_variables: Whether each use has a fresh order of variables.
        balance_edges: Whether true edges are weighted by the graph's sparsity.
        weigh_by_size: Whether a table's loss has a weight in proportion to its variables, so that
            small graphs do not dominate.
        acyclicity: The factor on the penalty on cycles.
        validations: The number of validations in a run.
        patience: On a finite set of tables, training stops after this many consecutive validations
            that improve neither AP nor loss. None never stops early.
        seed: Seeds the initial weights and the sampling.
        ranking_weight: The factor on a loss on the order of each table's pairs.
    """

    V1_FIELDS = (
        "steps batch_size optimiser learning_rate schedule weight_decay reuse row_share "
        "shuffle_variables balance_edges weigh_by_size acyclicity validations patience seed"
    )

    steps: int = Field(ge=1, le=100_000_000)
    batch_size: int = Field(8, ge=1, le=4096)
    optimiser: Literal["muon", "adamw"] = "muon"
    learning_rate: PositiveFloat = 3e-3
    schedule: Literal["trapezoid", "cosine"] = "trapezoid"
    weight_decay: NonNegativeFloat = 0.01
    reuse: int = Field(1, ge=1, le=64)
    row_share: float = Field(1.0, gt=0, le=1)
    shuffle_variables: bool = True
    balance_edges: bool = False
    weigh_by_size: bool = False
    acyclicity: NonNegativeFloat = 1.0
    validations: PositiveInt = 10
    patience: PositiveInt | None = 4
    seed: NonNegativeInt = 0
    ranking_weight: NonNegativeFloat = 0.0


class ProbeJob(Config):
    """One probe to train. `make_job` creates it.

    Attributes:
        probe: A built-in probe, an entry point or `module:Class`.
        layer: The encoder layer that it reads.
        options: Its architecture.
        recipe: Its training settings.
        target: The name of what it decodes.
        hook_point: The hook point of `layer` that the probe reads, if it is not the output.
        custom_target: The description of a user's target, whose code no file stores.
        custom_options: The changed values of the fields that a user's probe adds to its options.
        initial_weights: The digest of the weights of `initial_run`, if training starts from one.
    """

    V1_FIELDS = "probe layer options recipe target"

    probe: str
    layer: NonNegativeInt
    options: ProbeOptions
    recipe: TrainingConfig
    target: str = "edges"
    hook_point: str | None = None
    custom_target: TargetInfo | None = None
    custom_options: dict[str, JsonValue] | None = None
    initial_weights: str | None = None
    _target: Target | None = PrivateAttr(None)
    _initial_run: Path | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _validate_target(self) -> Self:
        if self.custom_target is None and self.target not in TARGETS:
            raise ValueError(f"`target` is {self.target!r}; expected one of {', '.join(TARGETS)}")
        return self

    def __hash__(self) -> int:
        return hash(compute_fingerprint(self.dump_identity()))

    @property
    def target_info(self) -> TargetInfo:
        if self.custom_target:
            return self.custom_target
        return GRAPH_INFO if self.target in GRAPH_TARGETS else TARGETS[self.target].info

    @property
    def target_key(self) -> str:
        """The target's key in a batch. Two of a user's targets may have the same name."""
        return f"{self.target}@{self.custom_target.code}" if self.custom_target else self.target

    def replace_target(self, target: str | Target) -> Self:
        """Return this job with another target. A `module:attribute` is imported."""
        resolved = resolve_target(target)
        name, info = resolved.name, None
        if resolved is not TARGETS.get(name):
            name = target if isinstance(target, str) else name
            code = compute_fingerprint([digest_code(resolved.compute), resolved.info.model_dump()])
            info = resolved.info.model_copy(update={"code": code})
        job = self.model_copy(update={"target": name, "custom_target": info})
        job._target = resolved if info else None
        return job

    def get_target(self) -> Target:
        """Raise `ProbekitError` for a user's target if this job was read from a file."""
        if self.custom_target and self._target is None:
            raise ProbekitError(
                f"The target {self.target} is your own, and a run's files never import code. "
                "Name it again as `target`."
            )
        return self._target or TARGETS[self.target]

    def get_key(self, layer: int) -> Key:
        """Return the key of the activations that the probe reads as `layer`."""
        return self.hook_point if self.hook_point and layer == self.layer else layer


class OutputScaling(Config):
    """A probe's output times `scale`, plus `offset`, is the target's value or logit."""

    offset: tuple[float, ...] = (0.0,)
    scale: PositiveFloat = 1.0


class RunConfig(Record):
    """The contents of `run.json`: a job and the tables that it is trained on.

    Attributes:
        fingerprint: The digest of everything that must be equal to resume.
        job: The probe and its settings.
        probe_code: The digest of a plug-in probe's code.
        provenance: The origin of the activations.
        train_tables: The number of training tables, or None for a stream.
        val_tables: The number of validation tables.
        test_tables: The number of test tables.
        precision: The encoder's number format.
        cache: The cache's directory, if there was one.
        width: The width of the probe's input. None is the encoder's width.
    """

    FILE: ClassVar[str] = "run.json"
    KIND: ClassVar[str] = "run"

    fingerprint: str = ""
    job: ProbeJob
    probe_code: str | None = None
    provenance: Provenance
    train_tables: int | None
    val_tables: int
    test_tables: int
    precision: Precision
    cache: str | None
    width: PositiveInt | None = None

    def get_identity(self) -> dict[str, Any]:
        """What must be equal to resume. Where the tables are stored may change."""
        counts = self.model_dump(include={"train_tables", "val_tables", "test_tables"})
        code = self.model_dump(include={"probe_code"}, exclude_none=True)
        return self.job.dump_identity() | code | self.provenance.get_identity() | counts


class Result(Record):
    """The contents of `result.json`. It is written last, so a run that has one is finished.

    Attributes:
        parameters: The probe's parameter count.
        steps: The number of steps that were run.
        best_step: The step of the stored weights.
        seconds: The duration of the training.
        cached_tables: The number of training tables that were read from a cache.
        live_tables: The number that were streamed.
        threshold: The edge probability with the best validation F1.
        val_score: The best validation AP for a graph, and R² or D² for another target.
        code_length: The online code of the training graphs, in bits per ordered pair. It is None
            after a start from `initial_run`.
        test: The scores on the test split.
    """

    FILE: ClassVar[str] = "result.json"
    KIND: ClassVar[str] = "finished run"

    encoder: str
    probe: str
    layer: int
    parameters: int
    steps: int
    best_step: int
    seconds: float
    cached_tables: int
    live_tables: int
    val_ap: float | None
    threshold: float
    target: str = "edges"
    hook_point: str | None = None
    val_score: float | None = None
    scaling: OutputScaling = OutputScaling()
    code_length: float | None = None
    weights_digest: str | None = None
    test: Summary

    @property
    def title(self) -> str:
        target = "" if self.target == "edges" else f" (target: {self.target})"
        return (
            f"{self.probe} on {self.hook_point or f'layer {self.layer}'} of {self.encoder}{target}"
        )


def resolve_run_directory(run: str | Path) -> Path:
    """Return the bundled run's directory for its name, unless that path exists."""
    if str(run) == BUNDLED_RUN and not Path(run).exists():
        return Path(__file__).parent / "bundled" / BUNDLED_RUN
    return Path(run)


def read_weights(directory: Path, expected_digest: str | None) -> bytes:
    path = directory / WEIGHTS_FILE
    content = path.read_bytes() if path.is_file() else b""
    if not content or expected_digest not in (None, compute_digest(content)):
        raise ProbekitError(
            f"{path} is missing or damaged. Restore it, or train the run again in a new directory."
        )
    return content


def read_finished(directory: Path) -> tuple[RunConfig, Result]:
    run = RunConfig.read(directory)
    if not Result.exists(directory):
        raise ProbekitError(
            f"The run {directory} has not finished. Repeat its command to resume it."
        )
    return run, Result.read(directory)
