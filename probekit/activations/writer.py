"""Write a cache, or the parts that an existing one lacks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, tee
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from probekit.activations import estimates
from probekit.activations.batches import check_finite, measure_widths
from probekit.activations.cache import Cache
from probekit.activations.checksums import Arrays
from probekit.activations.codec import compress
from probekit.activations.edit_specs import describe_edits, parse_edits
from probekit.activations.estimates import TableSequence
from probekit.activations.keys import (
    Key,
    describe_keys,
    format_key,
    normalize_key,
    sort_keys,
    split_keys,
)
from probekit.activations.manifest import (
    CACHES,
    Counts,
    Manifest,
    Provenance,
    Shard,
    Storage,
)
from probekit.activations.shards import ShardError, create_shard, open_shard
from probekit.config import check_config_matches, compute_fingerprint
from probekit.data.batch import TableBatch
from probekit.data.labels import Label
from probekit.data.tables import SPLITS, Table
from probekit.errors import ProbekitError, check_type
from probekit.models.base import Encoder
from probekit.models.edits import Edit
from probekit.models.precision import match_precision
from probekit.priors.base import BasePrior
from probekit.priors.paper import Prior
from probekit.progress import PROGRESS_BAR, Reporter, format_bytes, track_progress
from probekit.storage import acquire_lock, get_free_disk_bytes, validate_shard, write_atomically


@dataclass(frozen=True)
class ShardUpdate:
    """A shard to write, and the part of the existing file that can be kept."""

    shard: Shard
    kept_indices: range = range(0)
    kept_layers: tuple[Key, ...] = ()

    def get_missing_layers(self, layers: Sequence[Key]) -> dict[int, tuple[Key, ...]]:
        """Return the layers that each table lacks, by the table's index."""
        new_layers = tuple(layer for layer in layers if layer not in self.kept_layers)
        indices = range(self.shard.start, self.shard.stop)
        return {i: new_layers if i in self.kept_indices else tuple(layers) for i in indices}


class _Request(NamedTuple):
    shard: Shard
    table_index: int
    layers: tuple[Key, ...]


