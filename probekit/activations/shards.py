"""The HDF5 shard format, as activations/README.md describes it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from probekit.activations.checksums import Arrays, read_arrays, write_array
from probekit.activations.estimates import TableSequence
from probekit.activations.keys import Key
from probekit.activations.manifest import Manifest, Shard
from probekit.data.tables import FAMILY_KINDS, SPLITS, Split, Table, digest_tables
from probekit.errors import ProbekitError

PARTS = ("offsets", "centre", "scale")
_TABLE_ARRAYS = ("values", "intervened", "adjacency", "confounded")
_TABLE_METADATA = (*FAMILY_KINDS, "names", "origin", "column_types")


class ShardError(ProbekitError):
    """A shard is missing, unfinished or damaged."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(
            f"The shard {path} {fault}. Run the same `probekit cache` command again to rebuild it."
        )
        self.fault = fault


def _get_dataset_name(key: Key, part: str) -> str:
    return f"{key}_{part}" if isinstance(key, str) else f"layer_{key:02}_{part}"


def _write_metadata(group: h5py.Group, content: dict[str, Any]) -> None:
    # HDF5 checksums fixed-length strings with the metadata, but not variable-length ones.
    group.attrs["about"] = np.bytes_(json.dumps(content))


class ShardWriter:
    def __init__(self, file: h5py.File) -> None:
        self.file = file

    def write_table(self, index: int, table: Table) -> None:
        group = self.file.create_group(str(index))
        metadata = {name: getattr(table, name) for name in _TABLE_METADATA}
        _write_metadata(group, metadata | {"ground_truth": list(table.ground_truth)})
        for name in _TABLE_ARRAYS:
            if (array := getattr(table, name)) is not None:
                write_array(group, name, array)
        for name, array in table.ground_truth.items():
            write_array(group, f"truth_{name}", array)

    def write_layer(self, index: int, layer: Key, arrays: Arrays) -> None:
        group = self.file[str(index)]
        for part, array in arrays.items():
            write_array(group, _get_dataset_name(layer, part), array)


@contextmanager
def create_shard(path: Path, manifest: Manifest, shard: Shard) -> Iterator[ShardWriter]:
    with h5py.File(path, "w", libver=("v110", "v110"), locking=False, rdcc_nbytes=0) as file:
        header = manifest.model_dump(
            include={"format_version", "fingerprint", "layers", "hook_points"}
        )
        header |= shard.model_dump() | {"encoder": manifest.provenance.encoder.name}
        _write_metadata(file, header)
        yield ShardWriter(file)


class _ResampledGroundTruth(Mapping[str, NDArray[Any]]):
    """The ground truth that an older shard lacks, sampled from the prior on first access."""

    def __init__(self, tables: TableSequence, split: Split, index: int) -> None:
        self.tables, self.split, self.index = tables, split, index

    @cached_property
    def _arrays(self) -> Mapping[str, NDArray[Any]]:
        return self.tables.table(self.split, self.index).ground_truth

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)


