"""TabPFN v3, v3.5 and TabICL on random weights, and stock estimators of every family."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from tabicl import InferenceConfig, TabICLClassifier
from tabpfn import TabPFNClassifier, TabPFNRegressor
from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution
from tabpfn.model_loading import load_model as load_stock

from probekit import ProbekitError, edits, load_encoder, load_model, trace_estimator
from probekit.data.batch import TableBatch
from probekit.models.controls import redraw_parameters
from probekit.models.tabicl import create_tabicl
from probekit.models.tabpfn.checkpoints import create_network, save_network
from probekit.testing import check_encoder

V2 = {"emsize": 16, "nhead": 2, "nlayers": 2}
V3 = {"embed_dim": 16, "nlayers": 2, "dist_embed_num_blocks": 2, "feat_agg_num_blocks": 2}
V3 |= {"dist_embed_num_heads": 2, "feat_agg_num_heads": 2, "icl_num_heads": 2}
V3 |= {"dist_embed_num_inducing_points": 4, "feat_agg_num_cls_tokens": 2}
TABICL = {"embed_dim": 16, "col_num_blocks": 2, "row_num_blocks": 2, "icl_num_blocks": 2}
TABICL |= {"col_nhead": 2, "row_nhead": 2, "icl_nhead": 2, "col_num_inds": 4, "row_num_cls": 2}
ARCHITECTURES = {
    "v2": ("tabpfn_v2", V2),
    "v2 regressor": ("tabpfn_v2", V2 | {"max_num_classes": 0, "num_buckets": 20}),
    "v2.5": ("tabpfn_v2_5", V2),
    "v3": ("tabpfn_v3", V3),
    "v3 regressor": ("tabpfn_v3", V3 | {"max_num_classes": 0}),
    "v3.5": ("tabpfn_v3_5", V3),
}
STAGED = ["v3", "v3 regressor", "v3.5", "tabicl"]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("families")
    for name, (architecture, shape) in ARCHITECTURES.items():
        redraw_parameters(network := create_network(architecture, **shape), 0)
        if name == "v2 regressor":
            network.criterion = FullSupportBarDistribution(torch.linspace(-3, 3, 21))
        save_network(network, directory / f"{name}.ckpt")
    redraw_parameters(network := create_tabicl(**TABICL), 0)
    torch.save({"config": TABICL, "state_dict": network.state_dict()}, directory / "tabicl.ckpt")
    return {path.stem: path for path in directory.glob("*.ckpt")}


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(40, 4)), columns=["a", "b", "c", "d"])
    table.insert(1, "constant", 1.0)
    table["color"] = rng.choice(["red", "green", "blue"], 40)
    table.loc[[3, 33], "b"] = table.loc[[5, 35], "color"] = np.nan
    return table


def fit_estimator(name, paths, frame):
    is_regressor = name.endswith("regressor")
    estimator_class = TabPFNRegressor if is_regressor else TabPFNClassifier
    estimator_class = TabICLClassifier if name == "tabicl" else estimator_class
    estimator = estimator_class(
        model_path=paths[name], n_estimators=4, device="cpu", random_state=0
    )
    estimator.fit(frame[:30], frame["a"][:30] if is_regressor else frame["a"][:30] > 0)
    return estimator, estimator.predict if is_regressor else estimator.predict_proba


@pytest.mark.parametrize("name", [*STAGED, "v2", "v2.5"])
def test_family_conforms(paths, name):
    check_encoder(paths[name])


@pytest.mark.parametrize("name", STAGED)
def test_logits_equal_reference_network(paths, frame, name):
    model, targets = load_model(paths[name], device="cpu"), np.digitize(frame["a"], [-0.5, 0.5])
    task = model.task(frame[:30], targets[:30], frame[30:])
    with torch.no_grad():
        if name == "tabicl":
            stock = create_tabicl(**TABICL).eval()
            stock.load_state_dict(torch.load(paths[name])["state_dict"])
            config = InferenceConfig()
            config.update_from_dict(
                {f"{stage}_CONFIG": {"use_amp": False} for stage in ("COL", "ROW", "ICL")}
            )
            expected = stock(task.features.transpose(0, 1), task.labels.T, inference_config=config)[
                0
            ]
        else:
            kind = "regressor" if task.classes is None else "classifier"
            stock = load_stock(path=paths[name], estimator_type=kind)[0]
            expected = stock(task.features, task.labels, task_type="multiclass")[:, 0]
    trace = model.run(task, "**")
    torch.testing.assert_close(trace.logits(), expected[:, : trace.logits().shape[1]])
    assert np.isfinite(trace.loss(targets[30:], 4)) and trace.predict().shape == (10,)
    assert task.tokens[0] == ("constant", "b", "d") and task.tokens_of("a") == [2, 4, 5]
    assert trace["5.output"].shape == (40, 1, 32) and model.info.row_layers == (4, 5)
    updates = trace["5.row_attention"] + trace["5.mlp"]
    torch.testing.assert_close(trace["4.output"] + updates, trace["5.output"])
    with pytest.raises(ProbekitError, match="head reads layers 4-5"):
        trace.logits(2)


@pytest.mark.parametrize("name", ["v3", "v3.5", "tabicl"])
def test_value_affects_one_token_and_edit_affects_all(paths, batch, name):
    encoder, tables = load_encoder(paths[name], device="cpu"), TableBatch.from_arrays(*batch)
    before = encoder.capture(tables, range(6))
    for variable in range(6):
        values = tables.values.clone()
        values[..., variable] = torch.randn(40, generator=torch.Generator().manual_seed(0))
        after = encoder.capture(tables._replace(values=values), [2])[2]
        is_changed = (after - before[2]).abs().amax((0, 1, 3)) > 1e-4
        assert is_changed.tolist() == [index == variable for index in range(6)]
    rows = encoder.capture(tables, [5], [edits.zero("3.output")])[5]
    torch.testing.assert_close(rows[0], rows[1])  # no table's values are left
    skipped = encoder.capture(tables, [2], [edits.skip(2)])[2]
    assert torch.equal(skipped, before[1]) and not torch.equal(skipped, before[2])


@pytest.mark.parametrize("name", ["v2", "v3.5", "tabicl"])
def test_gradient_equals_a_finite_difference_at_every_point(paths, frame, name):
    model, targets = load_model(paths[name], device="cpu"), frame["a"] > 0
    task = model.task(frame[:30], targets[:30], frame[30:])

    def compute_metric(trace):
        return trace.compute_margin(trace.logits(), targets[30:])

    _, gradients = model.compute_gradients(task, compute_metric, "**")
    assert list(gradients) == model.points
    for point in (name for name in gradients if not name.endswith("weights")):
        norm, values = gradients[point].norm().item(), []
        for scale in 0.05, -0.05:
            with model.editing(edits.steer(point, gradients[point] / norm, scale=scale)):
                values.append(compute_metric(model.run(task)).item())
        assert (values[0] - values[1]) / 0.1 == pytest.approx(norm, rel=0.03, abs=3e-6), point


def test_safetensors_file_loads_through_symlink(paths):
    content = torch.load(paths["v3.5"])
    weights = content.pop("state_dict")
    save_file(weights, "blob", {key: json.dumps(value) for key, value in content.items()})
    Path("model.safetensors").symlink_to("blob")
    assert (
        load_encoder("model.safetensors").info.weights == load_encoder(paths["v3.5"]).info.weights
    )


@pytest.mark.parametrize("name", [*ARCHITECTURES, "tabicl"])
def test_traced_estimator_predicts_identically_and_tokens_map_to_columns(paths, frame, name):
    estimator, predict = fit_estimator(name, paths, frame)
    expected, changed = predict(frame[30:]), frame[30:].copy()
    with trace_estimator(estimator, "**") as traces:
        assert np.array_equal(predict(frame[30:]), expected)
        before = list(traces)
        assert [trace.member for trace in before] == [0, 1, 2, 3]
        for column, value in ("c", 0.123), ("color", "red"):
            predict(changed.assign(**{column: value}))
            for old, new in zip(before, traces, strict=True):
                differences = (old["0.output"] - new["0.output"])[old.task.test_rows]
                moved = set((differences.abs().amax((0, 2)) > 1e-4).nonzero()[:, 0].tolist())
                derived = {t for t, names in enumerate(old.task.tokens) if "<derived>" in names}
                assert (
                    old.find_tokens(column)
                    and moved - derived == set(old.find_tokens(column)) - derived
                )
    assert len({trace.task.tokens for trace in traces}) > 1
    assert np.array_equal(predict(frame[30:]), expected)
    with trace_estimator(estimator, "0", edits=[edits.zero("0.output", tokens=["c"])]) as traces:
        assert not np.allclose(predict(frame[30:]), expected, atol=1e-7, rtol=0)
    for trace in traces:
        is_zero = (trace["0.output"] == 0).all(0).all(1)
        assert is_zero.nonzero()[:, 0].tolist() == trace.task.tokens_of("c")


def test_memory_saving_estimator_is_traced_like_the_default(paths, frame):
    recorded = []
    for mode in False, True:
        estimator = TabPFNClassifier(
            model_path=paths["v2"], n_estimators=1, memory_saving_mode=mode
        )
        estimator.fit(frame[:30], frame["a"][:30] > 0)
        for points in "*.output", "1.*":
            with trace_estimator(estimator, points, edits=[edits.repeat(2)]) as traces:
                estimator.predict(frame[30:])
            recorded.append(dict(traces[0]))
    torch.testing.assert_close(recorded[:2], recorded[2:], atol=1e-4, rtol=0)


def test_unsupported_estimator_or_point_is_rejected(paths, frame):
    estimator, _ = fit_estimator("v2", paths, frame)
    cached = TabPFNClassifier(model_path=paths["v2"], n_estimators=1, fit_mode="low_memory")
    cached.fit(frame, frame["a"] > 0)
    cases = (
        (TabPFNClassifier(), "0", "unfitted"),
        (cached, "0", "fit_mode"),
        (estimator, "9", "0-2"),
    )
    for candidate, points, message in cases:
        with pytest.raises(ProbekitError, match=message), trace_estimator(candidate, points):
            pass
    assert "_call_model" not in vars(estimator.executor_)