def build_cache(
    encoder: Encoder,
    layers: Iterable[int] | None = None,
    *,
    hook_points: str | Sequence[str] | None = None,
    edits: Sequence[str | Edit] = (),
    out: str | Path | None = None,
    prior: BasePrior | None = None,
    data: Sequence[Table] | None = None,
    train: int | None = None,
    val: int | None = None,
    test: int | None = None,
    label: Label = "constant",
    storage: Storage = "float16",
    shard: tuple[int, int] = (0, 1),
    reporter: Reporter = PROGRESS_BAR,
) -> Cache:
    """Store an encoder's activations, and return the cache.

    An existing cache of the same provenance is resumed, repaired and extended, and never shrunk.

    Args:
        encoder: The result of `load_encoder`.
        layers: The layers to store. The default is all, or none if `hook_points` is given.
        hook_points: Further hook points to store, as names or globs such as `"3.mlp,*.output"`.
        edits: Changes to every pass of the encoder, such as `"zero:3.mlp"` or `edits.skip(2)`.
        out: The cache's directory. The default is named after the fingerprint, in `activations/`.
        prior: The source of the tables. The default is the paper's prior.
        data: Your own tables, in place of the prior's.
        train: The number of training tables. The defaults of all three splits together fit 10 GB.
        val: The number of validation tables.
        test: The number of test tables.
        label: The label that the encoder is given for each row.
        storage: The number format in the shards.
        shard: `(i, n)` writes every nth shard from the ith on, so that n jobs can divide the work.
        reporter: Receives notes and progress. The default draws a bar in a terminal or notebook.

    Raises:
        ProbekitError: If `out` holds something else, or the disk is too small.
    """
    check_type("encoder", encoder, Encoder, "load_encoder")
    validate_shard(shard)
    counts = {str(s): n for s, n in zip(SPLITS, (train, val, test), strict=True) if n is not None}
    Counts(**counts)
    edit_objects = parse_edits(edits)
    prior = Prior() if prior is None else prior
    provenance = Provenance.from_prior(encoder.info, prior, label, storage, describe_edits(edits))
    tables: TableSequence
    if data is None:
        tables, first_table = estimates.ShapeCache(prior), prior.table("val", 0)
        has_graphs = first_table.adjacency is not None
    else:
        from probekit.activations.user_dataset import UserDataset  # imports scikit-learn

        for table in data:
            check_type("data", table, Table, "read_tables")
        tables = dataset = UserDataset.from_tables(data, counts, prior.seed)
        if (unused_count := len(data) - len(dataset.all_tables)) > 0:
            reporter.note(f"Leaving out {unused_count} table(s): copies, or beyond the counts.")
        provenance = Provenance(
            encoder=encoder.info,
            label=label,
            storage=storage,
            data=dataset.digest,
            ground_truth=dataset.ground_truth_digest,
            edits=provenance.edits,
        )
        if not dataset.all_tables:
            raise ProbekitError("`data` gives no table to cache; expected at least one.")
        counts, first_table = dataset.counts.model_dump(), dataset.all_tables[0]
        has_graphs = all(table.adjacency is not None for table in dataset.all_tables)
    keys = _select_keys(encoder, layers, hook_points)
    widths = measure_widths(encoder, first_table, keys, label, edit_objects)
    defaults = Counts()
    if len(counts) < len(SPLITS):
        defaults = estimates.get_default_counts(prior, list(widths.values()), storage)
    requested = Manifest(
        fingerprint=compute_fingerprint(provenance.get_identity()),
        provenance=provenance,
        precision=encoder.precision,
        layers=split_keys(keys)[0],
        hook_points=split_keys(keys)[1],
        widths={format_key(key): width for key, width in widths.items()},
        counts=defaults.model_copy(update=counts),
        most_variables=tables.most_variables,
        has_graphs=has_graphs,
    )
    name = f"{encoder.info.slug}-{requested.fingerprint[:8]}"
    directory = CACHES / name if out is None else Path(out)

    _merge_manifest(directory, requested, counts, tables)  # raises before a directory is created
    with acquire_lock(directory, "manifest", timeout=600):
        manifest = _merge_manifest(directory, requested, counts, tables)
        manifest.write(directory)
    with acquire_lock(directory, f"part-{shard[0]}-of-{shard[1]}"):
        shards = list(manifest.shards())[shard[0] :: shard[1]]
        matched = match_precision(encoder, manifest.precision)
        _write_missing_shards(directory, manifest, matched, edit_objects, tables, shards, reporter)
    return Cache(directory, encoder)


def _select_keys(
    encoder: Encoder, layers: Iterable[int] | None, hook_points: str | Sequence[str] | None
) -> tuple[Key, ...]:
    if hook_points is None:
        return encoder.validate_layers(layers)
    check_type("hook_points", hook_points, str | list | tuple)
    keys = [normalize_key(name) for name in encoder.expand_hook_points(hook_points)]
    return sort_keys([*keys, *(() if layers is None else encoder.validate_layers(layers))])


def _merge_manifest(
    directory: Path, manifest: Manifest, requested_counts: dict[str, int], tables: TableSequence
) -> Manifest:
    """Return the manifest that covers both the directory's content and the request."""
    if stored := Manifest.find(directory):
        kind = f"cache, made with {stored.provenance.encoder.name}"
        identities = stored.provenance.get_identity(), manifest.provenance.get_identity()
        check_config_matches(directory, kind, *identities)
        counts = {str(s): max(stored.counts[s], requested_counts.get(s, 0)) for s in SPLITS}
        layers, hook_points = split_keys([*manifest.keys, *stored.keys])
        update = {
            "format_version": manifest.format_version,
            "layers": layers,
            "hook_points": hook_points,
            "widths": stored.widths | manifest.widths,
            "counts": Counts(**counts),
        }
        manifest = stored.model_copy(update=update)
    widths = [manifest.get_width(key) for key in manifest.keys]
    byte_count = estimates.estimate_cache_bytes(
        tables, manifest.counts, widths, manifest.provenance.storage
    ) - sum(path.stat().st_size for path in directory.glob("*.h5"))
    if byte_count > (free_bytes := get_free_disk_bytes(directory)):
        raise ProbekitError(
            f"This cache needs {format_bytes(byte_count)}, but the disk of {directory} has "
            f"{format_bytes(free_bytes)} free. Request fewer tables or layers, "
            "use `storage=int8`, or choose another `out`."
        )
    return manifest


