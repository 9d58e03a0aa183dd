import dataclasses
import json
import os
import pickle
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from torch.utils.data import DataLoader

from probekit import Prior, ProbekitError, Stream, build_cache, load_encoder, open_cache
from probekit.activations import estimates
from probekit.activations.batches import collate_examples, encode_batches
from probekit.activations.shards import ShardError
from probekit.data.tables import SPLITS, Table
from probekit.storage import acquire_lock


@pytest.fixture
def build(tiny, small_prior):
    def build_small_cache(layers=None, *, encoder=tiny, **options):
        defaults = {"out": "cache", "prior": small_prior, "train": 24, "val": 6, "test": 6}
        return build_cache(encoder, layers, **defaults | options)

    return build_small_cache


@pytest.fixture
def capture_calls(tiny, monkeypatch):
    """(tables, layers) of each encoder pass that a cache's content needs."""
    calls, capture = [], tiny.capture

    def record_capture(batch, layers, edits):
        calls.append((len(batch.values), layers))
        return capture(batch, layers, edits)

    monkeypatch.setattr(tiny, "capture", record_capture)
    monkeypatch.setattr(
        "probekit.activations.writer.measure_widths",
        lambda _, __, keys, *___: dict.fromkeys(keys, 16),
    )
    return calls


def assert_same_content(cache, other, *, float16_steps=0):
    """Tables that shared other passes may round to the adjacent float16 number."""
    assert (cache.counts, cache.layers) == (other.counts, other.layers)
    for split in SPLITS:
        for actual, expected in zip(cache.split(split), other.split(split), strict=True):
            assert np.array_equal(actual.table.values, expected.table.values)
            for layer in cache.layers:
                step = 2**-10 * expected.compressed[layer].offsets.abs().float() + 1e-5
                assert (
                    (actual.tokens(layer) - expected.tokens(layer)).abs() <= float16_steps * step
                ).all()


@pytest.mark.parametrize(
    ("storage", "error"), [("float32", 1e-5), ("float16", 3e-3), ("int8", 0.03)]
)
def test_cache_round_trip(build, tiny, small_prior, storage, error):
    build(storage=storage)
    cache = open_cache("cache")
    for split, index in ("train", 17), ("val", 0), ("test", 5):
        table, example = small_prior.table(split, index), cache.split(split)[index]
        for name in "values", "intervened", "adjacency", "graph", "mechanism", "noise":
            assert np.array_equal(getattr(example.table, name), getattr(table, name))
        for layer, expected in tiny.activations(table.values, table.intervened).items():
            torch.testing.assert_close(example[layer], expected, atol=error, rtol=0)


def test_documented_shard_layout(tiny_cache):
    with h5py.File(tiny_cache.directory / "train-00000016.h5") as shard:
        tokens = shard["17/layer_02_centre"][()] + shard["17/layer_02_offsets"][()]
    assert np.array_equal(tokens[:, :-1], tiny_cache.activations("train", 17, 2))


def test_stream_continues_cache(tiny_cache, build):
    longer = build(train=26)
    stream = Stream.after(tiny_cache)
    loaded = collate_examples([stream.load("train", index, [2]) for index in (23, 25)], "constant")
    assert [bool(batch.stored) for batch in loaded] == [True, False]
    batches = encode_batches(loaded, [2], stream.encoder(), torch.device("cpu"))
    for index, batch in zip((23, 25), batches, strict=True):
        expected = longer.activations("train", index, 2)
        torch.testing.assert_close(batch.tokens[2][0, :, :-1], expected, atol=1e-3, rtol=2e-3)


def test_extension_encodes_only_missing_layers(build, capture_calls, tiny_cache):
    build([0, 1], train=20)
    capture_calls.clear()
    cache = build([2, 3])
    done = {
        layers: sum(n for n, each in capture_calls if each == layers) for _, layers in capture_calls
    }
    assert done == {(2, 3): 32, (0, 1, 2, 3): 4}
    assert_same_content(cache, tiny_cache, float16_steps=1)
    capture_calls.clear()
    assert build([1], train=3).counts.train == 24
    assert not capture_calls


