"""The interface that a cache and a stream share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from probekit.activations.batches import LoadedBatch, TargetFunctions, collate_examples
from probekit.activations.examples import Example
from probekit.activations.keys import Key
from probekit.activations.manifest import Counts, Provenance
from probekit.data.tables import Split
from probekit.devices import select_device
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.models.edits import Edit
from probekit.models.metadata import Precision
from probekit.priors.base import BasePrior


class Source(ABC):
    """Tables by split and index, with their activations if those are stored.

    Attributes:
        provenance: The encoder, prior and settings that determine the activations.
        precision: The number format in which they are computed.
        counts: The number of tables in each split. Streamed training tables are not counted.
        most_variables: The variable count of the widest table.
        has_graphs: Whether every table has a true graph.
        prior: Draws the training tables from `counts.train` on. If None, the stored ones repeat.
        edits: The changes to the encoder's pass over tables that are not stored.
        directory: Of the stored tables, if there are any.
        loaded_encoder: None until an encoder is given or needed.
    """

    provenance: Provenance
    precision: Precision
    counts: Counts
    most_variables: int
    has_graphs: bool = True
    prior: BasePrior | None = None
    edits: tuple[Edit, ...] = ()
    directory: Path | None = None
    loaded_encoder: Encoder | None = None

    @abstractmethod
    def require_layers(self, layers: Sequence[Key]) -> None:
        """Raise `ProbekitError` now if these layers are not available."""

    @abstractmethod
    def expand_hook_points(self, patterns: str | Sequence[str]) -> list[str]:
        """Return the available hook points that match names or globs such as `*.mlp`."""

    @abstractmethod
    def get_width(self, key: Key) -> int:
        """Return the width of a hook point's tokens. Raise `ProbekitError` if it is unavailable."""

    @abstractmethod
    def load(self, split: Split, index: int, layers: Sequence[Key]) -> Example:
        """Return the table, with any stored activations. Worker processes may call this."""

    def require_splits(self, subject: str) -> None:
        """Raise `ProbekitError` if a split has no table. The message starts with `subject`."""
        counts = self.counts
        if not (counts.val and counts.test and (counts.train or self.prior)):
            raise ProbekitError(
                f"{subject} needs train, val and test tables, but there are "
                f"{counts.train}, {counts.val} and {counts.test}. "
                "Build the cache with at least one table in each split."
            )

    def load_batch(
        self, split: Split, indices: Iterable[int], layers: Sequence[Key], targets: TargetFunctions
    ) -> list[LoadedBatch]:
        """Return the tables with their targets, stacked by shape."""
        examples = [self.load(split, index, layers) for index in indices]
        return collate_examples(examples, self.provenance.label, targets)

    def encoder(self, device: str | torch.device | None = None) -> Encoder:
        """Return the encoder behind the activations, loading it on first use or for `device`."""
        from probekit.models.registry import reload_encoder  # importing tabpfn takes seconds

        loaded = self.loaded_encoder
        if loaded is None or (device is not None and loaded.device != select_device(device)):
            spec = loaded.info.spec if loaded else None
            loaded = reload_encoder(self.provenance.encoder, spec=spec, device=device or "auto")
            self.loaded_encoder = loaded
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"loaded_encoder": None, "edits": ()}
