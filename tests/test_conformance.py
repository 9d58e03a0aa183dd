"""What every encoder must do, checked on random weights in each real architecture.

To check a new architecture, add it to `MODELS`. PROBEKIT_TEST_ENCODERS adds real checkpoints, as
names or paths separated by commas.
"""

import os
import sys

import numpy as np
import pytest
import torch
from tabpfn.architectures.shared.bar_distribution import FullSupportBarDistribution
from tabpfn.model_loading import load_model as load_reference_model
from torch.nn.functional import layer_norm, rms_norm

from benchmarks.reference import capture_with_hooks
from probekit import Activations, ProbeSetup, edits, load_encoder, load_model
from probekit.data.batch import TableBatch
from probekit.models.registry import open_network
from probekit.models.tabpfn.checkpoints import (
    create_network,
    is_regressor,
    reinitialize_weights,
    save_network,
)
from probekit.models.tabpfn.embedding import embed, group_features
from probekit.probes.no_decoder import NoDecoderProbe

REGRESSOR = {"max_num_classes": 0, "num_buckets": 20}
SMALL = {"emsize": 24, "nhead": 3}
MODELS = {
    "v2": ("tabpfn_v2", SMALL),
    "v2 regressor": ("tabpfn_v2", SMALL | REGRESSOR),
    "v2.5": ("tabpfn_v2_5", {}),  # at its own width, it has stored column embeddings
    "v2.5 regressor": ("tabpfn_v2_5", SMALL | REGRESSOR | {"encoder_type": "mlp"}),
    "v2.6": ("tabpfn_v2_6", SMALL),
}
REAL = list(filter(None, os.environ.get("PROBEKIT_TEST_ENCODERS", "").split(",")))


@pytest.fixture(scope="module", params=[*MODELS, *REAL])
def path(request, tmp_path_factory):
    if request.param in MODELS:
        architecture, shape = MODELS[request.param]
        network = create_network(architecture, nlayers=3, **shape)
        reinitialize_weights(network, 0)
        if "num_buckets" in shape:
            network.criterion = FullSupportBarDistribution(torch.linspace(-3, 3, 21))
    else:
        network = open_network(request.param)
    save_network(network, path := tmp_path_factory.mktemp("model") / "model.ckpt")
    return path


@pytest.fixture(scope="module")
def encoder(path):
    return load_encoder(path, precision="float32", device="cpu")


@pytest.fixture
def stock(path, encoder, monkeypatch):
    """tabpfn's own network. From v2.5 on, with its removal of constant columns switched off."""
    kind = "regressor" if is_regressor(encoder.network) else "classifier"
    network = load_reference_model(path=path, estimator_type=kind)[0].requires_grad_(False)
    if encoder.network.architecture_name != "tabpfn_v2":
        module = sys.modules[type(network).__module__]
        monkeypatch.setattr(module, "_remove_constant_features", lambda x_RiBC, **_: (x_RiBC, None))
    return network


