"""The source of a control: the same tables, through other weights."""

from collections.abc import Sequence

from probekit.activations.examples import Example
from probekit.activations.keys import Key
from probekit.activations.source import Source
from probekit.data.tables import Split
from probekit.models.base import Encoder


class ControlSource(Source):
    """`encoder` must have the hook points of the encoder of `source`."""

    def __init__(self, source: Source, encoder: Encoder) -> None:
        self.source, self.loaded_encoder, self.precision = source, encoder, encoder.precision
        self.provenance = source.provenance.model_copy(update={"encoder": encoder.info})
        self.counts, self.prior, self.edits = source.counts, source.prior, source.edits
        self.most_variables = source.most_variables

    def require_layers(self, layers: Sequence[Key]) -> None:
        self.source.require_layers(layers)

    def expand_hook_points(self, patterns: str | Sequence[str]) -> list[str]:
        return self.source.expand_hook_points(patterns)

    def get_width(self, key: Key) -> int:
        return self.source.get_width(key)

    def load(self, split: Split, index: int, layers: Sequence[Key]) -> Example:
        return Example(self.source.load(split, index, ()).table)
