"""The names of hook points, and the tensors inside a block."""

import numpy as np
import pandas as pd
import pytest
import torch

from probekit import ProbekitError, edits, load_encoder, load_model
from probekit.data.batch import TableBatch


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("3.mlp,*.output", ["0.output", "1.output", "2.output", "3.mlp", "3.output"]),
        ([2, "2.output", "1"], ["1.output", "2.output"]),
        ("1.*", ["1.feature_attention", "1.row_attention", "1.mlp", "1.output"]),
        ("[12].row_attention.head1", ["1.row_attention.head1", "2.row_attention.head1"]),
    ],
)
def test_globs_expand_in_model_order(tiny, patterns, expected):
    assert tiny.expand_hook_points(patterns) == expected


@pytest.mark.parametrize("patterns", ["4.mlp", "*.mpl", "", []])
def test_pattern_without_match_raises(tiny, patterns):
    with pytest.raises(ProbekitError, match="No hook point"):
        tiny.expand_hook_points(patterns)


def test_encode_accepts_names_indices_and_edits(tiny, batch):
    tables, keys = TableBatch.from_arrays(*batch), [*tiny.expand_hook_points("**"), 2]
    changes = [edits.zero("1.mlp")]
    (encoded,) = tiny.encode([(tables, keys)], changes)
    torch.testing.assert_close(encoded, tiny.capture(tables, keys, changes))
    assert torch.equal(encoded[2], encoded["2.output"]) and not encoded["1.mlp"].any()


@pytest.fixture(scope="module")
def model(tiny):
    return load_model(tiny)


@pytest.fixture(scope="module")
def task(model, batch):
    values = batch[0][0]
    return model.task(values[:30], values[:30, 0] > values[0, 0], values[30:])


def test_inner_points_compose_to_their_parts(model, task):
    trace, block = model.run(task, "2.**"), model.network.blocks[1]
    torch.testing.assert_close(block.mlp[2](trace["2.mlp.neurons"]), trace["2.mlp"])
    queries, keys, values = (
        trace[f"2.row_attention.{name}"].unflatten(-1, (2, 8))
        for name in ("queries", "keys", "values")
    )
    weights = trace["2.row_attention.weights"]
    assert weights.shape == (40, 2, 7, 30) and keys.shape == (30, 7, 2, 8)
    for rows, key_head in (task.train_rows, 1), (task.test_rows, 0):  # test rows share head 0
        scores = torch.einsum("rtd,ntd->rtn", queries[rows, :, 1], keys[:, :, key_head])
        torch.testing.assert_close(weights[rows, 1], (scores / 8**0.5).softmax(-1))
        gathered = torch.einsum("rtn,ntd->rtd", weights[rows, 1], values[:, :, key_head])
        torch.testing.assert_close(gathered, trace["2.row_attention.head1"][rows])


def test_key_edit_changes_attention_weights(model, task):
    with model.editing(edits.zero("1.row_attention.keys")):
        weights = model.run(task, "1.row_attention.weights")["1.row_attention.weights"]
    torch.testing.assert_close(weights, torch.full_like(weights, 1 / 30))


def test_attention_weight_gradient_matches_chain_rule(model, task):
    trace, gradients = model.compute_gradients(task, lambda trace: trace.logits()[0, 1], "2.**")
    torch.testing.assert_close(trace.logits(), model.run(task).logits())
    for part, equation in ("feature_attention", "rtd,rkd->rtk"), ("row_attention", "rtd,ktd->rtk"):
        head, values = gradients[f"2.{part}.head0"], trace[f"2.{part}.values"][..., :8]
        expected = torch.einsum(equation, head, values)
        assert expected.abs().max() > 1e-4
        torch.testing.assert_close(
            gradients[f"2.{part}.weights"][:, 0], expected, atol=1e-7, rtol=1e-4
        )
    with pytest.raises(ProbekitError, match="scalar tensor"):
        model.compute_gradients(task, lambda trace: trace.logits(), "1.mlp")


def test_steering_adds_its_vector_to_the_selected_cells(model, task):
    vector, clean = torch.arange(16.0), model.run(task, "1.mlp")
    with model.editing(edits.steer("1.mlp", vector, scale=2, tokens=[3], rows=task.test_rows)):
        difference = model.run(task, "1.mlp")["1.mlp"] - clean["1.mlp"]
    expected = torch.zeros_like(difference)
    expected[30:, 3] = 2 * vector
    torch.testing.assert_close(difference, expected)
    for edit, message in (
        (edits.steer("1.mlp", vector[:3]), "broadcast"),
        (edits.zero("1.mlp", tokens=[7]), "7 tokens"),
    ):
        with pytest.raises(ProbekitError, match=message), model.editing(edit):
            model.run(task)


@pytest.mark.parametrize(
    ("edit", "order"), [(edits.repeat(2), [1, 2, 2, 3]), (edits.swap(1, 3), [3, 2, 1])]
)
def test_blocks_run_in_the_edited_order(model, task, edit, order):
    clean = model.run(task)
    cells = clean["0.output"][None]
    for layer in order:
        cells, _ = model.network.blocks[layer - 1](cells, 30, None)
    for reuse in None, clean:
        with model.editing(edit):
            assert torch.equal(model.run(task, reuse=reuse)["3.output"], cells[0])


def test_categories_and_missing_cells_match_tabpfn_encoding(model, tiny):
    frame = pd.DataFrame(
        {"size": [1, None, 3, 8, 5, None], "color": ["red", "blue", None, "red", "green", "blue"]}
    )
    task = model.task(frame[:4], [0, 1, 0, 1], frame[4:], grouped=True)
    stock_input = torch.tensor([[1, np.nan, 3, 8, 5, np.nan], [1, 0, np.nan, 1, -1, 0]]).T[:, None]
    expected = model.network(stock_input.float(), task.labels)[:, 0, :2]
    torch.testing.assert_close(model.run(task).logits(), expected)

    codes = np.column_stack([frame["size"], [2, 0, np.nan, 2, 1, 0]])
    cells = tiny.activations(frame, layers=[3])[3]
    assert torch.equal(cells, tiny.activations(codes, layers=[3])[3])
    torch.testing.assert_close(cells, model.run(model.table(frame))["3.output"][:, :-1])
    imputed = np.where(np.isnan(codes), np.nanmean(codes, 0), codes)
    assert (cells - tiny.activations(imputed, layers=[3])[3]).abs().max() > 0.1
    raw = load_encoder("raw:4")
    torch.testing.assert_close(raw.activations(codes), raw.activations(imputed))


def test_trace_has_a_summary_and_figures(model, task):
    trace = model.run(task, "1.*.weights")
    assert repr(trace).splitlines()[:2] == [
        "Trace of tiny.ckpt, 6 hook points",
        "  [40, 7, 16]: 0.output, 1.output, 2.output, 3.output",
    ]
    assert repr(task) == "<ModelInput: 30 training and 10 test rows, 7 tokens>"
    shapes = {None: (7, 4), "2.output": (7, 40), "1.row_attention.weights": (7, 30)}
    for name, shape in shapes.items():
        assert trace.plot(name).axes[0].images[0].get_array().shape == shape
