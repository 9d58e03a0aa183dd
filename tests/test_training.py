import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from probekit import Prior, ProbekitError, Stream, load_encoder, load_probe, make_job, train_probes
from probekit.activations.batches import collate_examples, encode_batches
from probekit.distributed import DistributedContext
from probekit.metrics.scores import off_diagonal
from probekit.probes.head import PRIOR_LOGIT
from probekit.progress import Reporter
from probekit.training import checkpoint, pretrain
from probekit.training.probe_batch import ProbeBatch
from probekit.training.runs import Result
from probekit.training.sampler import BatchSampler


def make_small_job(probe="standard", layer=2, **changes):
    return make_job(probe, layer, **{"steps": 6, "tokens": 4, "validations": 2} | changes)


def load_weights(directory):
    return load_file(Path(directory) / "weights.safetensors")


class Interrupt(Reporter):
    def advance(self, task, done, total, detail=""):
        if done == 4:
            raise KeyboardInterrupt


@pytest.mark.parametrize("probe", ["standard", "evolving", "no-decoder", "linear", "relational"])
def test_loaded_probe_reproduces_test_scores(tiny_cache, probe):
    (directory,) = train_probes(tiny_cache, [make_small_job(probe)])
    files = {path.name for path in directory.glob("[!.]*")}
    assert files == {
        "run.json",
        "result.json",
        "weights.safetensors",
        "curve.csv",
        "test_scores.csv",
    }
    tables = [example.table for example in tiny_cache.split("test")]
    trained = load_probe(directory)
    stored, again = pd.read_csv(directory / "test_scores.csv"), pd.DataFrame(trained.score(tables))
    np.testing.assert_allclose(again["auroc"], stored["auroc"], atol=0.03)
    assert set(stored["encoder"]) == {"tiny.ckpt"}
    both = trained.predict([t.values for t in tables[:2]], [t.intervened for t in tables[:2]])
    np.testing.assert_allclose(
        both[1], trained.predict(tables[1].values, tables[1].intervened), atol=1e-5
    )
    assert both.shape == (2, 5, 5) and not both[0].diagonal().any()


def test_linear_probe_beats_embedding_control():
    prior = Prior(train_variables=[5], train_rows=100, test_variables=[5], test_rows=200)
    stream = Stream(load_encoder("mini"), prior, val=20, test=60)
    runs = train_probes(stream, [make_small_job("linear", layer, steps=200) for layer in (0, 3)])
    embedding, middle = (Result.read(run).test.overall.auroc.mean for run in runs)
    assert middle > max(0.7, embedding + 0.1)


def test_augmentation_permutes_tokens_and_truth(tiny_cache):
    examples, augmented = (
        tiny_cache.split("val")[:2],
        make_small_job(row_share=0.5, shuffle_variables=True),
    )
    loaded = collate_examples(examples, "constant", {"edges": lambda table: table.adjacency})
    (encoded,) = encode_batches(loaded, [1], None, torch.device("cpu"))
    batch = ProbeBatch.from_encoded(encoded, [augmented.recipe], 0, range(2))
    ((all_rows, orders),) = batch.augmentations.values()
    for index, (example, rows, order) in enumerate(zip(examples, all_rows, orders, strict=True)):
        assert len(rows) == 20 and order.tolist() != list(range(5))
        tokens = batch.get_activations(augmented, [1]).tokens[1][index]
        assert torch.equal(tokens, example.tokens(1)[rows][:, [*order, 5]])
        expected = example.table.adjacency[np.ix_(order, order)]
        assert np.array_equal(batch.get_truth(augmented)[index], expected)


def test_standard_learns_on_held_out_tables_but_not_from_shuffled_graphs():
    prior = Prior(train_variables=[5], train_rows=100, test_variables=[5], test_rows=200)
    stream = Stream(load_encoder("mini", precision="float32"), prior, val=10, test=100)
    settings = {"steps": 600, "validations": 1, "depth": 2, "reuse": 4, "row_share": 0.5}
    jobs = [
        make_small_job("standard", 3, target=target, **settings) for target in ("edges", "shuffled")
    ]
    edges, shuffled = (Result.read(run).test.overall.auroc for run in train_probes(stream, jobs))
    assert edges.low > 0.7 and shuffled.low < 0.5 < shuffled.high


def test_cached_and_streamed_table_counts(tiny_cache):
    for source, expected in (tiny_cache, (24, 0)), (Stream.after(tiny_cache), (24, 24)):
        result = Result.read(train_probes(source, [make_small_job("linear", reuse=1)])[0])
        assert (result.cached_tables, result.live_tables) == expected


def test_sweep_equals_separate_runs(tiny, small_prior):
    stream = Stream(tiny, small_prior, val=4, test=4)
    swept = train_probes(stream, [make_small_job("linear", layer) for layer in (1, 3)], out="sweep")
    (alone,) = train_probes(stream, [make_small_job("linear", 1)], out="alone")
    torch.testing.assert_close(load_weights(swept[0]), load_weights(alone), atol=0, rtol=0)


