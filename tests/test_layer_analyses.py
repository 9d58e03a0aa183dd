"""CKA, probe transfer, the tuned lens and layer edits on planted circuits, and their studies."""

import numpy as np
import pandas as pd
import pytest
import torch
from planted_models import create_encoder, wrap_circuit

from probekit import (
    PatchingTask,
    Prior,
    ProbekitError,
    load_model,
    load_results,
    open_study,
    run_study,
)
from probekit.analysis import runner
from probekit.analysis.layer_edits import (
    FROZEN,
    REPEAT,
    SELF_REPAIR,
    SKIP,
    SWAP,
    measure_layer_edits,
)
from probekit.analysis.presets import BUDGETS
from probekit.analysis.similarity import compute_cka, measure_cka, measure_transfer
from probekit.analysis.tasks import LabeledTable, draw_task
from probekit.analysis.tuned_lens import TunedLens
from probekit.progress import Reporter

TINY = BUDGETS["quick"].apply_settings(
    {"steps": 2, "tokens": 2, "validations": 1, "batch_size": 2, "depth": 1}
    | {"val": 2, "test": 2, "observational": 2, "role_tasks": 2}
)
PRIOR = Prior(train_variables=[4], train_rows=16, test_variables=[4], test_rows=24)
# Each block moves the value to another channel. The head reads channel 2.
RELAY = {(0, 0): -1, (0, 1): 1}, {}, {(1, 1): -1, (1, 2): 3}


def make_example(model, seed=0, column_count=1):
    train, test = np.random.default_rng(seed).normal(size=(2, 200, column_count))
    task = model.task(train, train[:, 0] > 0, test)
    return PatchingTask(task, test[:, 0] > 0, task)


def pivot_rows(rows, columns):
    return pd.DataFrame(rows).pivot_table("value", "layer", columns)


def test_cka_ignores_rotation_and_is_zero_for_wide_independent_features():
    first, second = torch.randn(2, 100, 500, generator=torch.Generator().manual_seed(0)).double()
    rotation = torch.linalg.qr(second.T).Q @ torch.linalg.qr(first.T).Q.T  # of first's row space
    actual = compute_cka([first], [3 * first @ rotation.T + 1, second, torch.ones_like(first)])[0]
    assert actual[0] == pytest.approx(1) and abs(actual[1]) < 0.05 and actual[2].isnan()


def test_probes_transfer_only_between_layers_with_the_same_code():
    model = load_model(wrap_circuit(*RELAY))
    example = make_example(model)
    trace = model.run(example.task)
    np.testing.assert_allclose(pivot_rows(measure_cka(trace, trace), "source"), np.ones((4, 4)))
    accuracy = pivot_rows(measure_transfer(trace, example.y_test), "source").to_numpy()
    channels = np.array([0, 1, 1, 2])
    assert np.array_equal(accuracy > 0.9, channels[:, None] == channels)
    assert accuracy[channels[:, None] != channels].max() < 0.6


def test_tuned_lens_reads_the_channel_that_the_logit_lens_misses():
    model = load_model(wrap_circuit(*RELAY))
    lens = TunedLens(model, [make_example(model, seed).task for seed in range(1, 21)])
    example = make_example(model)
    trace = model.run(example.task)
    assert trace.loss(example.y_test) < 0.2
    for layer in range(3):
        assert trace.loss(example.y_test, layer) == pytest.approx(np.log(2))
        tuned = trace.compute_loss(lens.compute_logits(trace, layer), example.y_test).item()
        assert tuned == pytest.approx(trace.loss(example.y_test), abs=0.01)


def test_layer_edits_find_a_chain_a_backup_and_an_idle_block():
    """Block 1 writes channel 1. Block 2 copies it to the head, and block 3 does so if 2 has not."""
    model = load_model(wrap_circuit({(0, 1): 3}, {(1, 2): 1}, {(1, 2): 1, (2, 2): -1}, {}))
    added = pivot_rows(measure_layer_edits(model, make_example(model)), "measure")
    assert (added[SKIP] > 0.4).tolist() == [True, False, False, False]
    assert (added[FROZEN] > 0.4).tolist() == [False, True, False, False]
    assert added[SELF_REPAIR][1] < -0.4 and added[SELF_REPAIR][2] > 0.4
    assert added[REPEAT][1] < -0.03 and added[SWAP][2] < -0.03  # both double the logit
    assert added.loc[4].abs().max() < 1e-6 and np.isnan(added[SWAP][4])