def _inspect_shard(
    directory: Path, manifest: Manifest, shard: Shard, tables: TableSequence
) -> ShardUpdate:
    try:
        with open_shard(directory, manifest, shard, tables) as reader:
            reader.verify()
            return ShardUpdate(shard, reader.indices, tuple(reader.layers))
    except ShardError:
        return ShardUpdate(shard)


def _encode_requests(
    encoder: Encoder,
    edits: Sequence[Edit],
    provenance: Provenance,
    tables: TableSequence,
    requests: list[_Request],
) -> Iterator[tuple[Table, dict[Key, Arrays]]]:
    """Return each request's table and compressed layers, in order."""
    # Tables share a pass only within a shard, so a shard's rounding is independent of the others.
    loaded = ((each, tables.table(each.shard.split, each.table_index)) for each in requests)
    groups, encoded_groups = tee(
        ([table for _, table in group], layers)
        for (_, layers, _), group in groupby(
            loaded, lambda x: (x[0].shard, x[0].layers, x[1].shape)
        )
    )

    def compress_tables(captured: dict[Key, Tensor]) -> list[dict[Key, Arrays]]:
        check_finite(captured, encoder)
        return [
            {
                key: compress(tokens, provenance.storage).to_arrays()
                for key, tokens in zip(captured, table_tokens, strict=True)
            }
            for table_tokens in zip(*captured.values(), strict=True)
        ]

    batches = (
        (TableBatch.from_tables(group, provenance.label), layers)
        for group, layers in encoded_groups
    )
    passes = encoder.map_captures(compress_tables, batches, edits)
    return zip(
        chain.from_iterable(group for group, _ in groups),
        chain.from_iterable(compressed for _, compressed in passes),
        strict=True,
    )


def _write_missing_shards(
    directory: Path,
    manifest: Manifest,
    encoder: Encoder,
    edits: Sequence[Edit],
    tables: TableSequence,
    shards: Sequence[Shard],
    reporter: Reporter,
) -> None:
    updates, requests = [], []
    for count, shard in enumerate(shards, 1):
        update = _inspect_shard(directory, manifest, shard, tables)
        missing = update.get_missing_layers(manifest.keys)
        requests += [_Request(shard, index, layers) for index, layers in missing.items() if layers]
        updates += [update] if any(missing.values()) else []
        reporter.advance("Checking shards", count, len(shards))
    if not requests:
        return

    provenance = manifest.provenance
    shapes = [tables.shape(request.shard.split, request.table_index) for request in requests]
    byte_count = sum(
        estimates.estimate_table_bytes(
            shape, [manifest.get_width(key) for key in request.layers], provenance.storage
        )
        for shape, request in zip(shapes, requests, strict=True)
    )
    reporter.note(
        f"Caching {describe_keys(manifest.keys)} of {provenance.describe_encoder()} "
        f"in {directory}: "
        f"{len(requests):,} tables to do, about {format_bytes(byte_count)} "
        f"({encoder.precision.compute} on {encoder.device})."
    )
    encoded = track_progress(
        _encode_requests(encoder, edits, provenance, tables, requests),
        [estimates.estimate_pass_cost(shape, encoder.info.width) for shape in shapes],
        "Caching",
        reporter,
    )
    for update in updates:
        with (
            acquire_lock(directory, update.shard.name, timeout=-1),
            write_atomically(directory / update.shard.name) as temporary_path,
            create_shard(temporary_path, manifest, update.shard) as writer,
        ):
            for index, missing_layers in update.get_missing_layers(manifest.keys).items():
                layers: dict[Key, Arrays] = {}
                if missing_layers:
                    table, layers = next(encoded)
                if index in update.kept_indices:
                    with open_shard(directory, manifest, update.shard) as old:
                        table = old.read_table(index)
                        layers |= {
                            layer: old.read_layer(index, layer) for layer in update.kept_layers
                        }
                writer.write_table(index, table)
                for key in sort_keys(layers):
                    writer.write_layer(index, key, layers[key])
