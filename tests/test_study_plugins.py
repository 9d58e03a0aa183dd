"""The example plug-ins in `study` and `evaluate`. No stored file causes an import."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from probekit import (
    BasePrior,
    ProbekitError,
    RealisticPrior,
    Result,
    Table,
    load_results,
    open_study,
)
from probekit.analysis.config import StudyConfig

ENCODER, PRIOR = "--encoder example:create_encoder", "--prior example:SkewPrior"


@pytest.fixture
def example_path(monkeypatch):
    monkeypatch.delitem(sys.modules, "example", raising=False)
    yield Path(shutil.copy(Path(__file__).parents[1] / "probes" / "plugins.py", "example.py"))
    sys.modules.pop("example", None)


def test_example_runs_through_study_layers(cli, example_path):
    line = f"study layers {ENCODER} --probes example:MLPProbe --preset quick --seeds 1 --out study"
    settings = "--set prior.row_count=60 --set steps=60 --set learning_rate=0.03 --set test=10"
    assert cli.json(f"{line} {PRIOR} {settings}")["left"] == 0
    del sys.modules["example"]
    cli.run("report study")
    results = load_results("study")
    assert "example" not in sys.modules
    assert results.design.budget.prior.settings["row_count"] == 60
    rows = results.select("layers", layer=1)
    assert set(rows["features"]) == {5} and rows["auroc"].mean() > 0.85

    assert "never imports code" in cli.expect_error(line)
    assert cli.json(f"{line} {PRIOR} --dry-run")["left"] == 0
    assert "row_count is 60, not 70" in cli.expect_error(f"{line} {PRIOR} --set prior.row_count=70")
    del sys.modules["example"]
    example_path.write_text(example_path.read_text().replace("0.6 *", "0.55 *"))
    assert "prior.code" in cli.expect_error(f"{line} {PRIOR}")


def test_study_layers_decodes_a_named_target(cli, example_path):
    line = f"study layers {ENCODER} {PRIOR} --probes example:MLPProbe,linear --preset quick"
    line += " --seeds 1 --layers 1 --set steps=200 --set learning_rate=0.03 --out study"
    assert cli.json(f"{line} --target example:skew --dry-run")["left"] > 0
    assert cli.json(f"{line} --target example:skew")["claims"] == []
    del sys.modules["example"]
    cli.run("report study")
    assert "example" not in sys.modules
    assert "R² of the target example:skew" in Path("study/report.html").read_text("utf-8")
    score = load_results("study").select("layers", probe="example:MLPProbe")["score"].mean()
    run_scores = [
        Result.read(run).test.overall.get_estimates()["r2"].mean
        for run in Path("study/runs").glob("cell-mlp-*MLPProbe*", case_sensitive=False)
    ]
    assert score > 0.5 and run_scores == [pytest.approx(score, abs=1e-3)]
    assert "--target" in cli.expect_error(line)
    assert cli.json(f"{line} --target example:skew --dry-run")["left"] == 0
    assert "another study" in cli.expect_error(f"{line} --target depth")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"study": "decoders"}, "only to the study layers"),
        ({"target": "skeleton"}, "graph target"),
        ({"probes": ["standard"]}, "one number per pair"),
    ],
)
def test_unsupported_use_of_a_target_is_refused(tiny, options, message):
    with pytest.raises(ProbekitError, match=message):
        open_study(**{"study": "layers", "encoder": tiny, "target": "depth"} | options)


def test_evaluate_scores_a_named_target(cli, example_path):
    plugins = f"{ENCODER} --probe example:MLPProbe"
    target = "--target example:skew"
    trained = cli.json(f"probe --stream {plugins} {PRIOR} {target} --layer 1 --steps 20 --out run")
    del sys.modules["example"]
    assert cli.json("evaluate run")["overall"] == trained["test"]["overall"]
    assert "example" not in sys.modules
    assert "--target" in cli.expect_error(f"evaluate run {plugins} {PRIOR}")
    scores = cli.json(f"evaluate run {plugins} {PRIOR} {target}")["overall"]["metrics"]
    expected = trained["test"]["overall"]["metrics"]["r2"]["mean"]
    assert scores["r2"]["mean"] == pytest.approx(expected, abs=0.01)
    cli.run("simulate --out table.csv")
    assert "only one" in cli.expect_error(f"evaluate run {PRIOR} --data table.csv")


BASELINE_SOURCE = """
import numpy as np

def fit(values, intervened, rng):
    correlations = np.corrcoef(values.T)
    return (np.abs(correlations + correlations.T) / 2) ** 2
"""


def test_plugin_baseline_runs_in_study_and_evaluate(cli, example_path, tiny_path):
    """Squaring keeps the ranking, so the plug-in has the AP of the baseline correlation."""
    example_path.write_text(BASELINE_SOURCE)
    cli.run("simulate --out table.csv")
    scores = [
        cli.json(f"evaluate {name} --data table.csv") for name in ("example:fit", "correlation")
    ]
    assert scores[0]["overall"]["ap"] == scores[1]["overall"]["ap"]
    assert "no run or baseline" in cli.expect_error("evaluate C:/runs/absent")

    line = f"study baselines --encoder {tiny_path} --preset quick --probes linear --out study"
    line += " --set steps=2 --set test=6"
    named_line = f"{line} --baselines example:fit --set baseline_tables.example:fit=4"
    assert cli.json(f"{named_line} --only runs")["left"] > 0
    del sys.modules["example"]
    cli.run(line)
    assert "example" not in sys.modules
    assert "never imports code" in StudyConfig.read(Path("study")).not_run["example:fit"]

    assert cli.json(named_line)["left"] == 0
    del sys.modules["example"]
    cli.run(line)
    plugin, correlation = (
        load_results("study").select("baselines", probe=name)["ap"]
        for name in ("example:fit", "correlation")
    )
    np.testing.assert_array_equal(plugin, correlation[:4])
    assert "example" not in sys.modules and "example:fit" in Path("study/report.html").read_text(
        "utf-8"
    )
    example_path.write_text(BASELINE_SOURCE.replace("** 2", "** 2.5"))
    assert "differs" in cli.expect_error(named_line)


class GraphlessPrior(BasePrior):
    def sample(self, rng):
        return Table(rng.normal(size=(20, 3)), np.zeros((20, 3), dtype=bool))


def test_graph_study_refuses_a_prior_without_graphs(tiny):
    with pytest.raises(ProbekitError, match="without `adjacency`"):
        open_study("layers", tiny, prior=GraphlessPrior())


def test_realistic_prior_is_stored_by_its_settings_and_gives_complete_tables(tiny, tmp_path):
    prior = RealisticPrior(max_variables=6, max_rows=80, missing_share=1)
    study = open_study("layers", tiny, prior=prior)
    study.design.write(tmp_path)
    assert StudyConfig.read(tmp_path).budget.prior == prior
    assert any(np.isnan(prior.table("test", index).values).any() for index in range(10))
    assert all(np.isfinite(table.values).all() for table in study.make_tables("mixed", range(10)))
