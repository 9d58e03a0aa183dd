"""How a request and a stored study.json determine the runs. Nothing is trained here."""

import dataclasses
import shutil
from collections import Counter
from pathlib import Path

import pytest

from probekit import Prior, ProbekitError, load_encoder, open_study, run_study
from probekit.analysis.config import StudyConfig
from probekit.analysis.definition import load_definitions
from probekit.analysis.presets import BUDGETS
from probekit.analysis.runner import assign_passes
from probekit.training.runs import RunConfig

STORED = Path(__file__).with_name("stored")


def list_jobs(design):
    return [design.make_job(*run) for runs in design.group_runs().values() for run in runs]


def store_study(*arguments, **options):
    design = open_study(*arguments, out="study", **options).design
    design.write(Path("study"))
    return design


@pytest.fixture
def forbid_presets(monkeypatch):
    return lambda: monkeypatch.setattr("probekit.analysis.presets.make_job", None)


def test_settings_reach_every_job(tiny):
    settings = {"depth": 2, "steps": 7, "learning_rate": 0.5, "prior.train_rows": 33, "test": 9}
    design = open_study(["layers", "encoders", "baselines"], tiny, settings=settings).design
    jobs = list_jobs(design)
    assert {job.options.depth for job in jobs if job.probe == "standard"} == {2}
    assert {(job.recipe.steps, job.recipe.learning_rate) for job in jobs} == {(7, 0.5)}
    assert (design.budget.prior.train_rows, design.budget.test) == (33, 9)


def test_depth_in_a_preset_is_used(tiny):
    preset = BUDGETS["quick"].model_copy(update={"settings": {"depth": "layer"}})
    jobs = list_jobs(open_study("layers", tiny, preset=preset, probes=["standard"]).design)
    assert {(job.layer, job.options.depth) for job in jobs} == {(0, 4), (1, 1), (2, 2), (3, 3)}


class CustomPrior(Prior):
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"stepz": 3}}, "no setting 'stepz'"),
        ({"settings": {"seed": 3}}, "no setting 'seed'"),
        ({"settings": {"steps": 0}}, "steps"),
        ({"settings": {"prior.rows": 3}}, "rows"),
        ({"settings": {"baseline_tables.pc": 3}}, "no baseline 'pc'"),
        ({"prior": "narrow"}, "no prior 'narrow'"),
        ({"prior": CustomPrior(), "settings": {"prior.rows": 3}}, "rows"),
        ({"probes": ["best"]}, "best"),
        ({"baselines": ["gies"]}, "applies to the study baselines"),
        ({"seeds": 0}, "seeds"),
    ],
)
def test_invalid_request_is_refused(tiny, options, message):
    with pytest.raises(ProbekitError, match=message):
        open_study("layers", tiny, **options)


@pytest.mark.parametrize("options", [{"preset": "cpu"}, {"settings": {"steps": 9}}, {"layer": 1}])
def test_conflicting_request_is_refused(tiny, options):
    store_study("layers", tiny, preset="quick")
    with pytest.raises(ProbekitError, match="holds another study"):
        open_study("layers", tiny, out="study", **options)


def test_conflicting_study_created_after_opening_is_refused(tiny):
    opened = open_study("layers", tiny, preset="cpu", out="study")
    store_study("layers", tiny, preset="quick")
    with pytest.raises(ProbekitError, match="holds another study"):
        run_study(opened)


def test_baseline_limits_may_change_until_they_are_used(tiny):
    store_study("baselines", tiny)
    settings = {"resamples": 2, "baseline_tables.gies": 5}
    budget = open_study("baselines", tiny, out="study", settings=settings).design.budget
    assert (budget.resamples, budget.get_table_count("gies")) == (2, 5)
    Path("study/baselines").mkdir()
    with pytest.raises(ProbekitError, match="resamples is 4, not 2"):
        open_study("baselines", tiny, out="study", settings=settings)


def test_stored_study_ignores_later_presets_and_grids(tiny, monkeypatch, forbid_presets):
    options = {"preset": "quick", "settings": {"steps": 5}}
    stored = store_study("all", tiny, **options)
    forbid_presets()
    monkeypatch.setitem(BUDGETS, "quick", BUDGETS["quick"].model_copy(update={"test": 1}))
    definitions = load_definitions()
    labels = dataclasses.replace(definitions["labels"], is_optional=False)
    monkeypatch.setitem(definitions, "labels", labels)
    monkeypatch.setitem(definitions, "layers", labels)
    assert open_study("all", tiny, out="study", **options).design == stored


def test_added_layers_seeds_and_probes_extend_the_stored_grid(tiny):
    stored = store_study("layers", tiny, layers=[0], seeds=1, probes=["linear"])
    design = open_study("layers", tiny, out="study", layers=[2], seeds=2).design
    assert set(design.grid["layers"]) - set(stored.grid["layers"]) == {
        design.make_spec("linear", 2, weights=weights) for weights in ("pretrained", "random")
    }
    assert set(list_jobs(stored)) < set(list_jobs(design))
    design = open_study("layers", tiny, out="study", probes=["evolving"]).design
    assert design.get_probes("layers") == ["linear", "evolving"]


def test_format_1_yields_the_stored_jobs_without_the_current_presets(forbid_presets):
    forbid_presets()
    directory = shutil.copytree(STORED / "study", Path("study"))
    encoder = load_encoder(STORED / "encoder.ckpt", precision="float32")
    design = open_study("layers", encoder, preset="quick", out=directory).design
    expected = [RunConfig.read(path).job for path in directory.glob("runs/*")]
    assert Counter(list_jobs(design)) == Counter(expected)
    assert design.get_encoder_key("random", 1) == "random"
    design.write(directory)
    assert StudyConfig.read(directory) == design


def test_stored_probe_name_is_not_imported(tiny):
    store_study("layers", tiny, probes=["linear"])
    path = Path("study/study.json")
    path.write_text(path.read_text().replace('"probe": "linear"', '"probe": "absent:Probe"'))
    with pytest.raises(ProbekitError, match="never imports code"):
        open_study("layers", tiny, out="study")


def test_default_grid_is_lean_and_shards_are_balanced():
    names = ["layers", "encoders", "decoders", "baselines"]
    design = open_study(names, load_encoder("mini", precision="float32"), layer=6).design
    assert sum(job.probe != "linear" for job in list_jobs(design)) <= 40 * design.seeds
    groups = design.group_runs()
    largest, *others = assign_passes(groups, 3)
    assert largest == [("pretrained", "constant")]
    assert sorted(largest + others[0] + others[1]) == sorted(groups)
    sizes = [sum(len(groups[key]) for key in keys) for keys in others]
    assert max(sizes) < 1.3 * min(sizes)


def test_wide_prior_raises_the_variable_limit_and_skips_tables_without_observational_rows(tiny):
    study = open_study("layers", tiny, prior="wide", settings={"observational": 100})
    assert {job.options.max_variables for job in list_jobs(study.design)} == {50}
    indices = study.table_indices["observational"]
    assert len(indices) < 100
    assert min(table.shape[0] for table in study.make_tables("observational", indices)) >= 2
