import io
import re
import shlex
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

from probekit import Prior, open_cache
from probekit.cli.app import app, main
from probekit.cli.options import parse_shard
from probekit.devices import select_device

COMMANDS = ["demo", "cache", "probe", "evaluate", "inspect", "simulate", "pretrain"]
COMMANDS += ["study", "report", "degrade", "setup-avici", "discover", "intervene"]
COMMANDS += ["train-discovery", "sae"]
SPLIT_OPTIONS = "--train 8 --val 2 --test 2"


@pytest.fixture
def cache_directory(tiny_cache):
    return shutil.copytree(tiny_cache.directory, "activations/tiny")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_example_parses(cli, command):
    """The example parses: the command has its options, and their values have the right types."""
    text = " ".join(cli.run(f"{command} --help").out.split())
    example = re.search(rf"Example: probekit {command}(.*?) (Arguments|Options):", text)[1]
    get_command(app).commands[command].make_context(command, shlex.split(example))


def test_version_is_that_of_the_distribution(cli):
    assert cli.run("--version").out == f"probekit {metadata.version('tabpfn-probekit')}\n"


def test_help_and_inspect_import_no_torch(cache_directory):
    for arguments in ["--help"], ["inspect", cache_directory]:
        line = [sys.executable, "-X", "importtime", "-m", "probekit", *arguments]
        imports = subprocess.run(line, capture_output=True, text=True, check=True).stderr
        assert " pydantic" in imports and " torch" not in imports


def test_name_outside_the_output_encoding_is_escaped(monkeypatch):
    cause, noise = np.random.default_rng(0).uniform(size=(2, 100))
    pd.DataFrame({"温度": cause, "Größe": cause + noise}).to_csv("table.csv", index=False)
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["discover", "table.csv"])
    output.seek(0)
    assert {"\\u6e29\\u5ea6", "Größe"} <= set(output.read().split())


def test_cache_probe_evaluate_pipeline(cli, tiny_path, monkeypatch):
    monkeypatch.setenv("PROBEKIT_ENCODER", str(tiny_path))
    assert "12 tables to do, about" in cli.run(f"cache --layers 0-3 {SPLIT_OPTIONS}").err
    run = cli.json("probe --layer 2 --probe standard --steps 2")
    assert (run["encoder"], run["cached_tables"], run["live_tables"]) == ("tiny.ckpt", 8, 8)
    assert cli.json(f"evaluate {run['folder']}")["overall"] == run["test"]["overall"]
    assert "standard on layer 2 of tiny.ckpt" in cli.run(f"inspect {run['folder']}").out

    edges = cli.json("simulate --variables 6 --graph erdos_renyi --out t.csv")["edges"]
    line = f"evaluate {run['folder']} --data t.csv --truth t.edges.csv --out scores.csv"
    scores = cli.json(line)["overall"]
    (row,) = pd.read_csv("scores.csv").itertuples()
    assert (row.edges, row.auroc) == (edges, pytest.approx(scores["auroc"]["mean"]))
    assert "scores.csv exists" in cli.expect_error(line)


def test_cache_passes_reader_options(cli):
    frame = pd.DataFrame({450: ["1.250", "850", "2.125"], 520: ["3", "4", "6"]})
    with pd.ExcelWriter("t.xlsx") as writer:
        frame[::-1].to_excel(writer, sheet_name="first", index=False)
        frame.to_excel(writer, sheet_name="second", index=False)
    line = "cache --encoder raw:8 --data t.xlsx"
    assert "--sheet" in cli.expect_error(line)
    directory = cli.json(f"{line} --sheet second --header-row 1 --decimal comma")["folder"]
    table = open_cache(directory).table("test", 0)
    assert (table.names, table.values[:, 0].tolist()) == (("450", "520"), [1250, 850, 2125])
    assert "--header-row describes --data" in cli.expect_error("cache --header-row 0")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [("steps", "'steps' in --option; expected NAME=VALUE"), ("layer=3", "Use --layer")],
)
def test_invalid_option_assignment_is_rejected(cli, assignment, message):
    assert message in cli.expect_error(f"probe --option {assignment}")


def test_probe_trains_on_user_dataset(cli, tiny_path):
    for seed in range(10):
        cli.run(f"simulate --variables 4 --rows 20 --seed {seed} --out tables/{seed}.csv")
    cache = open_cache(cli.json(f"cache --encoder {tiny_path} --data tables")["folder"])
    origins = [e.table.origin for split in ("train", "val", "test") for e in cache.split(split)]
    assert sorted(origins) == [f"{seed}.csv" for seed in range(10)]
    run = cli.json("probe --layer 1 --probe linear --steps 2")
    assert (run["cached_tables"], run["live_tables"]) == (7, 0)


def test_custom_probe_requires_explicit_import(cli, cache_directory):
    shutil.copy(Path(__file__).parents[1] / "probes" / "example.py", "custom.py")
    cli.run("probe --layer 1 --probe custom:MomentProbe --steps 2 --out run")
    cli.run("simulate")
    del sys.modules["custom"]
    assert "--probe custom:MomentProbe" in cli.expect_error("evaluate run --data table.csv")
    assert "custom" not in sys.modules
    assert (
        cli.json("evaluate run --data table.csv --probe custom:MomentProbe")["overall"]["tables"]
        == 1
    )


