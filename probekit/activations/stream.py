"""Tables that are drawn from a prior and encoded on demand."""

from collections.abc import Sequence

from probekit.activations.batches import measure_widths
from probekit.activations.cache import Cache
from probekit.activations.edit_specs import describe_edits, parse_edits
from probekit.activations.examples import Example
from probekit.activations.keys import Key
from probekit.activations.manifest import Counts, Provenance, Storage
from probekit.activations.source import Source
from probekit.data.labels import Label
from probekit.data.tables import Split
from probekit.errors import ProbekitError, check_type
from probekit.models.base import Encoder
from probekit.models.edits import Edit
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior


class Stream(Source):
    """The infinite sequence of tables of which a cache holds the start.

    Args:
        encoder: The result of `load_encoder`.
        prior: The default is the paper's.
        label: The label that the encoder is given for each row.
        storage: Recorded in the provenance. Streamed activations are not rounded.
        val: The number of validation tables.
        test: The number of test tables.
        edits: Changes to every pass of the encoder, such as `"zero:3.mlp"` or `edits.skip(2)`.

    Raises:
        ProbekitError: If an argument has the wrong type or an invalid value.
    """

    prior: BasePrior

    def __init__(
        self,
        encoder: Encoder,
        prior: BasePrior | None = None,
        *,
        label: Label = "constant",
        storage: Storage = "float16",
        val: int = Counts().val,
        test: int = Counts().test,
        edits: Sequence[str | Edit] = (),
    ) -> None:
        check_type("encoder", encoder, Encoder, "load_encoder")
        self.prior = Prior() if prior is None else prior
        self.edits = parse_edits(edits)
        self.provenance = Provenance.from_prior(
            encoder.info, self.prior, label, storage, describe_edits(edits)
        )
        if self.provenance.prior_code:
            self.has_graphs = self.prior.table("val", 0).adjacency is not None
        self._widths: dict[Key, int] = {}
        self.precision = encoder.precision
        self.counts = Counts(train=0, val=val, test=test)
        self.most_variables = self.prior.most_variables
        self.cache: Cache | None = None
        self.loaded_encoder = encoder

    def __repr__(self) -> str:
        provenance, start = self.provenance, f", after {self.directory}" if self.cache else ""
        return (
            f"<Stream of {provenance.describe_encoder()} on {provenance.describe_tables()}{start}>"
        )

    @classmethod
    def after(
        cls, cache: Cache, prior: BasePrior | None = None, edits: Sequence[str | Edit] | None = None
    ) -> Stream:
        """Return the cache's tables, followed by new ones from the same encoder and prior.

        Args:
            cache: The result of `open_cache` or `build_cache`.
            prior: Required if the cache is from a plug-in prior, because files never import code.
            edits: Required if any of the cache's edits was an object and not text.

        Raises:
            ProbekitError: If the cache holds a user's tables, or has another prior or other edits.
        """
        check_type("cache", cache, Cache, "open_cache")
        stored = cache.provenance
        if stored.data:
            raise ProbekitError(f"Cannot stream after {cache.directory}: it holds your own tables.")
        if stored.prior_code and prior is None:
            raise ProbekitError(
                f"Cannot stream after the cache {cache.directory}: {stored.describe_tables()} is "
                "your own subclass, and files never import code. "
                "Name it as `prior`, or use `cache_only`."
            )
        options = stored.model_dump(include={"label", "storage"})
        options["edits"] = stored.edits if edits is None else edits
        stream = cls(cache.encoder(), prior or stored.prior, **options)
        if stream.provenance.get_identity() != stored.get_identity():
            raise ProbekitError(
                f"{cache.directory} was built with another prior, edit or preprocessing version. "
                "Train on the cache alone (`cache_only`), or build a new one."
            )
        stream.cache, stream.directory, stream.counts = cache, cache.directory, cache.counts
        return stream

    def require_layers(self, layers: Sequence[Key]) -> None:
        for key in layers:
            self.get_width(key)
        if self.cache:
            self.cache.require_layers(layers)

    def expand_hook_points(self, patterns: str | Sequence[str]) -> list[str]:
        return (self.cache or self.encoder()).expand_hook_points(patterns)

    def get_width(self, key: Key) -> int:
        if self.cache:
            return self.cache.get_width(key)
        encoder = self.encoder()
        if isinstance(key, int):
            encoder.validate_layers([key])
            if not self.edits:  # the pass below also validates them
                return encoder.info.get_width(key)
        if key not in self._widths:
            table, label = self.prior.table("val", 0), self.provenance.label
            self._widths |= measure_widths(encoder, table, [key], label, self.edits)
        return self._widths[key]

    def load(self, split: Split, index: int, layers: Sequence[Key]) -> Example:
        if self.cache and index < self.cache.counts[split]:
            return self.cache.load(split, index, layers)
        return Example(self.prior.table(split, index))
