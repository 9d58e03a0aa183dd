import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import probekit
from benchmarks.reference import write_random_checkpoint
from probekit.cli.app import main

ROOT = Path(__file__).parents[1]
settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    """Run each test in an empty directory, with PROBEKIT_ENCODER unset. Unload its plug-ins."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PROBEKIT_ENCODER", raising=False)
    yield
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny") / "tiny.ckpt"
    return write_random_checkpoint(path, width=16, layers=3, heads=2)


@pytest.fixture(scope="session")
def tiny(tiny_path):
    return probekit.load_encoder(tiny_path, precision="float32", device="cpu")


@pytest.fixture(scope="session")
def small_prior():
    return probekit.Prior(train_variables=(4, 5), train_rows=30, test_variables=(5,), test_rows=40)


@pytest.fixture(scope="session")
def tiny_cache(tiny, small_prior, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    return probekit.build_cache(tiny, out=directory, prior=small_prior, train=24, val=6, test=6)


@pytest.fixture(scope="session")
def batch():
    """Interventional, observational and Cauchy tables, and one with a constant column."""
    prior = probekit.Prior(test_variables=[6], test_rows=40)
    tables = [prior.table("test", index) for index in range(3)]
    tables.append(prior.model_copy(update={"noises": ["cauchy"]}).table("test", 3))
    values = np.stack([table.values for table in tables])
    intervened = np.stack([table.intervened for table in tables])
    intervened[1] = False
    values[2, :, 3] = 7.0
    return values, intervened


@pytest.fixture(scope="session")
def external_data_directory():
    directory = Path(os.environ.get("PROBEKIT_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (directory / "avici-eval").is_dir():
        pytest.skip("PROBEKIT_TEST_DATA names no directory with tables from AVICI's generator")
    return directory


class CliRunner:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, line, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        captured = self.capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured

    def json(self, line, status=0):
        return json.loads(self.run(f"{line} --json", status).out)

    def expect_error(self, line):
        captured = self.run(line, 2)
        assert captured.out == ""
        return captured.err


@pytest.fixture
def cli(capsys):
    return CliRunner(capsys)
