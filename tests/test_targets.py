"""Targets of every level, hook points, edits, and the example plug-ins."""

import shutil
import sys
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LinearRegression

import probekit
from probekit import ProbekitError, Stream, Target, load_probe, load_runs, make_job, train_probes
from probekit.metrics.target_scores import estimate_metrics, score_entries
from probekit.models.base import Encoder
from probekit.models.metadata import EncoderInfo
from probekit.priors.targets import GRAPH_TARGETS, TARGETS
from probekit.progress import Reporter
from probekit.training import checkpoint
from probekit.training.runs import RunConfig

ROOT = Path(__file__).parents[1]
PRIOR = probekit.Prior(train_variables=[4], train_rows=20, test_variables=[4], test_rows=20)


def compute_z_scores(table):
    return (table.values - table.values.mean(0)) / table.values.std(0)


class PlantedEncoder(Encoder):
    """Layer 0 is noise. Layer 1 adds each cell's z-score and its cube, in two of four channels."""

    def __init__(self):
        info = EncoderInfo(name="planted", spec="planted", weights="planted", width=4, depth=1)
        super().__init__(info, torch.device("cpu"))

    def run(self, batch, runner):
        noise = (1e3 * batch.values[..., None] * torch.arange(1.0, 5)).sin()
        signal = torch.stack([batch.values, batch.values**3, noise[..., 0], noise[..., 1]], -1)
        for point in runner.points:
            runner.visit(point, signal if point.layer else noise)


PLANTED = {
    "table": lambda table: (compute_z_scores(table) ** 3).mean(),
    "variable": lambda table: (compute_z_scores(table) ** 3).mean(0),
    "cell": compute_z_scores,
    "pair": lambda table: np.corrcoef(table.values.T),
}


@pytest.fixture(scope="module")
def planted_cache(tmp_path_factory):
    counts = {"train": 96, "val": 16, "test": 48}
    return probekit.build_cache(
        PlantedEncoder(), out=tmp_path_factory.mktemp("planted"), prior=PRIOR, **counts
    )


def test_closed_form_finds_planted_signal_at_each_level(planted_cache):
    targets = [Target(level, "continuous", compute) for level, compute in PLANTED.items()]
    jobs = [make_job("linear", layer, target=t) for t in targets for layer in (0, 1)]
    r2 = load_runs(train_probes(planted_cache, jobs))["r2"].to_numpy()
    assert (r2[::2] < 0.1).all() and (r2[1::2] > 0.99).all()


def test_gradient_descent_finds_planted_classes_at_each_level(planted_cache):
    targets = [
        Target(
            level, "categorical", lambda t, f=compute, c=cuts: np.digitize(f(t), c), len(cuts) + 1
        )
        for (level, compute), cuts in zip(
            PLANTED.items(), ([0], [-0.3, 0.3], [-0.5, 0.5], [0]), strict=True
        )
    ]
    settings = {"steps": 100, "learning_rate": 0.1, "validations": 1, "row_share": 1}
    jobs = [make_job("linear", layer, target=t, **settings) for t in targets for layer in (0, 1)]
    jobs.append(make_job("linear", 1, target=targets[2], **settings | {"row_share": 0.5}))
    d2 = load_runs(train_probes(planted_cache, jobs))["d2"].to_numpy()
    assert (d2[:8:2] < 0.1).all() and (d2[1::2] > 0.4).all() and d2[8] > 0.4


def test_closed_form_equals_least_squares_and_resumes(planted_cache, monkeypatch):
    class Interrupt(Reporter):
        def advance(self, task, done, total, detail=""):
            if done == 4:
                raise KeyboardInterrupt

    target = Target("cell", "continuous", lambda t: 50 + 9 * np.tanh(compute_z_scores(t)))
    job = make_job("linear", 1, target=target)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train_probes(planted_cache, [job], out="run", reporter=Interrupt())
    assert torch.load("run/resume.pt")["history"]["step"] == 3
    monkeypatch.setattr("probekit.training.ridge._PENALTIES", (1e-12,))
    train_probes(planted_cache, [job], out="run")
    examples = list(planted_cache.split("train", [1]))
    features = np.concatenate([example[1].flatten(0, 1) for example in examples]).astype(float)
    truth = np.concatenate([target.evaluate(example.table).ravel() for example in examples])
    expected = LinearRegression().fit(features, truth).predict(features[:80])
    actual = load_probe("run", encoder=PlantedEncoder()).predict(examples[0].table.values)
    np.testing.assert_allclose(actual.ravel(), expected, atol=0.02)