def test_study_reports_what_it_skips_before_it_trains(monkeypatch):
    monkeypatch.setattr(runner, "write_report", lambda directory: directory / "report.html")
    notes, reporter, encoder = [], Reporter(), create_encoder()
    reporter.note = notes.append
    options = {"preset": TINY, "prior": PRIOR, "seeds": 1, "reporter": reporter}
    study = open_study(["all", "similarity"], encoder, **options)
    assert study.design.studies == ("layers", "encoders", "decoders", "baselines", "targets")
    assert (study.design.layer, study.design.layers) == (2, (0, 1, 2))
    assert len(notes) == 7 and "Skipping the study lens: Transformer has no predictions." in notes
    assert "no-decoder" not in study.design.get_probes("decoders")
    with pytest.raises(ProbekitError, match="lens cannot run"):
        open_study("lens", encoder, **options)

    status = run_study(open_study(["layers", "encoders"], encoder, probes=["linear"], **options))
    results = load_results(status.folder)
    weights = set(results.select("encoders", weights=None)["weights"])
    assert weights == {"pretrained", "untrained", "random", "raw"}
    assert "graph probes on layers 3" in results.design.skipped


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(size=60), "color": rng.choice(["red", "blue"], 60)})
    table["kind"] = np.where(table["size"] > 0, "up", "down")
    table.loc[3, "size"] = table.loc[4, "color"] = table.loc[5, "kind"] = None
    return table


def test_tasks_from_a_file_equal_those_from_its_frame(tiny, frame):
    frame.to_csv("data.csv", index=False)
    model = load_model(tiny)
    actual, expected = (
        draw_task(model, LabeledTable.read(d, "kind"), 0) for d in ("data.csv", frame)
    )
    torch.testing.assert_close(actual.task.features, expected.task.features, equal_nan=True)
    assert len(actual.task.features) == 59 and actual.task.features.isnan().sum() == 2
    binned = draw_task(model, LabeledTable.read(frame, "size"), 0)
    assert len(binned.task.classes) == 5


def test_studies_run_on_a_labeled_table(cli, tiny_path, frame):
    frame.to_csv("data.csv", index=False)
    command = f"study similarity layer-edits attribution --encoder {tiny_path} --preset quick"
    command += " --set role_tasks=2 --tasks 2"
    directory = cli.json(f"{command} --data data.csv --target-column kind")["folder"]
    results = load_results(directory)
    assert directory.endswith("quick-data") and results.frame.empty
    assert len(results.measured("attribution", measure="exact")) == 2 * 15
    assert len(results.measured("layer-edits", weights="random", measure=SKIP)) == 2 * 3
    assert len(results.measured("similarity", measure="tuned lens")) == 2 * 4
    assert "work left on data.csv" in cli.expect_error(f"{command} --tasks 3 --out {directory}")
    other_target = f"{command} --data data.csv --target-column color --out {directory}"
    assert "holds another study" in cli.expect_error(other_target)
    assert "not a column" in cli.expect_error(f"{command} --data data.csv --target-column age")


def test_similarity_compares_models_of_different_shapes(tiny, monkeypatch):
    monkeypatch.setattr(runner, "write_report", lambda directory: directory / "report.html")
    monkeypatch.setattr("probekit.analysis.roles.LABEL_BINS", 2)
    study = open_study("similarity", [tiny, wrap_circuit(*RELAY[:2])], preset=TINY, tasks=1)
    results = load_results(run_study(study).folder)
    between = results.measured("similarity", weights="pretrained-2", measure="cka with first")
    assert results.design.studies == ("similarity",)
    assert set(between["layer"]) == {0, 1, 2} and set(between["source"]) == {1, 2, 3}
