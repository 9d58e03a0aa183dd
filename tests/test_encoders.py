import hashlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.model_selection import cross_val_score
from tabpfn import TabPFNClassifier

from benchmarks.reference import capture_with_hooks, load_reference_model, write_random_checkpoint
from probekit import ProbekitError, load_encoder
from probekit.data.labels import make_labels
from probekit.models.metadata import format_layers, parse_layers
from probekit.models.registry import CHECKPOINTS
from probekit.models.tabpfn.checkpoints import create_network


def test_full_size_activations_equal_forward_hooks(batch):
    path = write_random_checkpoint("full.ckpt")
    actual = load_encoder(path, precision="float32", device="cpu").activations(*batch)
    stock = load_reference_model(path)
    assert list(actual) == list(range(13))
    assert (actual[12] - actual[11]).abs().max() > 0.1
    for index in range(4):
        alone = capture_with_hooks(stock, *(array[index : index + 1] for array in batch))
        for layer, expected in alone.items():
            torch.testing.assert_close(actual[layer][index], expected[0, :, :6], atol=1e-4, rtol=0)


def test_chunked_pass_equals_full_pass(tiny, batch, monkeypatch):
    whole = tiny.activations(*batch)
    monkeypatch.setattr("probekit.models.tabpfn.adapter.CHUNK_BYTES", {"cpu": 2000})
    torch.testing.assert_close(tiny.activations(*batch), whole)


def test_pass_stops_at_the_deepest_layer(tiny_path, batch):
    encoder, entered = load_encoder(tiny_path, precision="float32"), set()
    for layer, block in enumerate(encoder.network.blocks, 1):
        block.register_forward_pre_hook(lambda *_, layer=layer: entered.add(layer))
    assert list(encoder.activations(*batch, layers=[0, 2])) == [0, 2]
    assert entered == {1, 2}


@pytest.mark.parametrize("label", ["constant", "random", "variable"])
def test_activations_are_scale_invariant(tiny, batch, label):
    values, intervened = batch
    rescaled = tiny.activations(values * 1e200 + 1e201, intervened, label=label)
    expected = tiny.activations(values, intervened, label=label)
    torch.testing.assert_close(rescaled, expected, atol=1e-4, rtol=0)


def test_target_token_replaces_label_variable(tiny, tiny_path, batch):
    values, intervened = (array[:1] for array in batch)
    labels, target = make_labels(values[0], intervened[0], "variable")
    rest = (np.delete(array, target, 2) for array in (values, intervened))
    stock = capture_with_hooks(
        load_reference_model(tiny_path), *rest, labels=torch.tensor(labels[:, None]).float()
    )
    actual = tiny.activations(values, intervened, label="variable")
    torch.testing.assert_close(actual[3][:, :, target], stock[3][:, :, -1], atol=1e-5, rtol=0)


def test_random_control_reinitializes_zero_projections(batch):
    untrained = capture_with_hooks(create_network(emsize=16, nlayers=3, nhead=2), *batch)
    assert (untrained[3] - untrained[1]).abs().max() < 1e-4
    control = load_encoder("random:mini", precision="float32")
    layers = control.activations(*batch)
    assert (layers[3] - layers[1]).abs().max() > 0.1
    mini = load_encoder("mini", precision="float32")
    pairs = zip(control.network.parameters(), mini.network.parameters(), strict=True)
    assert not any(torch.equal(*pair) for pair in pairs)
    weights = [
        load_encoder(s, precision="float32").info.weights for s in ("random:mini", "random-1:mini")
    ]
    assert weights[0] == control.info.weights != weights[1]


def test_tabpfn_rescales_a_value_whose_flag_is_constant(tiny, batch):
    values, intervened = batch[0][0], np.zeros((40, 6), dtype=bool)
    intervened[0, 0] = True
    cells = tiny.activations(np.repeat(values[:, :1], 6, 1), intervened, [0])[0]
    flagged, unflagged = (cells[2, column] - cells[1, column] for column in (0, 1))
    torch.testing.assert_close(unflagged, flagged * 2**0.5, atol=1e-5, rtol=1e-4)


def test_tabpfn_shifts_flag_of_constant_value(tiny):
    flags = np.arange(10) < 3
    values = np.column_stack([np.ones(10), flags])
    cells = tiny.activations(values, np.column_stack([flags, np.zeros(10)]), [0])[0]
    torch.testing.assert_close(cells[0, 0] - cells[9, 0], cells[0, 1] - cells[9, 1])


def test_raw_control_has_encoder_width(batch, monkeypatch):
    assert load_encoder("raw").info.width == 192
    monkeypatch.setenv("PROBEKIT_ENCODER", "mini")
    cells = load_encoder("raw").activations(*batch, layers=[6])[6]
    assert cells.shape == (4, 40, 6, 64)
    assert torch.linalg.matrix_rank(cells.flatten(0, 2)) == 2


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer"])
@pytest.mark.parametrize("encoder", ["mini", "small"])
def test_bundled_encoder_classifies_in_stock_tabpfn(name, encoder):
    path = CHECKPOINTS[encoder]()
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    model = TabPFNClassifier(model_path=path, device="cpu", n_estimators=1)
    assert cross_val_score(model, features, labels, cv=5).mean() >= 0.92
    assert path.stat().st_size < 5e6


@pytest.mark.parametrize(
    ("name", "expected"), [("mini", "968dfe4d12f84082"), ("small", "8c44d8a98b6a839c")]
)
def test_bundled_checkpoint_never_changes(name, expected):
    assert hashlib.sha256(CHECKPOINTS[name]().read_bytes()).hexdigest()[:16] == expected


def test_other_architectures_are_rejected(tiny_path):
    torch.save(torch.load(tiny_path) | {"architecture_name": "tabpfn_v9"}, "newer.ckpt")
    with pytest.raises(ProbekitError, match="one token"):
        load_encoder("newer.ckpt")


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


def test_checkpoint_cannot_run_code(tmp_path):
    torch.save({"state_dict": Payload()}, "bad.ckpt")
    with pytest.raises(ProbekitError, match="not a TabPFN checkpoint"):
        load_encoder("bad.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((5, 3)), None, [4]), "has layers 0-3"),
        ((np.full((5, 3), np.inf),), r"inf at index \(0, 0\)"),
        ((np.ones((5, 3)), np.ones((5, 2))), "flags of shape"),
        ((np.ones(5),), "not \\[..., rows, variables\\]"),
        ((np.ones((10_001, 2)),), "10,000 rows"),
    ],
)
def test_invalid_arrays_are_rejected(tiny, arguments, message):
    with pytest.raises(ProbekitError, match=message):
        tiny.activations(*arguments)


def test_table_over_memory_budget_is_rejected(tiny, monkeypatch):
    monkeypatch.setenv("PROBEKIT_MEMORY_GB", "0.001")
    with pytest.raises(ProbekitError, match="PROBEKIT_MEMORY_GB=1"):
        tiny.activations(np.ones((1000, 20)))


@given(st.sets(st.integers(0, 48), min_size=1))
def test_layer_ranges_round_trip(layers):
    assert parse_layers(format_layers(layers)) == tuple(sorted(layers))


@pytest.mark.parametrize("text", ["", "3-1", "-1", "a", "1,,2", "1-2-3", "0-99999999"])
def test_invalid_layer_ranges_are_rejected(text):
    with pytest.raises(ProbekitError, match="0,4-6"):
        parse_layers(text)
