import numpy as np
import pandas as pd
import pytest
import torch

from probekit import ProbekitError, edits, load_model


@pytest.fixture(scope="module")
def model(tiny_path):
    return load_model(tiny_path, device="cpu")


def draw_task(model, seed):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(size=(30, 3)), columns=list("abc"))
    return model.task(frame[:20], np.where(frame["a"][:20] > 0, "up", "down"), frame[20:])


@pytest.fixture(scope="module")
def task(model):
    return draw_task(model, 0)


@pytest.fixture(scope="module")
def clean(model, task):
    return model.run(task, model.points)


def run_with_edits(model, task, *changes, points=(), reuse=None):
    with model.editing(*changes):
        return model.run(task, points, reuse=reuse)


def list_editable_points(model):
    return [name for name in model.points if not name.endswith("weights")]


def test_identity_edit_keeps_predictions_bit_identical(model, task, clean):
    assert torch.equal(model.run(task).logits(), clean.logits())
    for name in list_editable_points(model):
        for same in edits.patch(name, clean), edits.zero(name, tokens=[]):
            assert torch.equal(run_with_edits(model, task, same).logits(), clean.logits())
        assert not torch.equal(
            run_with_edits(model, task, edits.zero(name)).logits(), clean.logits()
        )


def test_full_patch_reproduces_donor(model, task, clean):
    donor = model.run(draw_task(model, 1), model.points)
    assert not torch.allclose(donor.logits(), clean.logits())
    for layer in range(4):
        patched = run_with_edits(model, task, edits.patch(f"{layer}.output", donor))
        assert torch.equal(patched.logits(), donor.logits())


def test_reuse_skips_blocks_below_edit(model, task, clean):
    for name in list_editable_points(model):
        edit = edits.resample(name, tokens=[0, 3])
        reused = run_with_edits(model, task, edit, reuse=clean)
        assert torch.equal(reused.logits(), run_with_edits(model, task, edit).logits())
    trace = run_with_edits(model, task, edits.zero("2.output", rows=[0]), reuse=clean)
    assert trace.layers[1].data_ptr() == clean.layers[1].data_ptr()
    with pytest.raises(ProbekitError, match="unedited trace"):
        model.run(task, reuse=reused)


def test_edits_are_removed_after_exception(model, task, clean):
    with pytest.raises(ZeroDivisionError), model.editing(edits.Edit("1.mlp", lambda *_: 1 / 0)):
        model.run(task)
    assert torch.equal(model.run(task).logits(), clean.logits())


def test_hook_points_reconstruct_block_output(model, clean):
    block, cells = model.network.blocks[1], clean["1.output"]
    attention = block.per_sample_attention_between_features
    values = attention.v_projection(cells).unflatten(-1, (2, -1)).transpose(1, 2)
    gathered = clean["2.feature_attention.weights"] @ values
    torch.testing.assert_close(gathered[:, 1], clean["2.feature_attention.head1"])
    heads = torch.cat([clean[f"2.row_attention.head{head}"] for head in range(2)], -1)
    projected = block.per_column_attention_between_cells.out_projection(heads)
    torch.testing.assert_close(projected, clean["2.row_attention"])
    for part in "feature_attention", "row_attention", "mlp":
        cells = block.layernorm_mlp(cells + clean[f"2.{part}"])
    torch.testing.assert_close(cells, clean["2.output"])


def test_edits_change_only_selected_cells(model, task, clean):
    name, where = "1.row_attention", {"tokens": task.tokens_of("b"), "rows": task.test_rows}
    direction = torch.ones(16)
    before, after = clean[name][20:, 1], {}
    for edit in edits.zero, edits.mean, edits.resample, edits.erase:
        arguments = (name, direction) if edit is edits.erase else (name,)
        cells = run_with_edits(model, task, edit(*arguments, **where), points=[name])[name]
        changed = (cells != clean[name]).any(-1)
        assert changed[20:, 1].all() and changed.sum() == 10
        after[edit] = cells[20:, 1]
    assert not after[edits.zero].any()
    torch.testing.assert_close(after[edits.mean], before.mean(0).expand(10, -1))
    assert sorted(after[edits.resample].tolist()) == sorted(before.tolist())
    torch.testing.assert_close(after[edits.erase], before - before.mean(-1, keepdim=True))
    for reuse in None, clean:
        skipped = run_with_edits(model, task, edits.skip(2), reuse=reuse)
        assert torch.equal(skipped["2.output"], clean["1.output"])
        assert not torch.equal(skipped["3.output"], clean["3.output"])


def test_tokens_map_to_columns_and_predictions_to_labels(model, task, clean):
    assert task.tokens == (("a",), ("b",), ("c",), ("<target>",))
    assert set(clean.predict()) <= {"up", "down"}
    grouped = model.task(np.eye(5), [0, 1, 0, 1, 1], np.eye(5), grouped=True)
    assert (grouped.tokens_of(1, 4), len(grouped.tokens)) == ([0, 2], 4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mlp", "LAYER.PART"),
        ("0.mlp", "Layer 0 has output"),
        ("1.row_attention.head2", "head1, row_attention,"),
    ],
)
def test_unknown_points_are_rejected(model, task, name, message):
    with pytest.raises(ProbekitError, match=message):
        model.run(task, [name])