def test_metrics_equal_scikit_learn():
    rng, table = np.random.default_rng(0), PRIOR.table("val", 0)

    def compute_means(predictions, truth, target):
        rows = [
            score_entries(table, *each, target) for each in zip(predictions, truth, strict=True)
        ]
        return {name: estimate.mean for name, estimate in estimate_metrics(rows).items()}

    truth = rng.normal(size=(30, 4))
    values = truth + rng.normal(0.2, 1, truth.shape)
    actual = compute_means(values, truth, TARGETS["depth"].info)
    assert actual["r2"] == pytest.approx(metrics.r2_score(truth.ravel(), values.ravel()))
    assert actual["correlation"] == pytest.approx(np.corrcoef(truth.ravel(), values.ravel())[0, 1])
    labels, probabilities = rng.integers(6, size=90), rng.dirichlet(np.ones(6), 90)
    actual = compute_means(probabilities, labels.astype(float), TARGETS["graph_family"].info)
    assert actual["d2"] == pytest.approx(metrics.d2_log_loss_score(labels, probabilities))
    expected = metrics.balanced_accuracy_score(labels, probabilities.argmax(1))
    assert actual["balanced_accuracy"] == pytest.approx(expected)


def test_built_in_target_values():
    families = {"graphs": ["erdos_renyi"], "mechanisms": ["linear"], "noises": ["gaussian"]}
    table = probekit.Prior(test_variables=[7], **families).table("test", 0)
    values = {name: target.evaluate(table) for name, target in TARGETS.items()}
    graph = nx.DiGraph(table.adjacency)
    for depth, nodes in enumerate(nx.topological_generations(graph)):
        assert (values["depth"][nodes] == depth).all()
    assert values["in_degree"].tolist() == [graph.in_degree(node) for node in range(7)]
    assert np.array_equal(values["is_root"], values["depth"] == 0)
    assert TARGETS["noise"].info.classes[int(values["noise"])] == "gaussian"
    assert np.array_equal(np.nan_to_num(values["coefficient"]) != 0, table.adjacency)
    assert np.array_equal(np.isnan(values["residual"]), table.intervened)
    np.testing.assert_allclose(np.nanstd(np.sinh(values["residual"]), 0), 1, atol=0.2)


def test_built_in_targets_train_and_reload(tiny_cache, cli):
    names = [name for name in TARGETS if name not in GRAPH_TARGETS]
    line = f"probe --cache {tiny_cache.directory} --cache-only --layer 2 --steps 2"
    assert "balanced accuracy" in cli.run(f"{line} --target {','.join(names)}").out
    cli.run(f"{line} --target coefficient --probe standard --tokens 2 --depth 1")
    frame, tables = load_runs(), [example.table for example in tiny_cache.split("test", [])]
    assert set(frame["target"]) == set(names)
    for directory, loss in zip(frame["run"], frame["loss"], strict=True):
        reloaded = probekit.summarize(load_probe(directory).score(tables)).overall
        assert reloaded.metrics["loss"].mean == pytest.approx(loss, rel=0.02)
    assert "--probe linear" in cli.expect_error(f"{line} --target noise --probe standard")


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda table: np.zeros(3), r"shape \(3,\); expected \(4,\)"),
        (lambda table: np.full(4, 2), "returned 2.0"),
        (lambda table: ["a"] * 4, "names of"),
        (lambda table: np.full(4, np.nan), "undefined"),
    ],
)
def test_invalid_target_fails_before_run_is_written(planted_cache, compute, message):
    with pytest.raises(ProbekitError, match=message):
        train_probes(
            planted_cache,
            [make_job("linear", 1, target=Target("variable", "categorical", compute))],
        )
    assert not Path("probes").exists()


def test_probe_reads_edited_model(planted_cache):
    encoder, target = PlantedEncoder(), Target("cell", "continuous", compute_z_scores)
    erasures = [
        [probekit.edits.erase("1.output", torch.eye(4)[s])] for s in (slice(2), slice(2, 4))
    ]
    job = make_job("linear", 1, target=target, steps=8)
    runs = [
        train_probes(Stream(encoder, PRIOR, val=8, test=8, edits=e), [job])[0] for e in erasures
    ]
    without_signal, without_noise = load_runs(runs)["r2"]
    assert without_signal < 0.05 and without_noise > 0.99
    trained, table = load_probe(runs[1], encoder=encoder, target=target), PRIOR.table("test", 0)
    with pytest.raises(ProbekitError, match="Pass it as `edits`"):
        trained.predict(table.values)
    losses = [trained.score([table], edits=e)[0]["loss"] for e in ([], ["resample:1.output"])]
    assert losses[0] < 0.01 and losses[1] > 1