def test_resumed_run_equals_uninterrupted_run(tiny_cache, monkeypatch):
    source = Stream.after(tiny_cache)
    train_probes(source, [make_small_job()], out="uninterrupted")
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train_probes(source, [make_small_job()], out="interrupted", reporter=Interrupt())
    assert torch.load("interrupted/resume.pt")["history"]["step"] == 3
    with pytest.raises(ProbekitError, match="has not finished"):
        load_probe("interrupted")
    train_probes(source, [make_small_job()], out="interrupted", workers=1)
    torch.testing.assert_close(
        load_weights("interrupted"), load_weights("uninterrupted"), atol=0, rtol=0
    )


def test_training_stops_early_and_keeps_the_best_weights(tiny_cache):
    overfitting = make_small_job(steps=400, validations=100, patience=2, learning_rate=0.02)
    (directory,) = train_probes(tiny_cache, [overfitting])
    result, curve = Result.read(directory), pd.read_csv(directory / "curve.csv")
    assert result.best_step == curve["step"][curve["val_ap"].idxmax()] < result.steps < 400
    rows = load_probe(directory).score([example.table for example in tiny_cache.split("val")])
    assert np.nanmean([row["ap"] for row in rows]) == pytest.approx(result.val_ap, abs=0.01)


def test_finished_run_is_reused(tiny_cache):
    (directory,) = train_probes(tiny_cache, [make_small_job()], out="run")
    written = (directory / "weights.safetensors").stat().st_mtime_ns
    train_probes(tiny_cache, [make_small_job()], out="run")
    with pytest.raises(ProbekitError, match="steps is 6, not 7"):
        train_probes(tiny_cache, [make_small_job(steps=7)], out="run")
    assert (directory / "weights.safetensors").stat().st_mtime_ns == written


def test_damaged_weights_are_detected(tiny_cache, cli):
    train_probes(tiny_cache, [make_small_job("linear")], out="run")
    content = bytearray(Path("run/weights.safetensors").read_bytes())
    content[-5] ^= 1
    Path("run/weights.safetensors").write_bytes(content)
    with pytest.raises(ProbekitError, match="damaged"):
        load_probe("run")
    assert "weights.safetensors" in cli.expect_error("inspect run --verify")


def test_fingerprint_changes_with_probe_source(tiny_cache, monkeypatch):
    monkeypatch.delitem(sys.modules, "custom_probe", raising=False)
    code = "from probekit.probes.linear import LinearProbe\nclass CustomProbe(LinearProbe): pass\n"
    Path("custom_probe.py").write_text(code)
    first = train_probes(tiny_cache, [make_small_job("custom_probe:CustomProbe")])
    Path("custom_probe.py").write_text(code + "CustomProbe.max_variables = 9\n")
    assert train_probes(tiny_cache, [make_small_job("custom_probe:CustomProbe")]) != first


def test_non_finite_loss_or_activation_raises(tiny_cache, tiny_path, small_prior):
    with pytest.raises(ProbekitError, match="at step"):
        train_probes(tiny_cache, [make_small_job(learning_rate=1e30)])
    overflowing = load_encoder(tiny_path, precision="float32")
    overflowing.network.blocks[1].mlp[0].weight[0, 0] = torch.inf
    with pytest.raises(ProbekitError, match="non-finite activations by layer 2"):
        train_probes(Stream(overflowing, small_prior), [make_small_job()])
    assert not list(Path().rglob("result.json"))


@given(st.integers(1, 6), st.integers(1, 80), st.sampled_from([1, 5, 32]))
def test_sampler_table_counts(tiny_cache, reuse, steps, size):
    recipe = make_small_job(reuse=reuse, steps=steps, batch_size=size).recipe
    sampler = BatchSampler(Stream.after(tiny_cache), [], [], recipe, DistributedContext())
    seen = {
        sampler.get_batch_index(step) * size + slot for step in range(steps) for slot in range(size)
    }
    assert sampler.count_tables(steps) == (sum(n < 24 for n in seen), sum(n >= 24 for n in seen))


def test_more_variables_than_tokens_are_rejected(tiny_cache):
    with pytest.raises(ProbekitError, match="max_variables=5"):
        train_probes(tiny_cache, [make_small_job(max_variables=4)])
    trained = load_probe(train_probes(tiny_cache, [make_small_job()])[0])
    with pytest.raises(ProbekitError, match="tokens for only 20"):
        trained.predict(np.ones((10, 21)))


