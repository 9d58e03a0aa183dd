import numpy as np
import pandas as pd
import pytest
import torch

from probekit import load_model, read_tables
from probekit.analysis.interventions import apply_logit_lens, fit_role_codes, intervene
from probekit.analysis.readout import (
    RoleReadout,
    compute_dependence_features,
    compute_token_features,
    plant_roles,
)
from probekit.analysis.roles import ROLES, RoleTask, assign_roles, draw_role_task
from probekit.baselines.attention import compute_attention_maps, convert_to_edge_scores
from probekit.metrics.scores import score_table
from probekit.models.tabpfn.checkpoints import create_network, save_network

WIDTH = 32


def test_role_assignment():
    graph = np.zeros((8, 8), dtype=bool)
    for cause, effect in (1, 0), (0, 2), (3, 2), (4, 1), (1, 5), (6, 3):
        graph[cause, effect] = True
    expected = ["parent", "child", "spouse", "distant", "distant", "unrelated", "unrelated"]
    assert assign_roles(graph, 0).tolist() == expected


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Block 2 copies column 0 into the target's token, and the head reads the class from that.

    Channel 0 is a cell's value, channel 2 is the copy, and channels 4 to 11 mark the column. Each
    has a negative twin, and two large constant channels keep the layer norms linear.
    """
    network = create_network(emsize=WIDTH, nlayers=3, nhead=1).requires_grad_(False)
    for parameter in network.parameters():
        parameter.zero_()
    twins = torch.eye(WIDTH)[:16] - torch.eye(WIDTH)[16:]
    noise = torch.randn(4, WIDTH // 4, generator=torch.Generator().manual_seed(network.seed))
    columns = network.feature_positional_embedding_embeddings
    columns.weight.copy_(twins[4:8].T @ torch.linalg.pinv(noise.T))
    columns.bias.copy_(100 * twins[15])
    network.target_embedder.bias.copy_(100 * twins[15] + twins[8])
    network.feature_group_embedder.weight[:, 0] = twins[0]
    attention = network.blocks[1].per_sample_attention_between_features
    attention.q_projection.weight[0] = 400 * twins[8]
    attention.k_projection.weight[0] = 400 * twins[4]
    attention.v_projection.weight[0] = twins[0]
    attention.out_projection.weight[:, 0] = twins[2]
    hidden, _, classes = network.output_projection
    hidden.weight[0], hidden.bias[0] = 10 * twins[2], 20  # where GELU is linear
    centers = torch.tensor([-1.3, -0.5, 0, 0.5, 1.3])
    classes.weight[:5, 0] = 3 * centers
    classes.bias[:5] = -60 * centers - 3.4 * centers**2
    save_network(network, path := tmp_path_factory.mktemp("planted") / "planted.ckpt")
    return load_model(path, device="cpu")


def make_planted_task(model, seed):
    """Column 0 is the target's parent and column 1 its child, which the model ignores."""
    parent, child, other, more, noise = np.random.default_rng(seed).normal(size=(5, 300))
    target, graph = parent + 0.2 * noise, np.zeros((5, 5), dtype=bool)
    graph[0, 4] = graph[4, 1] = True
    values = np.column_stack([parent, target + 0.2 * child, other, more, target])
    return RoleTask.from_table(model, values, graph, 4)


def test_patching_localizes_planted_dependence(planted):
    codes = fit_role_codes(
        planted, [make_planted_task(planted, seed) for seed in range(1, 6)], range(4)
    )
    rows = intervene(planted, make_planted_task(planted, 0), codes)
    actual = {(row["measure"], row["condition"], row["layer"]): row["value"] for row in rows}
    used = {key for key, value in actual.items() if key[0] in ("patched", "erased") and value > 0.5}
    used -= {key for key in used if key[1] == "shuffled roles"}  # here, roles are just positions
    assert used == {
        (measure, condition, layer)
        for measure, condition in (("patched", "parent"), ("erased", "roles"))
        for layer in (0, 1)
    }
    assert abs(actual["patched", "child", 0]) < 1e-3
    assert actual["decodable", "child", 3] == actual["decodable", "parent", 3] == 1


