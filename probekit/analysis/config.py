"""The settings of a study: run specifications and the record in study.json."""

from pathlib import PurePath
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from probekit.analysis.format_v1 import upgrade_study
from probekit.analysis.presets import StudyPreset, TrainingSettings
from probekit.config import Config, Record
from probekit.data.probe_target import TargetInfo
from probekit.metrics.target_scores import METRIC_TITLES, get_primary_metric
from probekit.models.metadata import RAW_DEPTH, V2_BLOCKS, EncoderInfo, Label
from probekit.training.runs import ProbeJob

PRETRAINED, UNTRAINED, RANDOM, RAW = "pretrained", "untrained", "random", "raw"
CONTROLS = (UNTRAINED, RANDOM, RAW)
MIXED, OBSERVATIONAL = "mixed", "observational"  # the rows that a test table keeps
MAIN_PROBES = ("standard", "linear")
PROBES_WITHOUT_DEPTH = ("linear", "no-decoder")


class RunSpec(Config):
    """One point of a study's grid, which is trained once per seed.

    `weights` is pretrained, untrained, random, raw, worse-N or step-N. The Nth encoder of a
    comparison, from N = 2, is pretrained-N, and its control is untrained-N.
    """

    probe: str
    layer: NonNegativeInt
    depth: PositiveInt
    weights: str = PRETRAINED
    label: Label = "constant"
    target: str = "edges"


Run = tuple[RunSpec, int]  # with its seed


class DataInfo(Config):
    """Identifies a user's labeled table. The study directory holds none of its rows."""

    name: str
    target_column: str
    digest: str


class StudyTarget(Config):
    """The target that replaces the graph. `info` has the digest of a user's code."""

    name: str
    info: TargetInfo


