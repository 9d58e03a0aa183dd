"""The settings and results in a sparse autoencoder's directory."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from probekit.activations.manifest import Provenance
from probekit.config import Config, Record
from probekit.metrics.bootstrap import Estimate

SAES = Path("saes")
CONTROL_DIRECTORY = "control"
FEATURES_FILE = "features.csv"
REPORT_FILE = "report.html"


class SAETraining(Config):
    """Each step samples `cells_per_table` cells from each of `batch_size` tables.

    A streamed table is used in `reuse` steps, with new cells each time.
    """

    steps: int = Field(2000, ge=1, le=100_000_000)
    batch_size: int = Field(8, ge=1, le=4096)
    cells_per_table: PositiveInt = 256
    reuse: int = Field(8, ge=1, le=64)
    learning_rate: PositiveFloat = 5e-3
    seed: NonNegativeInt = 0


class SAEConfig(Record):
    """The contents of `sae.json`: an autoencoder and its tables.

    Attributes:
        hook_point: The hook point whose tokens it reconstructs.
        width: The width of those tokens.
        dictionary_size: The number of features.
        k: The number of features that are active on a cell.
        training: The settings of `train_saes`.
        provenance: The origin of the activations.
        train_tables: The number of training tables, or None for a stream.
        val_tables: The number of validation tables.
        test_tables: The number of test tables.
    """

    FILE: ClassVar[str] = "sae.json"
    KIND: ClassVar[str] = "sparse autoencoder"

    hook_point: str
    width: PositiveInt
    dictionary_size: PositiveInt
    k: PositiveInt
    training: SAETraining
    provenance: Provenance
    train_tables: int | None
    val_tables: int
    test_tables: int

    @model_validator(mode="after")
    def _validate_k(self) -> Self:
        if self.k > self.dictionary_size:
            raise ValueError(f"`k` is {self.k}; expected at most {self.dictionary_size} features")
        return self

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that must match to resume."""
        settings = self.model_dump(exclude={"provenance", "format_version"})
        return settings | self.provenance.get_identity()

    @property
    def title(self) -> str:
        location = f"{self.hook_point} of {self.provenance.describe_encoder()}"
        return f"{self.dictionary_size:,} features with k = {self.k} on {location}"


class Match(Config):
    """The feature and the input channel that correlate most with a quantity on validation tables.

    The correlations are from test tables, with the sign that makes the validation one positive.
    `density` is the fraction of test cells on which the feature is active.
    """

    feature: int
    density: float
    correlation: Estimate
    channel: int
    channel_correlation: Estimate


class SAEResult(Record):
    """Written last, so an autoencoder that has one is finished.

    Attributes:
        explained_variance: Of the test tokens.
        dead_fraction: Of the features that are active on no validation or test cell.
        splice: The model's loss on prediction tasks when it is `intact`, when the hook point is
            `spliced` with its reconstruction or `ablated` to its mean, and the fraction of that
            difference that is `recovered`. It is empty for a model without predictions.
        matches: By the name of the quantity.
    """

    FILE: ClassVar[str] = "result.json"
    KIND: ClassVar[str] = "finished sparse autoencoder"

    explained_variance: Estimate
    dead_fraction: float
    splice: dict[str, Estimate]
    matches: dict[str, Match]
    weights_digest: str

    def format_metrics(self) -> dict[str, str]:
        """Return each headline metric as text, by its title."""
        titles = {
            "intact": "task loss, intact",
            "spliced": "task loss, spliced",
            "ablated": "task loss, mean-ablated",
            "recovered": "loss recovered",
        }
        return {
            "explained variance": self.explained_variance.text(),
            "dead features": f"{self.dead_fraction:.1%}",
        } | {title: self.splice.get(name, Estimate()).text() for name, title in titles.items()}


def read_results(directory: Path) -> list[tuple[SAEConfig, SAEResult]]:
    """Return a finished autoencoder's records, followed by its control's if that is finished."""
    control = directory / CONTROL_DIRECTORY
    directories = [directory, control] if SAEResult.exists(control) else [directory]
    return [(SAEConfig.read(each), SAEResult.read(each)) for each in directories]
