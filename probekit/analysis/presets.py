"""The named budgets of a study."""

from collections.abc import Mapping
from typing import Any, NoReturn

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt

from probekit.activations.manifest import AnyPrior
from probekit.config import Config
from probekit.data.tables import Split
from probekit.errors import ProbekitError
from probekit.plugins import digest_code
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior
from probekit.probes.options import ProbeOptions
from probekit.training.presets import make_job
from probekit.training.runs import TrainingConfig

_TRAINING_KEYS = (TrainingConfig.model_fields.keys() | ProbeOptions.model_fields.keys()) - {"seed"}


class TrainingSettings(Config):
    """Every setting of a probe's runs. The seed and the depth are set per run."""

    options: ProbeOptions
    recipe: TrainingConfig


class UserPriorInfo(Config):
    """Identifies a user's prior by its class name and the digest of its code."""

    name: str
    code: str
    settings: dict[str, JsonValue]
    most_variables: PositiveInt

    @classmethod
    def from_prior(cls, prior: BasePrior) -> UserPriorInfo:
        return cls(
            name=type(prior).__name__,
            code=digest_code(type(prior)),
            settings=prior.model_dump(mode="json"),
            most_variables=prior.most_variables,
        )

    def table(self, split: Split, index: int) -> NoReturn:
        """Raise `ProbekitError`: only the user's own object can sample a table."""
        raise ProbekitError(f"The prior {self.name} is your own, and files never import code.")


class StudyPreset(Config):
    """The budget of a study. All of its probes see the same tables for the same number of steps.

    Attributes:
        preset: The training preset that `settings` modifies.
        settings: Fields of `TrainingConfig` and `ProbeOptions`, for all probes.
        linear_learning_rate: The learning rate of `linear`. None uses the training preset's.
        val, test: The numbers of validation and test tables.
        observational: How many test tables are scored again without their interventional rows.
        kept: The percentage of its accuracy above chance that each degraded encoder keeps.
        resamples, seconds: A baseline's bootstrap fits and timeout per table.
        role_tasks: The number of tasks on which role erasers and read-outs are fitted.
        baseline_tables: The number of test tables for slow baselines, by name.
        seeds: The default number of runs of each grid point.
        max_tasks: A limit on the default number of prediction tasks, which is `test`.
    """

    V1_FIELDS = (
        "preset settings linear_learning_rate prior val test observational kept resamples "
        "role_tasks seconds baseline_tables"
    )

    preset: str
    settings: dict[str, Any]
    linear_learning_rate: PositiveFloat | None = None
    prior: AnyPrior | UserPriorInfo = Prior()
    val: PositiveInt
    test: PositiveInt
    observational: PositiveInt
    kept: tuple[int, ...] = (75, 50, 25)
    resamples: PositiveInt = 10
    role_tasks: PositiveInt = 400
    seconds: PositiveFloat = 600
    baseline_tables: dict[str, PositiveInt] = Field(default_factory=dict)
    seeds: PositiveInt = 3
    max_tasks: PositiveInt | None = None

    def get_table_count(self, baseline: str) -> int:
        """Return the number of test tables on which `baseline` is scored."""
        return min(self.test, self.baseline_tables.get(baseline, self.test))

    def apply_settings(self, settings: Mapping[str, Any]) -> StudyPreset:
        """Return a copy with training settings, or fields of this class, replaced.

        `prior.FIELD` and `baseline_tables.NAME` replace one entry. `learning_rate` also applies
        to `linear`, unless `linear_learning_rate` is given too. Raise `ProbekitError` for an
        unknown key or an invalid value.
        """
        fields = self.model_dump()
        preset_keys = fields.keys() - {"preset", "settings", "prior"}
        if "learning_rate" in settings:
            fields["linear_learning_rate"] = settings["learning_rate"]
        for key, value in settings.items():
            group, _, entry = key.partition(".")
            if entry and group in ("prior", "baseline_tables"):
                fields[group][entry] = value
            elif key in preset_keys:
                fields[key] = value
            else:
                fields["settings"][key] = value
        if unknown_keys := fields["settings"].keys() - _TRAINING_KEYS:
            raise ProbekitError(
                f"A study has no setting {min(unknown_keys)!r}. `settings` takes "
                f"{', '.join(sorted(_TRAINING_KEYS | preset_keys))} and prior.FIELD."
            )
        return StudyPreset(**fields | {"prior": type(self.prior)(**fields["prior"])})

    def resolve_training(self) -> dict[str, TrainingSettings]:
        """Return the settings of `standard` and `linear` under the current training presets."""
        default = make_job(preset=self.preset)
        max_variables = max(default.options.max_variables, self.prior.most_variables)
        shared = default.recipe.model_dump() | {"max_variables": max_variables} | self.settings
        linear_rate = (
            self.linear_learning_rate
            or self.settings.get("learning_rate")
            or make_job("linear", preset=self.preset).recipe.learning_rate
        )
        changes: dict[str, Any] = {
            "standard": shared,
            "linear": shared | {"learning_rate": linear_rate},
        }
        jobs = [make_job(probe, preset=self.preset, **changes[probe]) for probe in changes]
        return {job.probe: TrainingSettings(options=job.options, recipe=job.recipe) for job in jobs}


BUDGETS = {
    "quick": StudyPreset(
        preset="quick",
        settings={"steps": 40, "tokens": 4, "validations": 2, "learning_rate": 6e-3},
        linear_learning_rate=2e-2,
        prior=Prior(
            train_variables=(5, 6, 7, 8), train_rows=80, test_variables=(5, 10), test_rows=160
        ),
        val=6,
        test=20,
        observational=6,
        kept=(66, 33),
        resamples=3,
        role_tasks=30,
        seconds=30,
        baseline_tables={"dcdi": 4},
        seeds=1,
        max_tasks=10,
    ),
    "cpu": StudyPreset(
        preset="cpu",
        settings={"steps": 500, "tokens": 4, "row_share": 0.5, "validations": 4},
        val=25,
        test=100,
        observational=25,
        resamples=4,
        seconds=120,
        baseline_tables={"gies": 50, "dcdi": 10},
    ),
    "gpu": StudyPreset(
        preset="gpu",
        settings={"steps": 2000, "validations": 8},
        val=100,
        test=500,
        observational=100,
        baseline_tables={"dcdi": 50},
    ),
    "paper": StudyPreset(
        preset="paper",
        settings={},
        val=100,
        test=500,
        observational=500,
        seconds=3600,
        baseline_tables={"dcdi": 50},
    ),
}