class StudyConfig(Record):
    """Everything that determines a study's runs, so that no later default can change them.

    Attributes:
        layer: The layer at which encoders, decoders and baselines are compared.
        layers: The layers that sweeps cover.
        tasks: The number of prediction tasks, for interventions and the lens.
        checkpoints: The paths that `emergence` reads, by pretraining step.
        not_run: The reason for each requested baseline that could not be loaded.
        training: The settings of `linear`, and under `standard` those of all other probes.
        grid: The runs of each study.
        baselines: The requested baselines.
        baseline_codes: The digest of the code of each one that is a plug-in.
        other_encoders: The encoders that `comparison` adds to `encoder`.
        controls: The control weights of this study's grids and measurements.
        redraws_random_weights: Whether each seed has its own draw of random weights.
        includes_all: Whether `all` was requested, which then adds no later study.
        skipped: The reason for each requested study, or part of one, that the encoder lacks.
        data: The table whose tasks replace the prior's, in the studies that can use one.
        target: What the probes of `layers` decode, if it is not the graph.
    """

    FILE: ClassVar[str] = "study.json"
    KIND: ClassVar[str] = "study"

    format_version: int = 2
    encoder: EncoderInfo
    budget: StudyPreset
    layer: PositiveInt
    studies: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    seeds: int = Field(1, ge=1, le=100)
    tasks: int = Field(1, ge=1, le=100_000)
    checkpoints: dict[int, str] = Field(default_factory=dict)
    not_run: dict[str, str] = Field(default_factory=dict)
    training: dict[str, TrainingSettings]
    grid: dict[str, tuple[RunSpec, ...]] = Field(default_factory=dict)
    baselines: tuple[str, ...] = ()
    baseline_codes: dict[str, str] = Field(default_factory=dict)
    other_encoders: tuple[EncoderInfo, ...] = ()
    controls: tuple[str, ...] = CONTROLS
    redraws_random_weights: bool = True
    includes_all: bool = False
    skipped: dict[str, str] = Field(default_factory=dict)
    data: DataInfo | None = None
    target: StudyTarget | None = None

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, content: Any) -> Any:
        return upgrade_study(content) if content.get("format_version") == 1 else content

    @property
    def available_baselines(self) -> list[str]:
        return [name for name in self.baselines if name not in self.not_run]

    @property
    def target_name(self) -> str:
        return self.target.name if self.target else "edges"

    @property
    def metric(self) -> str:
        """The column of results.csv with the main score. `val_METRIC` has its validation value."""
        return "score" if self.target else "ap"

    @property
    def metric_title(self) -> str:
        return METRIC_TITLES[get_primary_metric(self.target.info) if self.target else "ap"]

    @property
    def degraded_weights(self) -> list[str]:
        levels = () if V2_BLOCKS in self.encoder.lacks else self.budget.kept
        return [f"worse-{kept}" for kept in sorted(levels, reverse=True)]

    @property
    def last_cell_layer(self) -> int:
        """The deepest layer that has a token for each variable."""
        return max(set(range(self.encoder.depth + 1)) - set(self.encoder.row_layers))

    def describe_tasks(self) -> str:
        """Return a sentence for a caption."""
        if self.data is None:
            return f"There are {self.tasks} observational prediction tasks from the paper's prior."
        return (
            f"The {self.tasks} tasks are random splits of {self.data.name}, with the target "
            f"{self.data.target_column}. They share rows, so intervals cover only the split."
        )

    @property
    def compared_encoders(self) -> dict[str, EncoderInfo]:
        """Each trained encoder, by its value of `RunSpec.weights`."""
        others = enumerate(self.other_encoders, 2)
        return {PRETRAINED: self.encoder} | {f"{PRETRAINED}-{n}": info for n, info in others}

    @property
    def encoder_names(self) -> dict[str, str]:
        """A distinct name for each of `compared_encoders`: its own, its directory's or its path."""
        infos = self.compared_encoders.values()
        candidates = (
            [info.name for info in infos],
            [PurePath(info.spec).parent.name or info.name for info in infos],
        )
        paths = [info.spec for info in infos]
        names = next((names for names in candidates if len(set(names)) == len(names)), paths)
        return dict(zip(self.compared_encoders, names, strict=True))

    @property
    def encoder_title(self) -> str:
        return ", ".join(self.encoder_names.values())

    def get_probes(self, study: str) -> list[str]:
        """Return the probes in the grid of `study`."""
        return list(dict.fromkeys(spec.probe for spec in self.grid.get(study, ())))

    def get_training(self, probe: str) -> TrainingSettings:
        return self.training.get(probe, self.training["standard"])

    @staticmethod
    def supports_layer(probe: str, layer: int) -> bool:
        """evolving and no-decoder read encoder blocks, so they need layer 1 or higher."""
        return layer > 0 or probe not in ("evolving", "no-decoder")

    def get_layers(self, probe: str) -> list[int]:
        """Return the swept layers that `probe` can read."""
        return [layer for layer in self.layers if self.supports_layer(probe, layer)]

    def make_spec(self, probe: str, layer: int | None = None, **fields: Any) -> RunSpec:
        """Return a run of `probe` with the study's depth, by default at the comparison layer."""
        layer = self.layer if layer is None else layer
        depth = layer if probe == "evolving" else self.get_training(probe).options.get_depth(layer)
        fields = {
            "probe": probe,
            "layer": layer,
            "depth": depth,
            "target": self.target_name,
        } | fields
        # A constant, so that runs which differ only in an unused depth are trained once.
        return RunSpec(**fields | ({"depth": 4} if probe in PROBES_WITHOUT_DEPTH else {}))

    def make_control_specs(self, probe: str, **fields: Any) -> list[RunSpec]:
        """Return the runs of `probe` on each control, at the comparison layer."""
        # no-decoder runs the encoder's blocks, and raw has none.
        controls = [name for name in self.controls if (probe, name) != ("no-decoder", RAW)]
        specs = [self.make_spec(probe, weights=weights, **fields) for weights in controls]
        last_raw = {"layer": RAW_DEPTH}  # all of its layers are equal
        return [
            spec.model_copy(update=last_raw)
            if spec.weights == RAW and spec.layer > RAW_DEPTH
            else spec
            for spec in specs
        ]

    def make_job(self, spec: RunSpec, seed: int, **recipe_changes: Any) -> ProbeJob:
        """Return the job of a run, from the stored training settings."""
        training = self.get_training(spec.probe)
        return ProbeJob(
            probe=spec.probe,
            layer=spec.layer,
            target=spec.target,
            custom_target=self.target.info if self.target and self.target.info.code else None,
            options=training.options.model_copy(update={"depth": spec.depth}),
            recipe=training.recipe.model_copy(update={"seed": seed} | recipe_changes),
        )

    def get_encoder_key(self, weights: str, seed: int) -> str:
        """Return `weights`, or random-SEED where the seed has its own random weights."""
        is_redrawn = weights == RANDOM and seed and self.redraws_random_weights
        return f"{RANDOM}-{seed}" if is_redrawn else weights

    def group_runs(self) -> dict[tuple[str, Label], list[Run]]:
        """Return each distinct run, grouped by the encoder key and label of its encoder pass."""
        groups: dict[tuple[str, Label], list[Run]] = {}
        specs = dict.fromkeys(spec for specs in self.grid.values() for spec in specs)
        for seed in range(self.seeds):
            for spec in specs:
                key = self.get_encoder_key(spec.weights, seed), spec.label
                groups.setdefault(key, []).append((spec, seed))
        return groups
