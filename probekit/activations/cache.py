"""Read a cache."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from torch import Tensor

from probekit.activations.codec import CompressedActivations
from probekit.activations.examples import Example
from probekit.activations.keys import Key, describe_keys, format_key, normalize_key, sort_keys
from probekit.activations.manifest import Manifest
from probekit.activations.shards import ShardError, open_shard, verify_shards
from probekit.activations.source import Source
from probekit.data.tables import Split, Table, validate_split
from probekit.errors import ProbekitError, check_type
from probekit.models.base import Encoder
from probekit.models.hook_points import match_names, split_patterns
from probekit.models.metadata import format_layers


class Cache(Source):
    """Stored tables and activations. It keeps no file open, so worker processes can share it.

    Attributes:
        directory: The directory of the shards.
        manifest: The description of its contents.
        layers: The stored layers.
        hook_points: The stored hook points other than layer outputs.
        counts: The number of tables in each split, as `counts.train`, `counts.val` and
            `counts.test`.
    """

    directory: Path

    def __init__(self, directory: Path, encoder: Encoder | None = None) -> None:
        self.manifest = Manifest.read(directory)
        self.directory = directory.absolute()
        self.provenance = self.manifest.provenance
        self.precision = self.manifest.precision
        self.counts = self.manifest.counts
        self.most_variables = self.manifest.most_variables
        self.has_graphs = self.manifest.has_graphs
        self.layers, self.hook_points = self.manifest.layers, self.manifest.hook_points
        if encoder is not None:
            check_type("encoder", encoder, Encoder, "load_encoder")
            if encoder.info.weights != self.provenance.encoder.weights:
                raise ProbekitError(
                    f"The cache {directory} is from another encoder: "
                    f"{self.provenance.encoder.name}, not {encoder.info.name}. "
                    "Choose another `cache`, or build a new one."
                )
        self.loaded_encoder = encoder

    def __repr__(self) -> str:
        counts = self.counts
        return (
            f"<Cache {self.directory}: {describe_keys(self.manifest.keys)} of "
            f"{self.provenance.describe_encoder()}, {counts.train:,} train, {counts.val:,} val "
            f"and {counts.test:,} test tables from {self.provenance.describe_tables()}>"
        )

    def _check_layers(self, layers: Iterable[Key]) -> None:
        if missing := [key for key in layers if key not in (*self.layers, *self.hook_points)]:
            is_numeric = all(isinstance(layer, Integral) for layer in missing)
            names = format_layers(map(int, missing)) if is_numeric else ",".join(map(str, missing))
            raise ProbekitError(
                f"The cache {self.directory} has {describe_keys(self.manifest.keys)}, but not "
                f"{names}. Choose another layer, or build the cache again with "
                f"{'layers' if is_numeric else 'hook points'} {names} to add to it."
            )

    def expand_hook_points(self, patterns: str | Sequence[str]) -> list[str]:
        names = [format_key(key) for key in self.manifest.keys]
        matches = [match_names(pattern, names) or [pattern] for pattern in split_patterns(patterns)]
        keys = sort_keys(normalize_key(name) for group in matches for name in group)
        self._check_layers(keys)
        return [format_key(key) for key in keys]

    def get_width(self, key: Key) -> int:
        self._check_layers([key])
        return self.manifest.get_width(key)

    def require_layers(self, layers: Sequence[Key]) -> None:
        self._check_layers(layers)
        for _, error in verify_shards(self.directory, self.manifest, layers):
            if error:
                raise error

    def load(self, split: Split, index: int, layers: Sequence[Key]) -> Example:
        layers = [normalize_key(layer) for layer in layers]
        self._check_layers(layers)
        count = self.counts[validate_split(split)]
        if not (isinstance(index, Integral) and -count <= index < count):
            raise ProbekitError(f"`index` is {index!r}, but the {split} split has {count} tables.")
        index %= count
        shard = self.manifest.get_shard(split, index)
        with open_shard(self.directory, self.manifest, shard) as reader:
            if not reader.contains(index, layers):
                raise ShardError(self.directory / shard.name, "is unfinished")
            compressed = {
                n: CompressedActivations.from_arrays(reader.read_layer(index, n)) for n in layers
            }
            return Example(reader.read_table(index), compressed)

    def table(self, split: Split, index: int) -> Table:
        """Return a table's values, flags and graph.

        Args:
            split: `train`, `val` or `test`.
            index: The table's index in the split. A negative one counts from the end.

        Raises:
            ProbekitError: If there is no such table, or its shard is damaged.
        """
        return self.load(split, index, ()).table

    def activations(self, split: Split, index: int, layer: Key) -> Tensor:
        """Return a layer or hook point of one table, as float32 [rows, variables, width].

        Args:
            split: `train`, `val` or `test`.
            index: The table's index in the split. A negative one counts from the end.
            layer: A layer's index, or a hook point's name.

        Raises:
            ProbekitError: If the cache lacks the table or `layer`, or the shard is damaged.
        """
        return self.load(split, index, [layer])[layer]

    def split(self, split: Split, layers: Iterable[Key] | None = None) -> StoredSplit:
        """Return a split's examples as a sequence, which is read on demand.

        Args:
            split: `train`, `val` or `test`.
            layers: The layers and hook points to read. The default is all.

        Returns:
            A sequence of `Example`, which is also a dataset for torch's `DataLoader`.

        Raises:
            ProbekitError: If there is no such split.
        """
        if layers is not None:
            check_type("layers", layers, Iterable)
        return StoredSplit(self, split, self.manifest.keys if layers is None else tuple(layers))


class StoredSplit(Sequence[Example]):
    """Also a map-style dataset for torch's DataLoader, whose batches are lists of examples."""

    def __init__(self, cache: Cache, split: Split, layers: Sequence[Key]) -> None:
        self.cache, self.split, self.layers = cache, split, layers
        self.indices = range(cache.counts[validate_split(split)])

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in self.indices[index]]
        return self.cache.load(self.split, self.indices[index], self.layers)


def open_cache(directory: str | Path, *, encoder: Encoder | None = None) -> Cache:
    """Open a cache for reading.

    Args:
        directory: A directory that `build_cache` or `probekit cache` wrote.
        encoder: The encoder that streams further tables. The default is loaded by its stored name.

    Raises:
        ProbekitError: If `directory` holds no cache, or one from other weights than `encoder`'s.
    """
    check_type("directory", directory, str | Path)
    return Cache(Path(directory), encoder)
