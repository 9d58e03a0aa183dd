"""The manifest of a cache: its contents and their provenance."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveInt

from probekit.activations.keys import Key, format_key, sort_keys
from probekit.config import Config, Record, compute_fingerprint
from probekit.data.tables import SPLITS, Split
from probekit.errors import check_type
from probekit.models.metadata import PREPROCESSING_VERSION, EncoderInfo, Label, Precision
from probekit.plugins import digest_code
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior
from probekit.priors.realistic.prior import RealisticPrior
from probekit.priors.registry import PRIORS
from probekit.priors.wide.prior import WidePrior

Storage = Literal["float16", "int8", "float32"]
AnyPrior = Prior | WidePrior | RealisticPrior
PriorName = Literal["paper", "wide"]  # the priors of presets and of pretraining
CACHES = Path("activations")
Count = Annotated[int, Field(ge=0, le=10_000_000)]


class Counts(Config):
    """Tables in each split."""

    train: Count = 1024
    val: Count = 50
    test: Count = 100

    def __getitem__(self, split: Split) -> int:
        return int(getattr(self, split))


class Provenance(Config):
    """Everything that determines the activations.

    `data` and `ground_truth` are digests of a user's own tables. `prior_code` is the digest of the
    code and settings of a user's prior, and `prior` then holds only the settings of its built-in
    base class, if it has one. `edits` are the changes to the encoder's forward pass.
    """

    V1_FIELDS = "encoder label storage prior data preprocessing_version"

    encoder: EncoderInfo
    label: Label = "constant"
    storage: Storage = "float16"
    prior: AnyPrior | None = None
    data: str | None = None
    preprocessing_version: int = PREPROCESSING_VERSION
    prior_code: str | None = None
    prior_name: str | None = None
    user_prior_seed: int = 0
    ground_truth: str | None = None
    edits: tuple[str, ...] = ()

    @classmethod
    def from_prior(
        cls,
        encoder: EncoderInfo,
        prior: BasePrior,
        label: Label,
        storage: Storage,
        edits: tuple[str, ...] = (),
    ) -> Provenance:
        check_type("prior", prior, BasePrior, "Prior")
        fields: dict[str, Any] = {"prior": prior}
        if type(prior) not in PRIORS.values():
            code = compute_fingerprint([digest_code(type(prior)), prior.model_dump(mode="json")])
            fields = {"prior_code": code, "prior_name": type(prior).__name__}
            fields["user_prior_seed"] = prior.seed
            for base in PRIORS.values():
                if isinstance(prior, base):
                    fields["prior"] = base(**prior.model_dump(include=set(base.model_fields)))
        return cls(encoder=encoder, label=label, storage=storage, edits=edits, **fields)

    @property
    def prior_seed(self) -> int:
        return self.prior.seed if self.prior else self.user_prior_seed

    def matches_prior(self, prior: BasePrior) -> bool:
        other = self.from_prior(self.encoder, prior, self.label, self.storage)
        return (other.prior, other.prior_code) == (self.prior, self.prior_code)

    def describe_tables(self) -> str:
        if self.prior_code:
            return f"the prior {self.prior_name or self.prior_code}"
        if self.prior is None:
            return "your own data"
        name = "prior" if isinstance(self.prior, Prior) else f"{self.prior.name} prior"
        return f"the {name} with seed {self.prior.seed}"

    def describe_encoder(self) -> str:
        return self.encoder.name + (f" with {', '.join(self.edits)}" if self.edits else "")

    def get_reproducible_prior(self) -> AnyPrior | None:
        """Return the built-in prior if it can sample the stored tables again, and else None."""
        if self.prior is None or self.prior_code:
            return None
        is_current = self.prior.sampler_version == type(self.prior)().sampler_version
        return self.prior if is_current else None

    def get_identity(self) -> dict[str, Any]:
        """Return the settings that must match for reuse. An encoder's name and path may change."""
        return self.dump_identity(
            exclude={"encoder": {"name", "spec"}, "prior_name": True, "user_prior_seed": True}
        )


class Shard(Config):
    """A file of consecutive tables from one split."""

    split: Split
    start: int
    stop: int

    @property
    def name(self) -> str:
        return f"{self.split}-{self.start:08}.h5"


class Manifest(Record):
    """The contents of the complete cache. Each shard's header has its current contents."""

    FILE: ClassVar[str] = "manifest.json"
    KIND: ClassVar[str] = "cache"

    format_version: int = 2
    fingerprint: str
    provenance: Provenance
    precision: Precision
    layers: tuple[int, ...]
    hook_points: tuple[str, ...] = ()  # other than the layers' outputs
    widths: dict[str, PositiveInt] = Field(default_factory=dict)  # by hook point
    counts: Counts
    most_variables: int
    has_graphs: bool = True
    tables_per_shard: PositiveInt = 16

    @property
    def keys(self) -> tuple[Key, ...]:
        return sort_keys([*self.layers, *self.hook_points])

    def get_width(self, key: Key) -> int:
        return self.widths.get(format_key(key), self.provenance.encoder.width)

    def get_shard(self, split: Split, index: int) -> Shard:
        start = index - index % self.tables_per_shard
        stop = min(start + self.tables_per_shard, self.counts[split])
        return Shard(split=split, start=start, stop=stop)

    def shards(self) -> Iterator[Shard]:
        for split in SPLITS:
            for start in range(0, self.counts[split], self.tables_per_shard):
                yield self.get_shard(split, start)


def find_caches(root: Path = CACHES) -> dict[Path, Manifest]:
    return {path: Manifest.read(path) for path in sorted(root.glob("*")) if Manifest.exists(path)}
