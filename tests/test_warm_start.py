"""Training that starts from the weights of another run."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from probekit import ProbekitError, Stream, load_encoder, load_probe, make_job, train_probes
from probekit.training.presets import PRESETS
from probekit.training.runs import Result, RunConfig


@pytest.fixture
def first_run(tiny_cache):
    return train_probes(tiny_cache, [make_job("standard", 2, steps=4, tokens=3, depth=1)])[0]


def test_training_starts_from_the_initial_weights_and_whitening(first_run, tiny, small_prior):
    stream = Stream(tiny, small_prior.model_copy(update={"seed": 1}), val=2, test=2)
    settings = {"steps": 1, "learning_rate": 1e-9, "seed": 1}
    warm, cold = train_probes(
        stream,
        [
            make_job("standard", 2, initial_run=first_run, **settings),
            make_job("standard", 2, tokens=3, depth=1, **settings),
        ],
    )
    expected, warm_weights, cold_weights = (
        load_file(directory / "weights.safetensors") for directory in (first_run, warm, cold)
    )
    torch.testing.assert_close(warm_weights, expected)
    for name in "queries.shared", "whitenings.0.basis":
        assert not torch.allclose(cold_weights[name], expected[name], atol=1e-3)
    assert Result.read(warm).code_length is None and Result.read(cold).code_length > 0


def test_initial_run_is_identified_by_its_weights(first_run, tiny_cache):
    moved = shutil.copytree(first_run, "moved")
    jobs = [make_job("standard", 2, steps=2, initial_run=run) for run in (first_run, moved)]
    (directory,), (same_directory,) = (train_probes(tiny_cache, [job]) for job in jobs)
    assert directory == same_directory
    assert RunConfig.read(directory).job.initial_weights == Result.read(first_run).weights_digest
    shutil.rmtree(first_run)
    shutil.rmtree(moved)
    assert load_probe(directory).result.steps == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer": 1}, "layer is 2, not 1"),
        ({"probe": "linear"}, "probe is standard, not linear"),
        ({"tokens": 5}, "tokens is 3, not 5"),
        ({"target": "skeleton"}, "target is edges, not skeleton"),
        ({"target": "coefficient"}, "needs a graph"),
    ],
)
def test_initial_run_of_another_probe_is_rejected(first_run, changes, message):
    with pytest.raises(ProbekitError, match=message):
        make_job(**{"layer": 2, "initial_run": first_run} | changes)


def test_initial_run_of_another_encoder_is_rejected(first_run, small_prior):
    stream = Stream(load_encoder("mini"), small_prior, val=2, test=2)
    with pytest.raises(ProbekitError, match="mini has other weights"):
        train_probes(stream, [make_job("standard", 2, initial_run=first_run)])


def test_command_takes_initial_run_and_train_rows(first_run, tiny_path, cli, monkeypatch):
    preset = PRESETS["quick"].model_copy(update={"val": 1, "test": 1})
    monkeypatch.setitem(PRESETS, "quick", preset)
    command = f"probe --encoder {tiny_path} --layer 2 --preset quick --steps 1 --train-rows 30"
    result = cli.json(f"{command} --stream --initial-run {first_run}")
    assert result["provenance"]["prior"]["train_rows"] == 30
    assert result["job"]["initial_weights"] == Result.read(first_run).weights_digest
    for options in "", "--stream --prior wide":
        assert "--train-rows needs --stream" in cli.expect_error(f"{command} {options}")