def test_activations_equal_reference_model(encoder, stock, batch):
    actual = encoder.activations(*batch)
    assert (actual[3] - actual[2]).abs().max() > 0.1
    for index in range(4):
        alone = capture_with_hooks(stock, *(array[index : index + 1] for array in batch))
        for layer, expected in alone.items():
            torch.testing.assert_close(
                actual[layer][index], expected[0, -40:, :6], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("label", ["constant", "variable"])
def test_token_j_belongs_to_variable_j(encoder, batch, label, monkeypatch):
    def make_labels(values, *_):
        return (values[:, 1] > np.median(values[:, 1])).astype(int), 1

    if label == "variable":
        monkeypatch.setattr("probekit.data.batch.make_labels", make_labels)
    values, intervened = batch
    before = encoder.activations(values, intervened, [0], label=label)[0]
    for variable in range(6):
        changed = values.copy()
        changed[:, :, variable] = np.random.default_rng(0).normal(size=(4, 40))
        after = encoder.activations(changed, intervened, [0], label=label)[0]
        moved = (before - after).abs().amax((1, 3)) > 1e-5
        assert moved.tolist() == [[each == variable for each in range(6)]] * 4


@pytest.mark.parametrize("label", ["constant", "random", "variable"])
def test_activations_are_independent_of_batch(encoder, batch, label):
    tables = TableBatch.from_arrays(*batch, label)
    together = encoder.capture(tables, [3])[3]
    for index in range(4):
        alone = TableBatch.from_arrays(*(array[index : index + 1] for array in batch), label)
        alone = encoder.capture(alone, [3])[3]
        torch.testing.assert_close(together[index], alone[0], atol=1e-4, rtol=0)


def test_hooked_model_logits_equal_reference_model(path, encoder, stock, batch):
    model, values = load_model(path, device="cpu"), batch[0][2]
    task = model.task(values[:30, 1:], values[:30, 0] > values[0, 0], values[30:, 1:], grouped=True)
    trace = model.run(task)
    with torch.no_grad():
        assert torch.equal(
            trace.logits(), stock(task.features, task.labels)[:, 0, : trace.logits().shape[1]]
        )
    assert len(task.tokens) == trace["0.output"].shape[1]
    assert trace.predict().shape == (10,) and np.isfinite(trace.loss(values[30:, 0] > values[0, 0]))
    table = model.table(values, batch[1][2])
    expected = encoder.activations(values, batch[1][2], [3])[3]
    torch.testing.assert_close(model.run(table)["3.output"][table.train_rows, :-1], expected)


def test_no_decoder_equals_reference_blocks(encoder, stock, batch):
    whole = capture_with_hooks(stock, *batch)
    activations = Activations({layer: cells[:, -40:] for layer, cells in whole.items()}, 6)
    probe = NoDecoderProbe(ProbeSetup(3, encoder.info.width, lambda: encoder))
    rows, train_rows = (
        torch.cat([whole[0], probe.make_test_rows(activations)], 1),
        whole[0].shape[1],
    )
    for block in stock.blocks[:3]:
        rows, _ = block([rows], train_rows, None)
    logits = probe(activations)
    expected = probe.head(rows[:, train_rows:, :6].transpose(1, 2))
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    logits.sum().backward()
    assert probe.queries.shared.grad.abs().max() > 0
    assert {name.split(".")[0] for name in probe.state_dict()} == {
        "queries",
        "target_queries",
        "head",
    }


def test_random_control_shares_no_weights(path, encoder):
    control, other = (open_network(f"random-{seed}:{path}").parameters() for seed in (1, 2))
    for original, first, second in zip(encoder.network.parameters(), control, other, strict=True):
        assert first.shape == original.shape
        is_reset_gain = bool((first == 1).all())
        assert is_reset_gain or not (torch.equal(first, original) or torch.equal(first, second))


def test_untrained_control_only_normalizes(path, encoder, batch):
    control = load_encoder(f"untrained:{path}", precision="float32", device="cpu")
    actual, trained = control.activations(*batch), encoder.activations(*batch)
    assert torch.equal(actual[0], trained[0])
    normalize = rms_norm if encoder.network.architecture_name == "tabpfn_v2_6" else layer_norm
    expected = normalize(trained[0], trained[0].shape[-1:])
    torch.testing.assert_close(actual[3], expected, atol=1e-3, rtol=0)


def test_missing_cell_embedding_equals_reference(encoder, stock, batch):
    features = torch.tensor(batch[0][0], dtype=torch.float32)[:, None]
    features[::7, 0, 1] = features[3::5, 0, 4] = torch.nan
    labels, inputs = (torch.arange(30.0) % 3 * 2)[:, None], []
    with stock.blocks[0].register_forward_pre_hook(
        lambda _, args: inputs.append(args[0][0].clone())
    ):
        stock(features, labels)
    groups = group_features(features.transpose(0, 1), stock.features_per_group)
    torch.testing.assert_close(embed(encoder.network, groups, labels.T), inputs[0])


def test_capture_of_inner_points_equals_the_hooked_model(path, encoder, batch):
    names = ["1.mlp", "2.row_attention.head1", "2.feature_attention.weights", "3.output"]
    edit = edits.mean("1.row_attention")
    captured = encoder.capture(TableBatch.from_arrays(*batch), names, [edit])
    model = load_model(path, device="cpu")
    task = model.table(batch[0][3], batch[1][3])
    with model.editing(edit):
        trace = model.run(task, names)
    for name in names:
        torch.testing.assert_close(
            captured[name][3], trace[name][task.train_rows], atol=1e-4, rtol=0
        )