def run_torchrun(line):
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    launch += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 -m probekit"
    done = subprocess.run(
        [sys.executable, *f"{launch} {line}".split()], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture
def loopback_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def test_two_processes_train_the_same_probe_as_one(tiny_cache, cli, loopback_interface):
    line = f"probe --layer 2 --cache {tiny_cache.directory} --steps 10 --tokens 4"
    line += " --device cpu --precision float32"
    line += " --target edges,residual"  # gradient descent, and the closed form
    cli.run(f"{line} --out one")
    run_torchrun(f"{line} --out two")
    for name in "standard-layer02", "linear-layer02-residual":
        torch.testing.assert_close(
            load_weights(f"two/{name}"), load_weights(f"one/{name}"), atol=2e-4, rtol=0
        )
        one, two = (pd.read_csv(f"{run}/{name}/curve.csv")["train_loss"] for run in ("one", "two"))
        np.testing.assert_allclose(two, one, rtol=1e-4)


def test_two_processes_pretrain_the_same_encoder_as_one(cli, loopback_interface):
    line = "pretrain --objective joint --steps 6 --width 16 --layers 2 --batch-size 2 --device cpu"
    cli.run(f"{line} --out one")
    run_torchrun(f"{line} --out two")
    one, two = (torch.load(f"{run}/model.ckpt")["state_dict"] for run in ("one", "two"))
    torch.testing.assert_close(two, one, atol=2e-4, rtol=0)


def test_torchrun_ranks_share_a_cache(tiny_path, cli, loopback_interface):
    run_torchrun(f"cache --encoder {tiny_path} --layers 1 --train 20 --val 1 --test 1 --out cache")
    assert cli.json("inspect cache --verify")["faults"] == {}


@pytest.mark.parametrize("settings", [{}, {"objective": "joint", "prior": "wide", "batch_size": 1}])
def test_resumed_pretraining_equals_uninterrupted_pretraining(monkeypatch, settings):
    recipe = pretrain.PretrainingConfig(width=16, layers=2, steps=6, **settings)
    uninterrupted = pretrain.pretrain(recipe, Path("uninterrupted"))
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        pretrain.pretrain(recipe, Path("interrupted"), reporter=Interrupt())
    resumed = pretrain.pretrain(recipe, Path("interrupted"))
    assert load_encoder(resumed).info.weights == load_encoder(uninterrupted).info.weights


def test_online_code_length(tiny_cache):
    source = Stream.after(tiny_cache)
    sampler, seen = (
        BatchSampler(
            source, [], [], make_small_job(reuse=3, steps=60).recipe, DistributedContext()
        ),
        set(),
    )
    for step in range(60):
        assert sampler.is_first_use(step) == (sampler.get_batch_index(step) not in seen)
        seen.add(sampler.get_batch_index(step))
    # An untrained linear probe gives every pair the same probability.
    (run,) = train_probes(source, [make_small_job("linear", steps=1, balance_edges=True)])
    pairs = np.concatenate([off_diagonal(tiny_cache.table("train", i).adjacency) for i in range(8)])
    edge = 1 / (1 + np.exp(-PRIOR_LOGIT))
    expected = -np.log2(np.where(pairs, edge, 1 - edge)).mean()
    assert Result.read(run).code_length == pytest.approx(expected, rel=1e-4)


def test_probes_with_distinct_seeds_equal_separate_runs(tiny_cache):
    jobs = [make_small_job(seed=seed) for seed in range(9)]
    together = train_probes(tiny_cache, jobs)
    (alone,) = train_probes(tiny_cache, jobs[-1:], out="alone")
    torch.testing.assert_close(load_weights(together[-1]), load_weights(alone), atol=2e-4, rtol=0)


def test_seed_and_setting_variants_share_output_directory(tiny_cache):
    jobs = [
        make_small_job("linear"),
        make_small_job("linear", seed=1),
        make_small_job("linear", seed=1, target="skeleton"),
    ]
    runs = train_probes(tiny_cache, [*jobs, make_small_job("linear", 1)], out="runs", root="unused")
    assert [run.name[:20] for run in runs] == [
        "linear-layer02-seed0",
        "linear-layer02-seed1",
        "linear-layer02-seed1",
        "linear-layer01",
    ]
    assert [Result.read(run).target for run in runs[1:3]] == ["edges", "skeleton"]
    assert train_probes(tiny_cache, jobs[:1], root="root")[0].parent == Path("root")


def test_workers_use_no_shared_memory_and_few_file_descriptors(tiny_cache, monkeypatch):
    def raise_error(*_):
        raise AssertionError("a tensor was moved to shared memory")

    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", raise_error)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, limits[1]))
    try:
        jobs = [make_small_job("linear", layer, batch_size=32) for layer in range(4)]
        runs = train_probes(tiny_cache, jobs, workers=2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert [Result.read(run).steps for run in runs] == [6] * 4


@pytest.mark.parametrize(
    ("entry", "path"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_memory_guard_reads_cgroup_limits(tiny, monkeypatch, entry, path):
    Path("cgroup").write_text(f"{entry}\n")
    Path(path).parent.mkdir(parents=True)
    Path(path).write_text("2000000\n")
    monkeypatch.setattr("probekit.devices.PROCESS_CGROUPS", Path("cgroup"))
    monkeypatch.setattr("probekit.devices.CGROUP_ROOT", Path())
    with pytest.raises(ProbekitError, match=r"cpu has 2\.0 MB"):
        train_probes(Stream(tiny), [make_small_job("linear")], device="cpu")
