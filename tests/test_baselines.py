import dataclasses
import os
import signal
import subprocess
import time
from pathlib import Path

import gies
import numpy as np
import psutil
import pytest

from probekit import Prior, ProbekitError, score_baseline
from probekit.baselines import avici
from probekit.baselines.base import Bootstrap, group_rows_by_regime
from probekit.baselines.registry import load_baseline
from probekit.data.preprocessing import find_redundancy
from probekit.data.tables import Table

CHAIN, FORK, COLLIDER = [(2, 0), (0, 1)], [(1, 0), (1, 2)], [(0, 1), (2, 1)]


def make_table(edges, function=lambda cause: 1.5 * cause, rows=800):
    """Three variables. Each is a target in a quarter of the rows, and none in the last."""
    rng, graph = np.random.default_rng(0), np.zeros((3, 3), dtype=bool)
    graph[tuple(zip(*edges, strict=True))] = True
    flags = np.repeat(np.eye(4, 3, dtype=bool), rows // 4, 0)
    noise, intervention_values = rng.normal(size=(rows, 3)), rng.normal(2, 1, (rows, 3))
    values = noise
    for _ in range(3):
        values = np.where(flags, intervention_values, function(values) @ graph + noise)
    return Table(values, flags, graph)


def fit_baseline(name, table, resamples=1):
    return load_baseline(name, resamples)(table.values, table.intervened, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["gies", "igsp", "dcdi"])
@pytest.mark.parametrize("edges", [CHAIN, FORK, COLLIDER])
def test_small_known_graphs_are_recovered(name, edges):
    table = make_table(edges)
    actual = load_baseline(name, 1).fit(table.values, table.intervened, np.random.default_rng(0))
    assert np.array_equal(actual, table.adjacency)


def test_dcdi_recovers_a_nonlinear_chain():
    table = make_table(CHAIN, lambda cause: 3 * np.cos(cause))
    assert np.array_equal(fit_baseline("dcdi", table), table.adjacency)


def test_gies_gives_unoriented_edge_half_probability():
    table = make_table(CHAIN, rows=4000)
    actual = load_baseline("gies", 1).fit(table.values[-1000:], table.intervened[-1000:], None)
    assert np.array_equal(actual, (table.adjacency | table.adjacency.T) / 2)


def test_variance_sorting_follows_growing_variance():
    table = make_table(CHAIN)
    assert np.array_equal(fit_baseline("var-sort", table, 5) > 0.5, table.adjacency)


def test_bootstrap_preserves_regime_sizes_and_averages():
    table, regime_sizes = make_table(CHAIN), []

    def record_regime_sizes(values, intervened, rng):
        regime_sizes.append(
            {targets: len(rows) for targets, rows in group_rows_by_regime(intervened).items()}
        )
        return np.full((3, 3), len(regime_sizes))

    fit = Bootstrap(record_regime_sizes, 3)
    assert fit(table.values, table.intervened, np.random.default_rng(0))[0, 1] == 2
    assert regime_sizes == [{(): 200, (0,): 200, (1,): 200, (2,): 200}] * 3


def test_only_exact_dependence_is_redundant():
    a, b, c = np.random.default_rng(0).normal(size=(3, 50))
    assert find_redundancy(np.column_stack([a, b, a + 1e-6 * c])) is None
    assert find_redundancy(np.column_stack([a, b, 2 * a - b + 7, c]))[0] == 2
    assert find_redundancy(np.column_stack([a, 0 * a + 0.1]))[0] == 1


def test_failures_are_counted_and_score_as_chance():
    valid = make_table(CHAIN)
    doubled = dataclasses.replace(valid, values=valid.values[:, [0, 1, 1]])
    passed, failed = score_baseline("gies", [valid, doubled], resamples=2)
    assert (passed["failure"], passed["auroc"]) == ("", 1)
    assert "variable 3 is constant or an exact linear" in failed["failure"]
    assert (failed["auroc"], failed["ap"]) == (0.5, pytest.approx(2 / 6))


def test_timeout_kills_worker_and_later_tables_run():
    id_path = Path("process-id").absolute()

    def fit_or_fail(values, intervened, rng):
        if len(values) == 8:
            id_path.write_text(str(os.getpid()))
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(600)
        if len(values) == 12:
            os._exit(1)
        return np.ones((3, 3))

    tables = [make_table(CHAIN, rows=row_count) for row_count in (8, 12, 16)]
    rows = score_baseline("custom", tables, seconds=1, load=lambda: fit_or_fail)
    assert [row["failure"] for row in rows] == ["over 1 s", "worker crash", ""]
    assert rows[0]["auroc"] == 0.5 and 1 <= rows[0]["seconds"] < 10
    assert not psutil.pid_exists(int(id_path.read_text()))


def test_plugin_baseline_is_resolved_by_name_or_passed_as_function():
    Path("my_baselines.py").write_text(
        "import numpy\ndef fit(values, intervened, rng): return numpy.eye(3, k=1)\n"
    )
    tables = [make_table([(0, 1), (1, 2)], rows=8)]
    (named,) = score_baseline("my_baselines:fit", tables)
    (reverse,) = score_baseline(lambda values, intervened, rng: np.eye(3, k=-1), tables)
    assert (named["f1"], reverse["f1"], reverse["failure"]) == (1, 0, "")
    (row,) = score_baseline(lambda values, intervened, rng: np.ones(3), tables)
    assert row["failure"] == "output of shape (3,); expected (3, 3)"
    with pytest.raises(ProbekitError, match="not a function"):
        score_baseline("my_baselines:numpy", tables)


def test_gies_detects_edge_from_mean_shift():
    """The cause barely varies within a regime, so centering each regime hides its effect."""
    rng, intervened = np.random.default_rng(0), np.zeros((400, 2), dtype=bool)
    intervened[200:, 0] = True
    cause = np.where(intervened[:, 0], 3, 0.01 * rng.normal(size=400))
    values = np.column_stack([cause, cause + rng.normal(size=400)])
    assert not gies.fit_bic([values[:200], values[200:]], [[], [0]])[0].any()
    assert load_baseline("gies", 1).fit(values, intervened, rng).tolist() == [[0, 1], [0, 0]]


def test_trivial_baselines_on_the_test_split(cli):
    chance, correlation = (cli.json(f"evaluate {name}") for name in ("chance", "correlation"))
    assert chance["overall"]["auroc"]["low"] < 0.5 < chance["overall"]["auroc"]["high"]
    assert correlation["overall"]["auroc"]["low"] > 0.6
    assert correlation["overall"]["orientation"]["mean"] == 0.5


def test_avici_without_its_environment_is_rejected(cli, monkeypatch, tmp_path):
    monkeypatch.setenv(avici.HOME_VARIABLE, str(tmp_path))
    assert "probekit setup-avici" in cli.expect_error("evaluate avici")


RANDOM_AVICI = """
import json, pathlib, pickle, types, jax, numpy
from avici.model import BaseModel, InferenceModel
shape = {"layers": 1, "dim": 16, "key_size": 4, "num_heads": 2}
model = InferenceModel(model_class=BaseModel, model_kwargs=shape)
weights = model.net.init(jax.random.PRNGKey(0), numpy.ones((1, 5, 3, 2)), False)
directory = pathlib.Path("hub/scm-v0"); directory.mkdir(parents=True)
(directory / "0.pkl").write_bytes(pickle.dumps(types.SimpleNamespace(params=weights)))
settings = {"inference_model_kwargs": {}, "neural_net_kwargs": shape}
(directory / "kwargs.json").write_text(json.dumps(settings))
"""


@pytest.mark.skipif(not avici.get_interpreter().exists(), reason="run `probekit setup-avici` first")
@pytest.mark.parametrize("checkpoint", ["hub", "hub/scm-v0"])
def test_avici_loads_copy_of_hub_directory(monkeypatch, checkpoint):
    avici._start_server.cache_clear()
    subprocess.run([avici.get_interpreter(), "-c", RANDOM_AVICI], check=True)
    monkeypatch.setenv(avici.CHECKPOINT_VARIABLE, os.devnull)
    with pytest.raises(ProbekitError, match="could not load"):
        load_baseline("avici", 1)
    monkeypatch.setenv(avici.CHECKPOINT_VARIABLE, checkpoint)
    table, order = Prior().table("test", 0), [3, 0, 4, 1, 2]
    actual = fit_baseline("avici", table)
    permuted = fit_baseline("avici", Table(table.values[:, order], table.intervened[:, order]))
    np.testing.assert_allclose(permuted, actual[np.ix_(order, order)], atol=1e-5)
    assert (
        np.abs(fit_baseline("avici", Table(table.values, table.intervened & False)) - actual).max()
        > 1e-5
    )
