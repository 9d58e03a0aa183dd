"""Files of format version 1 stay usable. Never regenerate tests/stored."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probekit
from probekit import load_probe, open_cache
from probekit.activations.shards import verify_shards
from probekit.config import Config, compute_fingerprint
from probekit.training.pretrain import PretrainingConfig, pretrain
from probekit.training.runs import RunConfig

STORED = Path(__file__).with_name("stored")
RUN_FINGERPRINTS = {
    "standard": "60f5dad44b82cc85",
    "evolving": "d595873c68e17841",
    "no-decoder": "ebe3661219f6ac22",
    "linear": "ab1bacb019668f04",
    "unfinished-run": "a64440f2fd21a94b",
}


def test_cache_of_format_1_opens():
    cache = open_cache(STORED / "cache")
    results = verify_shards(cache.directory, cache.manifest, cache.layers, verify=True)
    assert [error for _, error in results] == [None] * 3
    assert np.array_equal(
        cache.activations("test", 0, 2), np.load(STORED / "expected.npz")["cells"]
    )


@pytest.mark.parametrize("probe", ["standard", "evolving", "no-decoder", "linear"])
def test_run_of_format_1_reproduces_predictions(probe):
    table = open_cache(STORED / "cache").table("test", 0)
    trained = load_probe(STORED / probe, encoder=STORED / "encoder.ckpt")
    expected = np.load(STORED / "expected.npz")[probe]
    np.testing.assert_allclose(trained.predict(table.values, table.intervened), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "expected"), RUN_FINGERPRINTS.items())
def test_run_fingerprint_is_frozen(name, expected):
    assert compute_fingerprint(RunConfig.read(STORED / name).get_identity()) == expected


def test_cache_and_study_fingerprints_are_frozen():
    manifest = open_cache(STORED / "cache").manifest
    assert compute_fingerprint(manifest.provenance.get_identity()) == manifest.fingerprint
    runs = [RunConfig.read(directory) for directory in (STORED / "study" / "runs").iterdir()]
    assert len(runs) == 8
    for run in runs:
        assert compute_fingerprint(run.get_identity()) == run.fingerprint


def test_later_field_is_hashed_only_when_it_differs_from_its_default():
    class Inner(Config):
        V1_FIELDS = "old"
        old: int = 1
        new: int = 2

    class Outer(Config):
        inner: Inner

    assert Outer(inner=Inner()).dump_identity() == {"inner": {"old": 1}}
    assert Outer(inner=Inner(new=3)).dump_identity() == {"inner": {"old": 1, "new": 3}}
    assert Inner().model_dump() == {"old": 1, "new": 2}


def test_unfinished_run_of_format_1_resumes():
    shutil.copytree(STORED / "unfinished-run", "run")
    encoder = probekit.load_encoder(STORED / "encoder.ckpt", precision="float32")
    cache = open_cache(STORED / "cache", encoder=encoder)
    probekit.train_probes(cache, [RunConfig.read(Path("run")).job], out="run")
    curve, stored_curve = (
        pd.read_csv(d / "curve.csv") for d in (Path("run"), STORED / "unfinished-run")
    )
    assert curve["seconds"][0] == stored_curve["seconds"][0]  # the first steps were not repeated
    table = cache.table("test", 0)
    actual = load_probe("run", encoder=encoder).predict(table.values, table.intervened)
    np.testing.assert_allclose(actual, np.load(STORED / "unfinished-run-expected.npy"), atol=1e-4)


def test_unfinished_pretraining_of_format_1_resumes():
    directory = shutil.copytree(STORED / "unfinished-pretraining", Path("pretraining"))
    pretrain(PretrainingConfig.read(directory), directory, device="cpu")
    expected = pd.read_csv(STORED / "unfinished-pretraining-expected.csv")
    np.testing.assert_allclose(
        pd.read_csv(directory / "curve.csv")["loss"], expected["loss"], atol=1e-4
    )


def test_study_of_format_1_opens_and_does_not_retrain():
    shutil.copytree(STORED / "study", "study")
    shutil.copy(STORED / "encoder.ckpt", "encoder.ckpt")
    stored = probekit.load_results("study")
    assert len(stored.frame) == len(pd.read_csv(STORED / "study" / "results.csv"))
    encoder = probekit.load_encoder("encoder.ckpt", precision="float32")
    study = probekit.open_study(
        "layers", encoder, preset=stored.design.budget, out="study", layers=[1], layer=1, seeds=1
    )
    assert probekit.run_study(study).report.is_file()
    assert sorted(path.name for path in Path("study/runs").iterdir()) == sorted(
        path.name for path in (STORED / "study" / "runs").iterdir()
    )
    assert probekit.load_results("study").frame["ap"].equals(stored.frame["ap"])
