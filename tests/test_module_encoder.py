"""A user's own torch module as an encoder."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import planted_models
import pytest
import torch
from planted_models import Circuit, Transformer, create_encoder, wrap_circuit
from torch import nn

from probekit import ModuleEncoder, ProbekitError, edits, load_encoder, load_model
from probekit.data.batch import TableBatch
from probekit.models import plugins
from probekit.models.registry import reload_encoder
from probekit.testing import check_encoder

LAYERS = ["embedding", "blocks.*"]


@pytest.fixture
def plugin_file(monkeypatch):
    """The module `user_models` in the current directory, not yet imported."""
    monkeypatch.setattr(plugins, "_named_specs", set())
    yield Path(shutil.copy(planted_models.__file__, "user_models.py"))
    sys.modules.pop("user_models", None)


def unload_plugin():
    del sys.modules["user_models"]
    plugins._named_specs.clear()


def test_capture_equals_the_module_in_each_layout(batch):
    encoder, tables = create_encoder(), TableBatch.from_arrays(*batch)
    module, captured = encoder.network, encoder.capture(tables, range(4))
    cells = module.embedding(torch.stack([tables.values, tables.intervened.float()], -1))
    torch.testing.assert_close(captured[0], cells)
    torch.testing.assert_close(captured[1][2], module.within_rows(cells[2]))
    columns = module.within_columns(captured[1][2].transpose(0, 1))
    torch.testing.assert_close(captured[2][2], columns.transpose(0, 1))
    torch.testing.assert_close(captured[3][:, :, 0].relu(), module(*tables[:2]))
    assert captured[3].min() < 0  # it was recorded before the in-place activation
    assert (encoder.info.widths, encoder.info.row_layers) == ((8, 8, 8, 12), (3,))
    assert encoder.activations(*batch)[3].shape == (4, 40, 1, 12)
    assert repr(encoder) == "<ModuleEncoder Transformer: layers 0-3, width 8 and 12, cpu>"
    check_encoder(encoder)


def test_capture_keeps_the_fused_kernel_of_transformer_layers(batch):
    module = nn.Sequential(nn.Linear(1, 8), nn.TransformerEncoderLayer(8, 2, batch_first=True))
    encoder = ModuleEncoder(module, "*", lambda m, b: m(b.values.flatten(0, 1)[..., None]))
    with mock.patch.object(
        torch, "_transformer_encoder_layer_fwd", wraps=torch._transformer_encoder_layer_fwd
    ) as kernel:
        encoder.capture(TableBatch.from_arrays(*batch), [1])
    assert kernel.call_count == 1


def test_original_module_is_not_modified():
    module = Circuit({})
    ModuleEncoder(module, LAYERS)
    assert module.training and module.embedding.weight.requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["block.*"]}, "matches no submodule"),
        ({"layers": ["blocks.*", "embedding"]}, "order in which they run: embedding, blocks.0"),
        ({"forward": lambda module, batch: module.embedding(batch.values[..., None])}, "0 times"),
        (
            {"forward": lambda module, batch: module(batch.values.flatten())},
            r"output shape \[110, 4\]",
        ),
        ({"forward": lambda module, batch: module(batch.values[..., :5])}, "fixed width"),
        ({"forward": lambda module, batch: module(batch)}, "`forward` failed on tables"),
        ({"parts": {"mlp": "ffn"}}, "`parts` maps 'mlp'"),
    ],
)
def test_invalid_module_is_rejected_on_load(options, message):
    with pytest.raises(ProbekitError, match=message):
        ModuleEncoder(Circuit({}), **{"layers": LAYERS} | options)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda values: values - values.mean(0), "other tables in its batch"),
        (lambda values: values.flip(2), "does not change token 0"),
        (lambda values: values + torch.rand_like(values), "differs between two passes"),
    ],
)
def test_check_encoder_finds_a_planted_defect(transform, message):
    encoder = ModuleEncoder(
        Circuit({}), LAYERS, lambda module, batch: module(transform(batch.values))
    )
    with pytest.raises(AssertionError, match=message):
        check_encoder(encoder)


def test_check_encoder_finds_a_leak_between_test_rows():
    def predict(module, values, labels):
        return planted_models.predict(module, values - values.mean(1, keepdim=True), labels)

    check_encoder(wrap_circuit({(0, 2): 1}))
    with pytest.raises(AssertionError, match="other test rows"):
        check_encoder(ModuleEncoder(Circuit({(0, 2): 1}), LAYERS, predict=predict))


def test_controls_replace_the_weights(batch):
    encoder = load_encoder("planted_models:create_encoder")
    random, untrained = (load_encoder(f"{p}:{encoder.info.spec}") for p in ("random", "untrained"))
    for original, redrawn in zip(
        encoder.network.parameters(), random.network.parameters(), strict=True
    ):
        assert original.ndim == 1 or not torch.equal(original, redrawn)
    layers = untrained.activations(*batch)
    assert torch.equal(layers[0], encoder.activations(*batch)[0])
    expected = nn.functional.layer_norm(layers[0], (8,))
    torch.testing.assert_close(layers[2], expected, atol=1e-3, rtol=0)
    assert not torch.equal(untrained.network.pooled.weight, encoder.network.pooled.weight)
    assert load_encoder(f"raw:{encoder.info.spec}").info.width == 8


def test_fingerprint_covers_weights_options_and_code():
    module, other_heads = Transformer(), Transformer()
    other_heads.load_state_dict(module.state_dict())
    other_heads.within_rows.self_attn.num_heads, other_heads.within_rows.self_attn.head_dim = 4, 2

    def get_digest(module, forward=lambda module, batch: module(*batch[:2])):
        return ModuleEncoder(module, ["embedding", "within_*"], forward).info.weights

    negated = get_digest(module, lambda module, batch: module(-batch.values, batch.intervened))
    assert get_digest(module) == get_digest(module)
    assert len({*map(get_digest, (module, other_heads, Transformer())), negated}) == 4


def test_stored_spec_is_never_imported(plugin_file):
    info = load_encoder("user_models:create_encoder").info
    unload_plugin()
    for spec in info.spec, f"random:{info.spec}", f"raw:{info.spec}", "os:getcwd":
        with pytest.raises(ProbekitError, match="never imports code"):
            reload_encoder(info.model_copy(update={"spec": spec}))
    assert "user_models" not in sys.modules
    assert reload_encoder(info, spec=info.spec).info == info
    plugins._named_specs.clear()
    assert reload_encoder(info).info == info  # the module is imported now
    unload_plugin()
    plugin_file.write_text(plugin_file.read_text().replace(".mean(1)", ".sum(1)"))
    with pytest.raises(ProbekitError, match="other weights or code"):
        reload_encoder(info, spec=info.spec)


def test_entry_point_names_an_encoder(plugin_file, monkeypatch):
    (metadata := Path("user_models-1.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Name: user_models\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[probekit.encoders]\nmine = user_models:create_encoder"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    info = load_encoder("untrained:mine").info
    assert (info.name, info.spec) == ("untrained:Transformer", "untrained:mine")
    unload_plugin()
    with pytest.raises(ProbekitError, match="`encoder=mine`"):
        reload_encoder(info)


def test_plugin_encoder_runs_cache_and_probe(plugin_file, cli):
    spec = "user_models:create_encoder"
    cli.run(f"cache --encoder {spec} --layers 1 --train 4 --val 2 --test 2 --out cache")
    unload_plugin()
    command = "probe --cache cache --layer 1 --probe linear --steps 2 --batch-size 2"
    assert "never imports code" in cli.expect_error(command)
    assert "user_models" not in sys.modules
    cli.run(f"{command} --encoder {spec}")
    (path,) = Path().glob("**/run.json")
    assert json.loads(path.read_text())["provenance"]["encoder"]["spec"] == spec


def test_model_without_predict_runs_tables_and_rejects_tasks(batch):
    model = load_model(create_encoder())
    table = model.table(batch[0][0], batch[1][0])
    with model.editing(edits.zero("0.output", tokens=[1])):
        trace = model.run(table)
    assert not trace["0.output"][:, 1].any() and trace["3.output"].shape == (40, 1, 12)
    with pytest.raises(ProbekitError, match="`predict`"):
        model.task(np.eye(4), [0, 1, 0, 1], np.eye(4))
    with pytest.raises(ProbekitError, match="one stage: 1; 2"), model.editing(edits.swap(1, 2)):
        pass


def test_layer_with_one_token_per_row_takes_a_target_per_table(cli):
    spec = "planted_models:create_encoder"
    cli.run(f"cache --encoder {spec} --layers 3 --train 6 --val 6 --test 6 --out cache")
    cli.run("probe --cache cache --layer 3 --probe linear --target noise --steps 2")
    (path,) = Path().glob("**/run.json")
    assert json.loads(path.read_text())["width"] == 12
