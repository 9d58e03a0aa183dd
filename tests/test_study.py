"""Studies from end to end: the grid, resuming, portability, the report and the notebooks."""

import ast
import gzip
import json
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from matplotlib.figure import Figure

from probekit import Prior, ProbekitError, load_encoder, load_results, open_study, run_study
from probekit.analysis import cost, report, runner, studies
from probekit.analysis.claims import make_claims_table
from probekit.analysis.config import CONTROLS
from probekit.analysis.curves import plot_learning_curves
from probekit.analysis.definition import load_definitions
from probekit.analysis.presets import BUDGETS
from probekit.analysis.studies.baselines import select_methods
from probekit.models.registry import MINI, open_network
from probekit.training import degrade
from probekit.training.degrade import STOPPING_TASKS, EvaluationTasks
from probekit.training.pretrain import PretrainingConfig, pretrain
from probekit.training.runs import RunConfig

ANALYSIS = Path(__file__).parents[1] / "analysis"
TINY = BUDGETS["quick"].model_copy(
    update={
        "settings": {"steps": 2, "tokens": 2, "validations": 2, "batch_size": 2, "depth": 1},
        "prior": Prior(train_variables=[4], train_rows=16, test_variables=[4, 5], test_rows=40),
        "val": 2,
        "test": 4,
        "observational": 2,
        "kept": (50,),
        "resamples": 1,
        "role_tasks": 3,
        "baseline_tables": {"gies": 1},
    }
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    path = shutil.copy(MINI, tmp_path_factory.mktemp("encoder") / "<b>short.ckpt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(degrade, "_SHAPES", 2)
        yield load_encoder(path, precision="float32")


@pytest.fixture
def forbid_work(monkeypatch):
    """Fail on any training, and skip the report, which other tests cover."""

    def fail(*_, **__):
        pytest.fail("A finished run was trained again.")

    monkeypatch.setattr(runner, "train_probes", fail)
    monkeypatch.setattr(runner, "write_report", lambda directory: directory / "report.html")


@pytest.fixture(scope="module")
def study(trained, tmp_path_factory):
    """Each study of graphs. Two shards train the runs, and a copy without weights does the rest."""
    pretraining = tmp_path_factory.mktemp("pretraining")
    pretrain(PretrainingConfig(width=16, layers=2, steps=2), pretraining)
    encoders = [trained, load_encoder(pretraining / "model.ckpt", precision="float32")]
    source, directory = (tmp_path_factory.mktemp(name) for name in ("source", "study"))
    options = {"layers": [1], "layer": 2, "seeds": 2, "tasks": 2, "pretraining": pretraining}
    names = ["all", "tied-depth", "labels"]
    remaining_counts = [
        run_study(
            open_study(names, encoders, preset=TINY, out=source, baselines=["gies"], **options),
            shard=(index, 2),
            only=["runs"],
        ).left
        for index in range(2)
    ]
    assert remaining_counts[0] > remaining_counts[1] > 0
    assert not (source / "baselines").exists()
    weights = shutil.ignore_patterns("*.safetensors", "*.ckpt")
    shutil.copytree(source, directory, ignore=weights, dirs_exist_ok=True)
    shutil.rmtree(pretraining)
    assert run_study(open_study("all", trained, out=directory)).report == directory / "report.html"
    assert not list(directory.rglob("*.safetensors")) + list(directory.rglob("*.ckpt"))
    return directory


def test_results_cover_the_grid(study):
    results = load_results(study)
    expected = [name for name, definition in load_definitions().items() if not definition.uses_data]
    assert list(results.design.studies) == expected
    key = ["study", "weights", "label", "layer", "probe", "depth", "target", "seed", "rows"]
    assert not results.frame.duplicated([*key, "table"]).any()
    for name, specs in results.design.grid.items():
        rows = results.frame[(results.frame["study"] == name) & results.frame["weights"].notna()]
        assert len(rows) == len(specs) * 2 * (TINY.test + TINY.observational)
        assert not specs or set(CONTROLS) <= set(rows["weights"])
    assert results.select("labels", label=None)["label"].nunique() == 3
    assert set(results.select("decoders", probe="standard")["depth"]) == {1, 2}
    assert results.select("baselines", seed=0)["seconds"].gt(0).all()
    accuracy = results.select("encoders", weights=None).groupby("weights")["accuracy"].mean()
    assert accuracy["pretrained"] > accuracy["worse-50"]
    assert set(results.select("emergence", weights=None)["weights"]) >= {"step-0", "step-2"}
    assert results.select("targets", target=None)["target"].nunique() == 4
    assert set(results.measurements["study"]) == {"interventions", "lens", "attention"}
    assert len(results.curves) == 2 * sum(map(len, results.design.group_runs().values()))


def test_each_seed_has_its_own_random_weights_and_erasers(study):
    encoders = [RunConfig.read(path).provenance.encoder for path in study.glob("runs/random*")]
    assert len({info.weights for info in encoders}) == 2
    results = load_results(study)
    assert (
        results.select("layers", weights="random").groupby("encoder")["seed"].nunique().max() == 1
    )
    erased = results.measured("interventions", measure="erased", condition="roles")
    assert erased.groupby("seed")["value"].sum().nunique() == 2


def test_methods_in_a_figure_share_their_tables(study):
    results = load_results(study)
    assert results.select("baselines").groupby("probe")["table"].nunique().to_dict() == {
        "standard": 4,
        "linear": 4,
        "correlation": 4,
        "gies": 1,
    }
    every_method, fast_methods = (select_methods(results, min_fraction=f) for f in (0, 0.5))
    assert set(every_method["table"]) == {0} and "gies" in set(every_method["method"])
    assert set(fast_methods.groupby("method")["table"].nunique()) == {4}
    assert "standard on untrained" in set(fast_methods["method"])


def test_comparison_has_each_encoder_and_its_untrained_control(study):
    results = load_results(study)
    names = results.select("comparison", weights=None).groupby("weights")["encoder"].first()
    assert names["pretrained-2"] == "model.ckpt" and names["untrained-2"] == "untrained:model.ckpt"
    assert results.design.encoder_title == "<b>short.ckpt, model.ckpt"


def test_report_is_self_contained_escaped_and_has_no_verdict_on_short_runs(study):
    page = (study / "report.html").read_text(encoding="utf-8")
    definitions = [each for each in load_definitions().values() if not each.uses_data]
    figure_count = 1 + sum(len(definition.figures) for definition in definitions)
    assert page.count('src="data:image/png') == page.count("src=") == figure_count
    assert len(list(study.glob("figures/*.pdf"))) == figure_count
    assert "&lt;b&gt;short.ckpt" in page and "<b>short" not in page
    assert make_claims_table(load_results(study))["verdict"].str.startswith("no verdict").all()


def test_learning_curves_name_their_target_and_omit_closed_form_studies():
    figure = plot_learning_curves(load_results(ANALYSIS / "small"))
    assert "linear, target: shuffled" in [axes.get_title() for axes in figure.axes]
    assert plot_learning_curves(load_results(ANALYSIS / "small-residual")) is None


@pytest.mark.parametrize("removed", [(), ("runs", "baselines", "measurements", "encoders")])
def test_finished_study_repeats_nothing(study, trained, forbid_work, removed):
    directory = shutil.copytree(study, Path("moved"), ignore=shutil.ignore_patterns(*removed))
    assert run_study(open_study("decoders", trained, preset="quick", out=directory)).left == 0
    for name in "results.csv", "measurements.csv", "curves.csv":
        assert (directory / name).read_bytes() == (study / name).read_bytes()


def test_published_study_of_format_1_continues_without_training(forbid_work):
    directory = shutil.copytree(ANALYSIS / "mini", Path("mini"))
    assert json.loads((directory / "study.json").read_bytes())["format_version"] == 1
    opened = open_study("all", load_encoder("mini"), preset="cpu", out=directory, seeds=3)
    assert run_study(opened, only=["runs"]).left == 0
    for name in "results.csv", "measurements.csv":
        with gzip.open(directory / f"{name}.gz") as file:
            expected = pd.read_csv(file, low_memory=False)
        actual = pd.read_csv(directory / name, low_memory=False)[expected.columns]
        frames = (f.sort_values(list(expected), ignore_index=True) for f in (actual, expected))
        pd.testing.assert_frame_equal(*frames)


def test_lost_degraded_checkpoint_is_not_replaced_by_other_weights(study, trained):
    directory = shutil.copytree(study, Path("moved"))
    shutil.copy(MINI, directory / "encoders" / f"{trained.info.slug}-worse-50.ckpt")
    with pytest.raises(ProbekitError, match="Restore that checkpoint"):
        open_study("encoders", trained, out=directory).encoders.prepare_encoder("worse-50")


def test_missing_baseline_is_omitted_unless_requested(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("PROBEKIT_AVICI_HOME", str(tmp_path / "absent"))
    with pytest.raises(ProbekitError, match="setup-avici"):
        run_study(open_study("baselines", tiny, preset=TINY, baselines=["avici"], out="study"))
    run_study(open_study("baselines", tiny, preset=TINY, baselines=["avici"], out="study"), only=[])
    monkeypatch.setattr(runner, "_run_baselines", lambda *_: None)
    run_study(opened := open_study("baselines", tiny, out="study"), only=["baselines"])
    assert list(opened.design.not_run) == ["avici"]
    assert opened.design.available_baselines == ["correlation"]


def test_settings_probes_and_baselines_from_the_command_line(cli, tiny_path, monkeypatch):
    settings = "steps=1 batch_size=1 val=1 test=2 observational=2 prior.train_rows=16"
    options = " ".join(f"--set {setting}" for setting in settings.split())
    line = f"study baselines --encoder {tiny_path} --probes linear --baselines chance"
    monkeypatch.setattr(report, "_save_figures", lambda *_: {})
    cli.json(f"{line} --preset quick --layer 1 --seeds 1 {options} --out study")
    results = load_results("study")
    assert set(results.frame["probe"]) == {"linear", "chance", "correlation"}
    runs = [RunConfig.read(path) for path in Path("study/runs").iterdir()]
    assert {(run.job.recipe.steps, run.provenance.prior.train_rows) for run in runs} == {(1, 16)}


def test_documented_study_file_adds_a_study(tiny, monkeypatch):
    page = (ANALYSIS.parent / "docs" / "studies.md").read_text(encoding="utf-8")
    Path("last_layer.py").write_text(page.rpartition("```python\n")[2].partition("```")[0])
    monkeypatch.setattr(studies, "__path__", [*studies.__path__, str(Path.cwd())])
    load_definitions.cache_clear()
    try:
        opened = open_study("last-layer", tiny, preset=TINY, seeds=1, probes=["linear"])
        page = run_study(opened).report.read_text(encoding="utf-8")
    finally:
        load_definitions.cache_clear()
    assert "AP on the last layer." in page and "<td>untrained</td>" in page


def test_dry_run_scales_the_timed_steps_and_writes_nothing(cli, tiny_path, monkeypatch):
    """A fake clock advances by 2 s per step of a probe, and by 3 s per step of the encoder."""
    clock = [0.0]

    def train_probes(source, jobs, **_):
        is_raw = source.provenance.encoder.name.startswith("raw")
        clock[0] += 7 + jobs[0].recipe.steps * (2 if is_raw else 5)

    monkeypatch.setattr(cost, "train_probes", train_probes)
    monkeypatch.setattr(cost, "perf_counter", lambda: clock[0])
    line = f"study baselines --encoder {tiny_path} --layer 3 --seeds 1 --set steps=100"
    output = cli.json(f"{line} --set reuse=2 --dry-run")
    assert output["left"] == sum(sum(part["probes"].values()) for part in output["grid"]) == 8
    assert output["seconds"] == pytest.approx(8 * 100 * 2 + 3 * 100 * 3 / 2)
    assert not list(Path().iterdir())


def test_degrade_stops_just_below_the_level(cli, trained):
    output = cli.json(f"degrade --encoder {trained.info.spec} --out worse.ckpt")
    tasks = EvaluationTasks(STOPPING_TASKS)
    level = (output["before"] + tasks.majority_accuracy()) / 2
    assert level - 0.02 < tasks.accuracy(open_network("worse.ckpt")) <= level
    assert "expected a value between chance accuracy" in cli.expect_error(
        f"degrade --encoder {trained.info.spec} --accuracy 0.99 --out other.ckpt"
    )


@pytest.mark.parametrize("path", sorted(ANALYSIS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_shows_a_figure(path, study, monkeypatch):
    if path.stem.partition("-")[2] in ("tour", *load_results(study).design.studies):
        monkeypatch.setenv("PROBEKIT_STUDY", str(study))
    else:  # it reads its published directory
        monkeypatch.chdir(ANALYSIS)
    monkeypatch.setenv("PROBEKIT_STEPS", "2")
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert any(cell.outputs for cell in cells)
    namespace, values = {}, []
    for cell in cells:
        *statements, last = ast.parse(cell.source.removeprefix("%matplotlib inline")).body
        exec(ast.unparse(statements), namespace)
        values.append(eval(ast.unparse(last), namespace))
    assert any(isinstance(value, Figure) for value in values)