def test_hook_points_of_different_widths_extend_format_1_cache(cli):
    stored = ROOT / "tests" / "stored"
    shutil.copytree(stored / "cache", "cache")
    encoder = probekit.load_encoder(stored / "encoder.ckpt", precision="float32")
    old, head = probekit.open_cache(stored / "cache"), "1.row_attention.head0"
    cache = probekit.build_cache(
        encoder, hook_points=f"*.mlp,{head}", out="cache", prior=old.provenance.prior
    )
    assert (old.manifest.format_version, cache.manifest.format_version) == (1, 2)
    assert torch.equal(cache.activations("test", 0, "2.output"), old.activations("test", 0, 2))
    table = cache.table("test", 0)
    expected = encoder.capture(probekit.TableBatch.from_tables([table]), ["1.mlp", head])
    assert cache.get_width(head) < cache.get_width("1.mlp")
    for name, tokens in expected.items():
        torch.testing.assert_close(
            cache.activations("test", 0, name), tokens[0, :, :-1], atol=3e-3, rtol=0
        )
    cli.run("probe --cache cache --cache-only --hook-point 1.*.*,2.mlp --probe linear --steps 2")
    frame = load_runs()
    assert frame["hook_point"].tolist() == [head, "2.mlp"]
    trained = load_probe(frame["run"][0], encoder=encoder)
    assert trained.predict(table.values).shape == table.adjacency.shape
    assert "but not 1.row_attention" in cli.expect_error(
        "probe --cache cache --cache-only --hook-point 1.row_attention"
    )
    with pytest.raises(ProbekitError, match="holds tokens"):
        probekit.build_cache(encoder, hook_points="1.feature_attention.weights")


def test_cached_edits_apply_to_streamed_tables(tiny, small_prior):
    counts = {"train": 1, "val": 1, "test": 1}
    cache = probekit.build_cache(tiny, [1, 2], edits=["skip:2"], prior=small_prior, **counts)
    assert torch.equal(cache.activations("val", 0, 1), cache.activations("val", 0, 2))
    assert [edit.name for edit in Stream.after(cache).edits] == ["2.output"]


def test_example_plugins_run_through_cache_and_probe(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "example", raising=False)
    shutil.copy(ROOT / "probes" / "plugins.py", "example.py")
    encoder = "--encoder example:create_encoder"
    cli.run(f"cache {encoder} --prior example:SkewPrior --layers 1 --train 16 --val 8 --test 16")
    line = f"probe {encoder} --layer 1 --target example:skew --probe example:MLPProbe --steps 150"
    line += " --option hidden_width=16 --learning-rate 0.03 --out run"
    assert "--prior" in cli.expect_error(line)
    result = cli.json(f"{line} --prior example:SkewPrior")
    assert result["test"]["overall"]["metrics"]["r2"]["low"] > 0.7
    del sys.modules["example"]
    with pytest.raises(ProbekitError, match="never import code"):
        RunConfig.read(Path("run")).job.get_target()
    assert "R²" in cli.run("inspect run").out and "example" not in sys.modules
    assert load_probe("run", probe="example:MLPProbe").probe.output.in_features == 16
    del sys.modules["example"]
    Path("example.py").write_text(Path("example.py").read_text().replace("0.8", "0.75"))
    assert "another prior" in cli.expect_error(f"{line} --prior example:SkewPrior")


def test_notebook_output(planted_cache, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job = make_job("linear", 1, steps=4, validations=2)
    reporter = probekit.ProgressBar(is_forced=True)
    (run,) = train_probes(planted_cache, [job], tensorboard=True, reporter=reporter)
    assert "Training" in capsys.readouterr().err
    expected, trained = pd.read_csv(run / "curve.csv")["val_ap"], load_probe(run)
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("val_ap")
    np.testing.assert_allclose([event.value for event in events], expected, rtol=1e-6)
    np.testing.assert_allclose(trained.plot().axes[1].lines[0].get_ydata(), expected)
    assert f"test AP {load_runs(run)['ap'][0]:.3f}" in repr(trained)
    assert "layers 0-1 of planted, 96 train" in repr(planted_cache)


def test_row_tokens_take_only_table_targets():
    torch.manual_seed(0)
    encoder = probekit.ModuleEncoder(
        torch.nn.Sequential(torch.nn.Linear(1, 3)),
        ["0"],
        lambda module, batch: module(batch.values.pow(3).mean(2, keepdim=True)),
        device="cpu",
    )
    source, compute = Stream(encoder, PRIOR, val=8, test=16), PLANTED["table"]
    targets = Target("table", "continuous", compute), "noise"
    jobs = [make_job("linear", 0, target=target, steps=6) for target in targets]
    assert load_runs(train_probes(source, jobs, workers=1))["r2"][0] > 0.99
    with pytest.raises(ProbekitError, match="one token per row"):
        train_probes(source, [make_job("linear", 0, target="depth")], out="depth")
