"""The run `small-standard`, which ships with the package."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from probekit import Prior, discover, load_probe, load_runs, make_job, train_probes


@pytest.fixture(scope="module")
def bundled():
    return load_probe("small-standard", device="cpu")


def test_bundled_run_reproduces_its_stored_test_scores(bundled):
    tables = [bundled.run.provenance.prior.table("test", index) for index in range(5)]
    stored = pd.read_csv(bundled.directory / "test_scores.csv", nrows=len(tables))
    actual = pd.DataFrame(bundled.score(tables))
    np.testing.assert_allclose(actual["ap"], stored["ap"], atol=0.01)
    assert actual["ap"].mean() > 0.7


def test_bundled_run_stores_no_path(bundled):
    assert bundled.run.cache is None and bundled.run.provenance.encoder.spec == "small"


def test_commands_take_the_name_of_the_bundled_run(bundled, cli):
    expected = bundled.result.test.overall.ap.mean
    assert cli.json("evaluate small-standard")["overall"]["ap"]["mean"] == expected
    assert cli.json("inspect small-standard --verify")["test"]["overall"]["ap"]["mean"] == expected
    assert load_runs("small-standard")["ap"].tolist() == [expected]


def test_discover_takes_the_name_of_the_bundled_run(bundled):
    table = Prior().table("test", 0)
    by_name, by_object = (
        discover(table.values, table.intervened, run=run).probabilities
        for run in ("small-standard", bundled)
    )
    pd.testing.assert_frame_equal(by_name, by_object)


def test_local_run_has_precedence_over_the_bundled_run(tiny_cache, cli):
    directory = Path("small-standard")
    train_probes(tiny_cache, [make_job("linear", 2, steps=2)], out=directory)
    assert load_probe("small-standard").job.probe == "linear"
    assert cli.json("evaluate small-standard")["probe"] == "linear"
    shutil.rmtree(directory)
    assert load_probe("small-standard").job.probe == "standard"