class ShardReader:
    """Its methods raise `ValueError` or `OSError` for damaged data.

    `reference` gives the shard's tables again. It decides whether an all-zero array without a
    CRC-32 is correct.
    """

    def __init__(self, file: h5py.File, reference: TableSequence | None) -> None:
        self.file, self.reference = file, reference
        self.header = json.loads(file.attrs["about"])
        self.layers: list[Key] = self.header["layers"] + self.header.get("hook_points", [])
        self.indices = range(self.header["start"], self.header["stop"])

    def contains(self, index: int, layers: Sequence[Key]) -> bool:
        return index in self.indices and set(layers) <= set(self.layers)

    def read_table(self, index: int) -> Table:
        metadata, split = json.loads(self.file[str(index)].attrs["about"]), self.header["split"]
        arrays, unverified = read_arrays(self.file, index, {name: name for name in _TABLE_ARRAYS})
        if unverified and self.reference:
            expected = self.reference.table(split, index)
            if any(getattr(expected, name).any() for name in unverified):
                raise ValueError(f"{unverified} are zeroed")
        elif "values" in unverified and not arrays["intervened"].any():
            offsets = {layer: _get_dataset_name(layer, "offsets") for layer in self.layers[:1]}
            if any(array.any() for array in read_arrays(self.file, index, offsets)[0].values()):
                raise ValueError("`values` is zeroed, since the activations differ between rows")
        fields: dict[str, Any] = arrays | metadata | {"names": tuple(metadata["names"])}
        fields["column_types"] = tuple(metadata.get("column_types", ()))
        if "ground_truth" in metadata:
            names = {name: f"truth_{name}" for name in metadata["ground_truth"]}
            fields["ground_truth"] = read_arrays(self.file, index, names)[0]
        elif self.reference:
            fields["ground_truth"] = _ResampledGroundTruth(self.reference, split, index)
        return Table(**fields)

    def read_layer(self, index: int, layer: Key) -> Arrays:
        names = {part: _get_dataset_name(layer, part) for part in PARTS}
        arrays, unverified = read_arrays(self.file, index, names)
        if self.header["encoder"].startswith("raw:"):  # it has no bias, so a center can be zero
            unverified -= {"centre"}
        if unverified == {"offsets"}:  # correct only if all rows are equal
            table = self.read_table(index)
            is_constant = all((a == a[0]).all() for a in (table.values, table.intervened))
            unverified -= {"offsets"} if is_constant else set()
        if unverified:
            raise ValueError(f"{unverified} are zeroed")
        return arrays

    def verify(self) -> None:
        """Read every array, which tests every checksum."""
        for index in self.indices:
            self.read_table(index)
            for layer in self.layers:
                self.read_layer(index, layer)


@contextmanager
def open_shard(
    directory: Path, manifest: Manifest, shard: Shard, reference: TableSequence | None = None
) -> Iterator[ShardReader]:
    """Open a shard. Any failure to read inside the block becomes a `ShardError`.

    The default `reference` is the manifest's prior, if it is built in.
    """
    path = directory / shard.name
    if not path.is_file():
        raise ShardError(path, "is missing")
    try:
        with h5py.File(path, "r", locking=False, rdcc_nbytes=0) as file:
            reader = ShardReader(file, reference or manifest.provenance.get_reproducible_prior())
            header_key = [reader.header[key] for key in ("fingerprint", "split", "start")]
            if header_key != [manifest.fingerprint, shard.split, shard.start]:
                raise ShardError(path, "belongs to another cache, split or index range")
            yield reader
    except ProbekitError:
        raise
    except (OSError, KeyError, ValueError, RuntimeError) as error:
        raise ShardError(path, "is damaged") from error


def verify_shards(
    directory: Path, manifest: Manifest, layers: Sequence[Key], *, verify: bool = False
) -> Iterator[tuple[Shard, ShardError | None]]:
    """Yield each shard, with an error if it cannot give `layers`.

    `verify` reads every byte, and compares a user's tables with the manifest's digests.
    """
    digests = manifest.provenance.data.split("-") if verify and manifest.provenance.data else []
    for split_index, split in enumerate(SPLITS):
        errors: dict[Shard, ShardError | None] = {}
        tables: list[Table] = []
        for shard in (shard for shard in manifest.shards() if shard.split == split):
            errors[shard] = None
            try:
                with open_shard(directory, manifest, shard) as reader:
                    if not reader.contains(shard.stop - 1, layers):
                        raise ShardError(directory / shard.name, "is unfinished")
                    if verify:
                        reader.verify()
                    tables += map(reader.read_table, reader.indices if digests else ())
            except ShardError as error:
                errors[shard] = error
        if digests and not any(errors.values()) and digest_tables(tables) != digests[split_index]:
            fault = "is in a split whose tables do not match the manifest's digest"
            errors = {shard: ShardError(directory / shard.name, fault) for shard in errors}
        yield from errors.items()