def flip_bit(path):
    with h5py.File(path) as shard:
        offset = shard["17/layer_01_offsets"].id.get_chunk_info(0).byte_offset
    content = bytearray(path.read_bytes())
    content[offset + 10] ^= 1
    path.write_bytes(content)


def overwrite_chunk(path, dataset, byte=0):
    """Overwrite a dataset's data and its Fletcher-32, as a lost disk block does."""
    with h5py.File(path) as shard:
        chunk = shard[dataset].id.get_chunk_info(0)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset)
        file.write(bytes([byte]) * chunk.size)


def remove_crc_attributes(directory):
    """Make the shards equal to those of format 1."""
    for path in directory.glob("*.h5"):
        with h5py.File(path, "r+") as shard:
            for group in shard.values():
                for dataset in group.values():
                    del dataset.attrs["crc32"]


DAMAGE = {
    "zeroed": lambda path: overwrite_chunk(path, "17/layer_01_offsets"),
    "missing": Path.unlink,
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "flipped": flip_bit,
    "swapped": lambda path: shutil.copy(path.with_name("train-00000000.h5"), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_shard_is_reported_and_rebuilt(build, capture_calls, tiny_cache, cli, damage):
    cache = build()
    DAMAGE[damage](cache.directory / "train-00000016.h5")
    with pytest.raises(ProbekitError, match=r"train-00000016\.h5"):
        cache.activations("train", 17, 1)
    assert list(cli.json("inspect cache --verify", status=1)["faults"]) == ["train-00000016.h5"]
    capture_calls.clear()
    assert_same_content(build(), tiny_cache)
    assert sum(tables for tables, _ in capture_calls) == 8


def test_random_bit_flip_is_detected_or_changes_no_data(build):
    """PROBEKIT_TEST_FLIPS sets the number of flips. Most of this shard is HDF5 metadata."""
    cache = build([1], storage="int8", train=0, val=0, test=1)
    path = cache.directory / "test-00000000.h5"

    def read_content():
        example = cache.split("test")[0]
        return pickle.dumps([vars(example.table), example.tokens(1).numpy()])

    intact, expected, error_count = path.read_bytes(), read_content(), 0
    flip_count = int(os.environ.get("PROBEKIT_TEST_FLIPS", 100))
    for bit in np.random.default_rng(0).integers(8 * len(intact), size=flip_count).tolist():
        content = bytearray(intact)
        content[bit // 8] ^= 1 << bit % 8
        path.write_bytes(content)
        try:
            assert read_content() == expected, bit
        except ShardError:
            error_count += 1
    assert error_count > flip_count / 2


@pytest.mark.parametrize("has_crc", [True, False])
@pytest.mark.parametrize("byte", [0, 0xFF])
def test_uniform_chunk_fails_every_read(build, cli, has_crc, byte):
    cache = build([1], storage="int8", train=0, val=0, test=1)
    if not has_crc:
        remove_crc_attributes(cache.directory)
    path = cache.directory / "test-00000000.h5"
    intact = path.read_bytes()
    layer_parts = [f"layer_01_{part}" for part in ("offsets", "centre", "scale")]
    for dataset in "values", "intervened", "adjacency", *layer_parts:
        path.write_bytes(intact)
        assert cli.json("inspect cache --verify")["faults"] == {}
        overwrite_chunk(path, f"0/{dataset}", byte)
        with pytest.raises(ProbekitError, match="damaged"):
            cache.activations("test", 0, 1)
        assert list(cli.json("inspect cache --verify", status=1)["faults"]) == [path.name]


def test_zeroed_user_graph_without_crc_is_detected_and_rebuilt(tiny, small_prior, cli):
    zeros = Table(np.zeros((4, 2)), np.zeros((4, 2), bool), np.zeros((2, 2), bool))
    tables = [small_prior.table("test", 0), zeros]
    cache = build_cache(tiny, [1], out="cache", data=tables)
    remove_crc_attributes(cache.directory)
    assert cli.json("inspect cache --verify")["faults"] == {}  # arrays of zeros can be correct
    overwrite_chunk(cache.directory / "test-00000000.h5", "0/adjacency")
    assert cli.json("inspect cache --verify", status=1)["faults"]
    rebuilt = build_cache(tiny, [1], out="cache", data=tables).table("test", 0)
    assert rebuilt.adjacency.any() and np.array_equal(rebuilt.adjacency, tables[0].adjacency)


def test_ground_truth_is_stored_or_resampled(tiny_cache):
    for cache in tiny_cache, open_cache(Path(__file__).with_name("stored") / "cache"):
        expected = cache.provenance.prior.table("val", 1).ground_truth
        assert set(expected) == {"residuals", "coefficients"}
        np.testing.assert_equal(dict(cache.table("val", 1).ground_truth), expected)


def test_external_link_is_rejected(build):
    cache = build()
    shutil.copy(cache.directory / "val-00000000.h5", "outside.h5")
    with h5py.File(cache.directory / "val-00000000.h5", "r+") as shard:
        del shard["1"]
        shard["1"] = h5py.ExternalLink(Path("outside.h5").absolute(), "1")
    with pytest.raises(ProbekitError, match="damaged"):
        cache.table("val", 1)


@given(
    arrays(
        float, array_shapes(min_dims=2, max_dims=2, min_side=2), elements=st.floats(-1e300, 1e300)
    ),
    st.text(),
    st.sampled_from([("float32", 1e-5), ("float16", 0.02), ("int8", 0.1)]),
)
def test_arbitrary_table_round_trip(tiny, tmp_path_factory, values, name, storage):
    names = tuple(f"{name}{column}" for column in range(values.shape[1]))
    table = Table(values, values > 1, np.eye(len(names), k=1, dtype=bool), names=names, origin=name)
    out = tmp_path_factory.mktemp("cache")
    (stored,) = build_cache(tiny, [2], out=out, data=[table], storage=storage[0]).split("test")
    for field in "values", "intervened", "adjacency", "names", "origin":
        assert np.array_equal(getattr(stored.table, field), getattr(table, field))
    expected = tiny.activations(values, values > 1, [2])[2]
    torch.testing.assert_close(stored[2], expected, atol=storage[1], rtol=0)


def test_sharded_build_equals_single_process_build(build, tiny_cache):
    with pytest.raises(ProbekitError, match="is missing"):
        build(shard=(2, 3)).require_layers([0])
    build(shard=(0, 3))
    assert_same_content(build(shard=(1, 3)), tiny_cache)


def test_provenance_mismatch_is_rejected(build, tiny_path, small_prior):
    before = {path: path.read_bytes() for path in build().directory.glob("*.h5")}
    control = load_encoder(f"random:{tiny_path}", precision="float32")
    for options, message in [
        ({"encoder": control}, "encoder.weights"),
        ({"label": "random"}, "label is constant, not random"),
        ({"prior": small_prior.model_copy(update={"seed": 1})}, "prior.seed is 0, not 1"),
    ]:
        with pytest.raises(ProbekitError, match=message):
            build(**options)
    with pytest.raises(ProbekitError, match="another encoder"):
        open_cache("cache", encoder=control)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_non_cache_directory_is_rejected(build, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(ProbekitError, match="is not a cache"):
        build(out=tmp_path)


def test_concurrent_writer_is_rejected(build):
    with (
        acquire_lock(Path("cache"), "part-0-of-1"),
        pytest.raises(ProbekitError, match="Another probekit"),
    ):
        build()


def test_disk_space_is_checked_before_writing(build, monkeypatch):
    monkeypatch.setattr("probekit.activations.writer.get_free_disk_bytes", lambda directory: 1e5)
    with pytest.raises(ProbekitError, match=r"0\.1 MB free"):
        build()
    assert not Path("cache").exists()


@pytest.mark.parametrize("width", [64, 192, 1024])
def test_default_cache_size_limit(width):
    counts = estimates.get_default_counts(Prior(), [width] * 13, "float16")
    assert 5e9 < estimates.estimate_cache_bytes(Prior(), counts, [width] * 13, "float16") <= 10e9


def test_size_estimate_is_upper_bound(tiny_cache, small_prior):
    size = sum(path.stat().st_size for path in tiny_cache.directory.glob("*.h5"))
    assert (
        size
        < estimates.estimate_cache_bytes(small_prior, tiny_cache.counts, [16] * 4, "float16")
        < 1.5 * size
    )


def test_newer_format_is_rejected(build):
    path = build().directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(ProbekitError, match="Upgrade probekit"):
        open_cache("cache")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_can_read(tiny_cache, start):
    split = tiny_cache.split("val", [1])
    loader = DataLoader(split, 6, num_workers=1, multiprocessing_context=start)
    (examples,) = loader
    assert all(
        torch.equal(actual[1], expected[1])
        for actual, expected in zip(examples, split, strict=True)
    )


def test_default_dataloader_yields_lists_of_examples(tiny_cache):
    batches = list(DataLoader(tiny_cache.split("train", [1]), batch_size=10))
    assert [len(batch) for batch in batches] == [10, 10, 4]
    assert torch.equal(batches[1][7][1], tiny_cache.activations("train", 17, 1))


def test_only_shards_match_a_glob_for_hdf5_files(tiny_cache):
    assert len(list(tiny_cache.directory.rglob("*.h5"))) == len(list(tiny_cache.manifest.shards()))


def test_copies_of_a_table_are_cached_once(tiny, small_prior):
    tables = [small_prior.table("test", index) for index in range(12)]
    rounded = [[float(f"{value:.5g}") for value in row] for row in tables[1].values]
    copies = [
        dataclasses.replace(tables[0], origin="copy", names=tuple("abcde")),
        dataclasses.replace(tables[1], origin="copy", values=np.array(rounded)),
        dataclasses.replace(tables[2], origin="copy", values=tables[2].values[::-1, ::-1] * 3),
    ]
    cache = build_cache(tiny, [1], data=tables + copies)
    origins = [example.table.origin for split in SPLITS for example in cache.split(split)]
    assert origins == [""] * 12


def test_subclass_of_a_prior_has_its_own_cache(tiny, small_prior):
    def build_subclass(factor):
        class ScaledPrior(Prior):
            def table(self, split, index):
                table = super().table(split, index)
                return dataclasses.replace(table, values=factor * table.values)

        prior = ScaledPrior(**small_prior.model_dump())
        return prior, build_cache(tiny, [1], prior=prior, train=1, val=1, test=1)

    stock = build_cache(tiny, [1], prior=small_prior, train=1, val=1, test=1)
    (prior, doubled), (_, tripled), (_, again) = map(build_subclass, (2, 3, 2))
    assert len({stock.directory, doubled.directory, tripled.directory}) == 3
    assert again.directory == doubled.directory
    with pytest.raises(ProbekitError, match="subclass"):
        Stream.after(open_cache(doubled.directory))
    streamed = Stream.after(doubled, prior).load("train", 5, [1]).table
    assert np.array_equal(streamed.values, 2 * small_prior.table("train", 5).values)


def test_cache_encodes_each_table_once(tiny, build, monkeypatch):
    row_counts, capture = [], tiny.capture

    def record_capture(batch, layers, edits):
        row_counts.extend([batch.values.shape[1]] * len(batch.values))
        return capture(batch, layers, edits)

    monkeypatch.setattr(tiny, "capture", record_capture)
    build(train=8, val=2, test=2)
    assert sorted(row_counts) == [30] * 8 + [37] + [40] * 4  # 37 rows give the widths
