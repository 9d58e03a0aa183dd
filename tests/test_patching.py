"""The patching methods, and LEACE."""

import numpy as np
import pandas as pd
import pytest
import torch
from planted_models import wrap_circuit

from benchmarks import patching as benchmark
from probekit import PatchingTask, ProbekitError, load_model, measure_patching
from probekit.analysis.moments import Moments


def make_example(model, seed, test_row_count=30):
    """Column 0 determines the class, and the donor's test rows are negated."""
    train, test = np.split(np.random.default_rng(seed).normal(size=(20 + test_row_count, 3)), [20])
    task, donor = (model.task(train, train[:, 0] > 0, rows) for rows in (test, -test))
    return PatchingTask(task, test[:, 0] > 0, donor)


def test_both_methods_find_the_planted_path():
    """Blocks 1 and 3 carry the value to the head. Block 2 writes a channel that nothing reads."""
    model = load_model(wrap_circuit({(0, 1): 1}, {(0, 3): 5}, {(1, 2): 1}))
    examples = [make_example(model, seed) for seed in range(5)]
    estimated, exact = (
        measure_patching(model, examples, "*.mlp", method=method, by_token=True)
        for method in ("attribution", "exact")
    )
    np.testing.assert_allclose(estimated.effects["value"], exact.effects["value"], atol=1e-5)
    summary = exact.summarize().set_index(["point", "token"])
    assert list(summary.index[summary["high"] < -1]) == [("1.mlp", 0), ("3.mlp", 0)]
    assert (summary["mean"] == 0).sum() == 7 and (summary["low"] < summary["high"]).sum() == 2
    assert "1.mlp" in repr(exact) and exact.plot().axes[0].get_ylabel() == "point"


def test_attribution_converges_to_exact_patching_for_a_close_donor(tiny):
    model, rng = load_model(tiny), np.random.default_rng(0)
    train, test, noise = rng.normal(size=(3, 20, 3))
    task, donor = (model.task(train, train[:, 0] > 0, rows) for rows in (test, test + 0.02 * noise))
    estimated, exact = (
        measure_patching(model, PatchingTask(task, test[:, 0] > 0, donor), method=method).effects
        for method in ("attribution", "exact")
    )
    assert len(exact) == 3 * (2 * 2 + 1)
    assert (estimated["value"] - exact["value"]).abs().max() < 0.03 * exact["value"].abs().max()


@pytest.mark.parametrize("donor_rows", ["test", "all"])
def test_exact_patching_equals_reference_loop(tiny, donor_rows):
    model = load_model(tiny)
    example = benchmark.make_example(model, 60, 4, donor_rows)
    task, _ = model.encoder.cache_training_rows([example.task, example.donor])
    assert (task is example.task) == (donor_rows == "all")
    expected = benchmark.patch_with_hooks(model.network, example)
    actual = measure_patching(model, example, method="exact").effects["value"]
    assert np.abs(expected).max() > 1e-4
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("method", ["attribution", "exact"])
def test_cached_training_rows_change_no_effect(tiny, method, monkeypatch):
    model = load_model(tiny)
    arguments = model, make_example(model, 0), ["0.output", "2.row_attention.queries", "**.head1"]
    cached = measure_patching(*arguments, method=method, by_token=True).effects
    monkeypatch.setattr(model.encoder, "cache_training_rows", lambda tasks: tasks)
    expected = measure_patching(*arguments, method=method, by_token=True).effects
    np.testing.assert_allclose(cached["value"], expected["value"], atol=1e-6)


@pytest.mark.parametrize("metric", ["margin", "loss"])
@pytest.mark.parametrize("test_row_count", [4, 23])
def test_sampled_patching_equals_exact_on_identical_test_rows(tiny, metric, test_row_count):
    model, train = load_model(tiny), np.random.default_rng(0).normal(size=(20, 3))
    test = np.tile([2.0, -1, 1], (test_row_count, 1))
    task, donor = (model.task(train, train[:, 0] > 0, rows) for rows in (test, -test))
    arguments = model, PatchingTask(task, test[:, 0] > 0, donor)
    sampled, exact = (
        measure_patching(*arguments, method=method, metric=metric, by_token=True).effects
        for method in ("sampled", "exact")
    )
    assert exact["value"].abs().max() > 1e-3
    pd.testing.assert_frame_equal(sampled, exact, atol=1e-5)


def test_sampled_patching_converges_to_exact_over_tasks(tiny):
    model = load_model(tiny)
    example = make_example(model, 0)
    exact = measure_patching(model, example).effects.set_index("point")["value"]
    sampled = measure_patching(model, [example] * 40, method="sampled").effects.groupby("point")
    errors = (sampled["value"].mean() - exact).abs()
    assert (errors <= 4 * sampled["value"].sem() + 1e-6).all()
    assert 0 < errors.max() < 0.3 * sampled["value"].std().max()


def test_sampled_patching_is_exact_if_training_rows_differ(tiny):
    model = load_model(tiny)
    arguments = model, benchmark.make_example(model, 60, 4, "all")
    pd.testing.assert_frame_equal(
        measure_patching(*arguments, method="sampled").effects, measure_patching(*arguments).effects
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "fast"}, "`method`"),
        ({"metric": "auc"}, "`metric`"),
        ({"points": "**.weights"}, ""),
    ],
)
def test_invalid_patching_request_is_rejected(tiny, options, message):
    model = load_model(tiny)
    example, shorter = make_example(model, 0), make_example(model, 0, 5)
    with pytest.raises(ProbekitError, match=message or "weights"):
        measure_patching(model, example, **options)
    with pytest.raises(ProbekitError, match="`donor`"):
        measure_patching(model, PatchingTask(example.task, example.y_test, shorter.task))


def test_leace_removes_covariance_with_minimal_change():
    generator = torch.Generator().manual_seed(0)
    one_hot = torch.eye(3).double()[torch.arange(600) // 200]  # sorted, so that batches differ
    noise, mixing, code = (
        torch.randn(shape, generator=generator).double() for shape in ((600, 6), (6, 8), (3, 8))
    )
    inputs, moments = (noise + one_hot @ code[:, :6]) @ mixing + 100, Moments()  # of rank 6
    for batch in zip(inputs.split(70), one_hot.split(70), strict=True):
        moments.update(*batch)
    eraser, centered = moments.fit_eraser(), inputs - inputs.mean(0)

    def compute_covariance(values):
        return (values - values.mean(0)).T @ one_hot / len(values)

    assert compute_covariance(inputs).abs().max() > 0.1 and eraser.rank == 2
    assert compute_covariance(eraser(inputs)).abs().max() < 1e-9
    torch.testing.assert_close(eraser(eraser(inputs)), eraser(inputs))
    directions = torch.linalg.svd(compute_covariance(inputs)).U[:, :2]
    orthogonal_change = centered @ directions @ directions.T  # it also erases the classes
    assert (eraser(inputs) - inputs).norm() < 0.95 * orthogonal_change.norm()