def test_probe_prompts_for_ambiguous_cache(cli, cache_directory, monkeypatch):
    cli.run(f"cache --encoder raw:8 --layers 1 {SPLIT_OPTIONS}")
    line = "probe --layer 1 --probe linear --steps 1"
    assert "several caches" in cli.expect_error(line)
    assert cli.json(f"{line} --encoder raw:8")["encoder"] == "raw:8"
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda: "2")
    assert cli.json(line)["encoder"] == "tiny.ckpt"


def test_paper_preset_configures_stream_and_job(cli, monkeypatch):
    monkeypatch.setattr(
        "probekit.training.jobs.train_probes", lambda *arguments, **_: sys.exit(arguments)
    )
    with pytest.raises(SystemExit) as exit_info:
        from probekit.cli.probe import probe

        probe(preset="paper", encoder="raw:8")
    source, (job,) = exit_info.value.code
    assert (source.directory, source.prior.block, source.counts.test) == (None, 32, 500)
    assert (job.layer, job.options.attention, job.options.depth) == (4, "cross", "layer")
    assert (job.recipe.steps, job.recipe.optimiser, job.recipe.reuse) == (100_000, "adamw", 1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cache --encoder mini --layers 13", "mini has layers 0-12"),
        ("cache --encoder activations/tiny/manifest.json", "not a TabPFN checkpoint"),
        ("cache --encoder absent", "no encoder or file 'absent'"),
        ("cache --encoder raw --train -1", "train: Input should be greater"),
        ("cache --encoder raw --train 9999999", "the disk of"),
        ("cache --encoder raw --shard 4/4", "I from 0 to N-1"),
        ("cache --encoder raw --device tpu", "no device tpu"),
        ("cache --encoder raw --out activations/tiny", "holds another cache"),
        ("probe --layer 4", "has no layer 4"),
        ("probe --layer 1 --probe best", "no probe 'best'"),
        ("probe --layer 1 --probe absent:Probe", "Cannot load the probe"),
        ("probe --layer 1 --encoder mini", "no cache from mini"),
        ("probe --layer 1 --encoder mini --cache activations/tiny", "from another encoder"),
        ("probe --layer 1 --stream --cache-only", "--stream uses no cache"),
        ("probe --layer 1 --steps 0", "steps: Input should be greater"),
        ("evaluate activations", "is not a run"),
        ("evaluate best", "no run or baseline 'best'"),
        ("evaluate gies --resamples 0", "resamples: Input should be greater"),
        ("study best --encoder mini", "no study 'best'"),
        ("study all --encoder raw", "is a control"),
        ("study all --encoder mini --layers 13", "mini has layers 0-12"),
        ("study all --encoder mini --out activations/tiny", "is not a study"),
        ("study all --encoder mini --shard 2/2", "I from 0 to N-1"),
        ("study emergence --encoder mini", "--pretraining"),
        ("evaluate attention --encoder mini --head 2", "no head 2"),
        ("discover absent.csv", "no file absent.csv"),
        ("discover t.csv --out graph.docx", ".graphml"),
        ("discover t.csv --threshold 2", "up to 1"),
        ("report activations", "is not a study"),
        ("inspect activations", "Choose one of activations/tiny"),
        ("simulate --noise pink", "gaussian, laplace, cauchy"),
        ("simulate --rows 100000000", "Give 2 to 10,000 rows"),
        ("pretrain --width 30 --heads 4", "multiple of --heads"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_no_files(cli, cache_directory, line, message):
    (error_line,) = cli.expect_error(line).splitlines()
    assert message in error_line
    assert [str(path) for path in Path().glob("*/*")] == ["activations/tiny"]


def test_torchrun_rank_selects_shard_and_device(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    parts = []
    for rank in 0, 1:
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        parts += [parse_shard(f"{index}/3") for index in range(3)]
        assert parse_shard(None) == (rank, 2)
        assert select_device("cuda").index == rank
    assert sorted(parts) == [(index, 6) for index in range(6)]


def test_missing_layer_error_names_option(cli):
    cli.run(f"cache --encoder raw:8 --layers 0-1 {SPLIT_OPTIONS}")
    assert "layers 6 to add" in cli.expect_error("probe --layer 6")


def test_demo_outputs_curves_and_graphs(cli, monkeypatch):
    prior = Prior(train_variables=[5], train_rows=20, test_variables=[7], test_rows=20)
    monkeypatch.setattr("probekit.analysis.demo._PRIOR", prior)
    result = cli.json("demo --steps 2")
    assert len(result["ap_by_layer"]) == 13 and 0 < result["control_ap"] < 1
    assert result["control"].startswith(("untrained", "random", "raw"))
    assert len(result["probabilities"]) == len(result["true_graph"]) == 7
    is_wrong = (np.array(result["probabilities"]) >= result["threshold"]) != result["true_graph"]
    assert is_wrong.sum() < np.sum(result["true_graph"])  # fewer errors than an empty graph
    assert Path(result["figure"]).read_bytes().startswith(b"\x89PNG")
