"""The discovery network, its inputs and its training."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from probekit import ProbeSetup, RealisticPrior, Table
from probekit.devices import fork_rng
from probekit.discovery.model import DiscoveryConfig, DiscoveryRecipe, load_network
from probekit.discovery.network import DiscoveryNetwork, compute_column_statistics
from probekit.discovery.pair_statistics import compute_pair_statistics
from probekit.discovery.training import loop
from probekit.discovery.training.batches import collate_tables, sample_batches
from probekit.discovery.training.objective import DiscoveryObjective
from probekit.probes.options import ProbeOptions
from probekit.probes.relational import RelationalProbe
from probekit.training import checkpoint

RECIPE = DiscoveryRecipe(steps=4, batch_size=1, max_variables=5, validation_tables=2)


def collate_values(values):
    """Return a batch of one table, and the batch's index of each column of `values`."""
    graph = np.tri(values.shape[1], k=-1, dtype=bool)  # column i has i children
    batch = collate_tables([Table(values, np.zeros(values.shape, dtype=bool), graph)], 1.0)
    return batch, batch.adjacency[0].sum(1).argsort()


@pytest.fixture(scope="module")
def network():
    """One whose zero-initialized layers have an effect."""
    with fork_rng(0), torch.no_grad():
        network = DiscoveryNetwork(2)
        for parameter in (*network.adapters.parameters(), *network.heads.parameters()):
            parameter.normal_(0, 0.1)
    return network


def test_relational_weights_give_the_relational_output():
    with fork_rng(0):
        probe = RelationalProbe(ProbeSetup(0, 8, None, ProbeOptions(depth=2)))
        probe.rounds[-1].head.bias.data -= 1  # the two directions then sum to under 1
    safetensors.torch.save_file(probe.state_dict(), "weights.safetensors")
    loop.load_initial_weights(network := DiscoveryNetwork(2), Path())
    inputs = collate_values(np.random.default_rng(0).laplace(size=(80, 5)))[0].inputs
    logits = probe.compute_logits(torch.stack([inputs.values, inputs.intervened.float()], -1))
    expected = logits[-1].sigmoid() * (1 - torch.eye(5))
    torch.testing.assert_close(network(inputs).compute_edge_probabilities(), expected)


def test_heads_are_symmetric_and_missing_values_have_no_effect(network):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((200, 4)) < 0.2, np.nan, rng.normal(size=(200, 4)).cumsum(1))
    inputs = collate_values(values)[0].inputs
    outputs = network(inputs)
    torch.testing.assert_close(outputs.existence, outputs.existence.mT)
    torch.testing.assert_close(outputs.direction, -outputs.direction.mT)
    torch.testing.assert_close(outputs.confounding, outputs.confounding.mT)
    torch.testing.assert_close(
        network(inputs._replace(values=inputs.values.where(inputs.observed, 3.0))), outputs
    )


def test_mask_without_missing_cells_changes_nothing(network):
    inputs = collate_values(np.random.default_rng(0).normal(size=(200, 4)).cumsum(1))[0].inputs
    masked = inputs._replace(observed=torch.ones_like(inputs.intervened))
    torch.testing.assert_close(network(masked), network(inputs), atol=1e-3, rtol=0)


def test_entropy_statistic_prefers_the_causal_direction():
    rng = np.random.default_rng(0)
    cause = rng.normal(size=1000)
    batch, order = collate_values(np.column_stack([cause, cause + rng.uniform(-2, 2, 1000)]))
    columns = compute_column_statistics(batch.inputs)
    statistics, _ = compute_pair_statistics(columns, torch.ones_like(columns.values))
    assert statistics[0, *order, 6] == -statistics[0, *order.flip(0), 6] > 1


def test_covariances_cover_all_rows_and_correct_for_missing_cells():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(20_000, 3)).cumsum(1)
    batch, order = collate_values(np.where(rng.random(values.shape) < 0.3, np.nan, values))
    assert batch.inputs.values.shape[2] == 2000 and batch.inputs.row_counts.min() > 13_000
    for covariances in batch.inputs.covariances[0]:
        covariances = covariances[::4, ::4][order][:, order]
        correlations = covariances / covariances.diag().outer(covariances.diag()).sqrt()
        np.testing.assert_allclose(correlations.abs(), np.corrcoef(values.T), atol=0.03)


@pytest.mark.parametrize("uses_bfloat16", [False, True])
def test_degenerate_tables_give_finite_gradients(network, uses_bfloat16):
    values = np.random.default_rng(0).normal(size=(24, 6))
    values[:, 0], values[:, 1], values[:12, 3], values[12:, 4] = 0, values[:, 2], np.nan, np.nan
    batch, _ = collate_values(values)
    with torch.autocast("cpu", torch.bfloat16, uses_bfloat16):
        outputs = network(batch.inputs)
    loss, _ = DiscoveryObjective().compute_loss(outputs, batch)
    assert all(each.isfinite().all() for each in torch.autograd.grad(loss, network.parameters()))


def test_sampled_knowledge_is_true():
    prior = RealisticPrior(block=3, max_rows=100)
    batches = [batch for step in range(20) for batch in sample_batches(prior, RECIPE, step)]
    assert any(batch.inputs.knowledge.any() for batch in batches)
    for batch in batches:
        knowledge = batch.inputs.knowledge
        assert batch.adjacency[knowledge > 0].all() and not batch.adjacency[knowledge < 0].any()


def test_interrupted_training_ends_with_the_same_weights(monkeypatch):
    config = DiscoveryConfig(rounds=1, recipe=RECIPE)
    loop.train_discovery(config, Path("whole"), device="cpu")

    def sample_until_step_2(prior, recipe, step):
        if step == 2:
            raise KeyboardInterrupt
        return sample_batches(prior, recipe, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "CHECKPOINT_SECONDS", -1)
        patch.setattr(loop, "sample_batches", sample_until_step_2)
        loop.train_discovery(config, Path("resumed"), device="cpu")
    assert checkpoint.load_state(Path("resumed"))["step"] == 2
    curve = loop.train_discovery(config, Path("resumed"), device="cpu")
    assert curve["step"].tolist() == [0, 1, 2, 3, 4] and not curve["skipped_batches"].any()
    whole, resumed = (load_network(Path(name)).state_dict() for name in ("whole", "resumed"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    assert whole["heads.weight"].any()


def test_command_continues_from_a_model_and_stops_on_time(cli):
    command = "train-discovery --batch-size 1 --max-variables 5 --validation-tables 2"
    first = cli.json(f"{command} --rounds 1 --initial random --steps 2 --out first")
    second = cli.json(f"{command} --rounds 1 --initial first --seconds 1e-6 --out second")
    assert (first["step"], second["step"]) == (2, 1)
    assert pd.read_csv("second/curve.csv")["val_loss"][0] == first["val_loss"]
    cli.run("simulate --variables 4 --out t.csv")
    assert cli.json("discover t.csv --run second")["probe"] == "model second"
    Path("second/weights.safetensors").write_bytes(b"damaged")
    assert "absent or damaged" in cli.expect_error("discover t.csv --run second")
    assert "--rounds 2" in cli.expect_error(f"{command} --rounds 2 --initial first")
    assert "holds another" in cli.expect_error(f"{command} --rounds 1 --initial random --out first")