def test_lens_and_attention_readout_find_planted_dependence(planted):
    rows = apply_logit_lens(planted, make_planted_task(planted, 0))
    accuracy = [row["value"] for row in rows if row["measure"] == "accuracy"]
    assert max(accuracy[:2]) < 0.35 and min(accuracy[2:]) > 0.65
    task = make_planted_task(planted, 0).task
    weights = planted.run(task, ["2.feature_attention.weights"])["2.feature_attention.weights"]
    assert weights[:, 0, -1, 0].min() > 0.99


def test_attention_from_effect_to_cause_scores_edge(tiny_path, batch):
    assert convert_to_edge_scores(np.array([[0.9, 0.1], [0.4, 0.6]]), "effect").tolist() == [
        [0, 1],
        [0.25, 0],
    ]
    maps = compute_attention_maps(load_model(tiny_path), batch[0][0], batch[1][0], [1, 3])
    assert maps.shape == (2, 2, 6, 6) and (maps.sum(-1) < 1).all()


def test_erasure_removes_linear_role_information(tiny_path):
    model = load_model(tiny_path, device="cpu")
    tasks = [draw_role_task(model, "train", index, rows=30) for index in range(12)]
    code = fit_role_codes(model, tasks, [2])[2]
    cells = torch.cat([model.run(each.task).layers[2][:, :-1] for each in tasks], 1)
    is_parent = np.concatenate([each.roles for each in tasks]) == "parent"
    before, after = (
        (each[:, is_parent].mean((0, 1)) - each[:, ~is_parent].mean((0, 1))).norm()
        for each in (cells, code.eraser(cells.double()))
    )
    assert after < 1e-4 * before and code.eraser.rank == 4


def test_intervene_and_attention_run_from_the_command_line(cli, tiny_path):
    actual = cli.json(
        f"intervene --encoder {tiny_path} --preset quick --seeds 1 --tasks 4 --layers 0,3"
    )
    last = [m for m in actual["means"] if m["layer"] == 3 and m["measure"] in ("patched", "erased")]
    assert last and all(mean["mean"] == 0 for mean in last)  # only the target's token is read
    cli.run("simulate --variables 5 --rows 40 --graph erdos_renyi")
    scored = cli.json(f"evaluate attention --encoder {tiny_path} --layer 2 --data table.csv")
    (table,) = read_tables("table.csv")
    (heads,) = compute_attention_maps(load_model(tiny_path), table.values, table.intervened, [2])
    expected = score_table(table, convert_to_edge_scores(heads.mean(0), "effect"), 0.5)
    assert scored["failures"] == {}
    for metric in "auroc", "ap":
        assert scored["overall"][metric]["mean"] == pytest.approx(expected[metric])


def score_readout(compute_features, tasks):
    """Fit on the first half of the (input, roles) pairs, and return the mean AUROC on the rest."""
    features, roles = [compute_features(*task) for task in tasks], [task[1] for task in tasks]
    half = len(tasks) // 2
    readout = RoleReadout.fit(features[:half], roles[:half])
    return pd.DataFrame(map(readout.score, features[half:], roles[half:], strict=True)).mean()


def test_readout_decodes_zero_mean_planted_code():
    rng = np.random.default_rng(0)
    noise = [
        (torch.tensor(rng.normal(size=(64, 10, 16))), rng.choice(ROLES, 9)) for _ in range(120)
    ]
    with_code = [(plant_roles(cells, roles), roles) for cells, roles in noise]
    planted = score_readout(lambda cells, _: compute_token_features(cells), with_code)
    means_only = score_readout(lambda cells, _: cells[:, :-1].mean(0).numpy(), with_code)
    without_code = score_readout(lambda cells, _: compute_token_features(cells), noise)
    assert planted.min() > 0.95
    for null_result in means_only, without_code:
        assert null_result.mean() == pytest.approx(0.5, abs=0.05)


def test_plain_dependence_identifies_unrelated_variables(tiny_path):
    model = load_model(tiny_path, device="cpu")
    tasks = [draw_role_task(model, "train", index) for index in range(60)]
    aurocs = score_readout(
        lambda task, _: compute_dependence_features(task), [(task, task.roles) for task in tasks]
    )
    assert aurocs["unrelated"] > 0.75
