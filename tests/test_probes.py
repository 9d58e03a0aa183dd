import numpy as np
import pytest
import torch
from einops import rearrange
from torch.nn.functional import scaled_dot_product_attention

from probekit import Activations, ProbekitError, ProbeSetup, make_job
from probekit.devices import fork_rng
from probekit.probes.decoder import CellAttention, RowAttention, VariableAttention
from probekit.probes.options import ProbeOptions
from probekit.probes.registry import resolve_probe
from probekit.probes.whitening import Whitening
from probekit.training.graph_objective import (
    GraphObjective,
    compute_cyclicity,
    compute_edge_loss,
    compute_spectral_radius,
)


@pytest.fixture(autouse=True)
def seed_generators():
    with fork_rng(0):
        yield


def build_probe(name, layer, width=16, encoder=None, **options):
    return resolve_probe(name)(ProbeSetup(layer, width, lambda: encoder, ProbeOptions(**options)))


@pytest.mark.parametrize("attention", ["self", "cross", "cells"])
def test_standard_parameter_count(attention):
    probe = build_probe("standard", 6, 192, attention=attention)
    assert 3.6e6 <= sum(parameter.numel() for parameter in probe.parameters()) <= 3.7e6


def test_depth_is_fixed_unless_tied_to_the_layer():
    assert [len(build_probe("standard", layer).decoder) for layer in (0, 2, 9)] == [4, 4, 4]
    assert [len(build_probe("standard", n, depth="layer").decoder) for n in (0, 2, 9)] == [4, 2, 9]
    assert build_probe("evolving", 3).input_layers == [1, 2, 3]


@pytest.mark.parametrize("name", ["evolving", "no-decoder"])
def test_probes_that_need_blocks_refuse_layer_0(name):
    with pytest.raises(ProbekitError, match="`layer` 1 or more"):
        build_probe(name, 0)


def compute_reference_attention(module, queries, others):
    parts = module.query(queries), module.key(others), module.value(others)
    heads = (rearrange(part, "... n (h d) -> ... h n d", h=module.heads) for part in parts)
    return module.out(rearrange(scaled_dot_product_attention(*heads), "... h n d -> ... n (h d)"))


def test_decoder_attention_equals_reference():
    queries, cells = torch.randn(2, 3, 5, 64), torch.randn(2, 3, 11, 64)
    rows, variables = RowAttention(64), VariableAttention(64)
    torch.testing.assert_close(
        rows(queries, cells)[0], compute_reference_attention(rows, rows.norm(queries), cells)
    )
    by_token, averages = variables.norm(queries).transpose(1, 2), cells.mean(2)
    for context, others in (None, by_token), (averages, averages[:, None].expand(-1, 5, -1, -1)):
        expected = compute_reference_attention(variables, by_token, others).transpose(1, 2)
        torch.testing.assert_close(variables(queries, context), expected)


def test_linear_pairs_cells_within_a_row():
    probe, cells = build_probe("linear", 1), torch.randn(1, 9, 3, 16)
    torch.nn.init.normal_(probe.pairing)
    expected = torch.einsum("briv,vw,brjw->bij", cells, probe.pairing, cells) / 9 + probe.bias
    torch.testing.assert_close(probe(Activations({1: cells}, 3)), expected, atol=1e-4, rtol=0)


def test_whitening_approximates_identity_covariance():
    cells, whitening = torch.randn(5000, 4) @ (torch.eye(4) + 0.3) * 50 + 7, Whitening(4)
    whitening.fit([cells])
    covariance = torch.cov(((cells - whitening.mean) @ whitening.basis).T)
    torch.testing.assert_close(covariance, torch.eye(4), atol=0.03, rtol=0)


@pytest.mark.parametrize("size", [2, 5, 20])
def test_spectral_radius_and_gradient_match_eigenvalues(size):
    matrices = (torch.rand(20, size, size) * (1 - torch.eye(size))).requires_grad_()
    radius = compute_spectral_radius(matrices)
    expected = np.abs(np.linalg.eigvals(matrices.detach().numpy())).max(1)
    np.testing.assert_allclose(radius.detach(), expected, rtol=1e-3)
    exact = torch.linalg.eigvals(matrices).real.amax(1)
    actual, expected = (torch.autograd.grad(each.sum(), matrices)[0] for each in (radius, exact))
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0.02)


def test_spectral_radius_is_zero_for_dag():
    chain = torch.diag(torch.ones(4), 1)[None]
    assert compute_spectral_radius(chain).item() == 0
    chain[0, 4, 0] = 1
    assert compute_cyclicity(40 * chain - 20).item() == pytest.approx(1, abs=1e-3)


def test_edge_loss_masks_diagonal_and_balances_classes():
    truth, logits = torch.zeros(1, 3, 3), torch.full((1, 3, 3), -1.0) + 50 * torch.eye(3)
    truth[0, 0, 1] = 1
    gap, edge = np.logaddexp(0, -1), np.logaddexp(0, 1)
    assert compute_edge_loss(logits, truth).item() == pytest.approx((5 * gap + edge) / 6)
    assert compute_edge_loss(logits, truth, balanced=True).item() == pytest.approx(
        5 * (gap + edge) / 6
    )


def test_penalty_schedule_scales_with_step_count():
    short, long = (GraphObjective(make_job(steps=steps)) for steps in (100, 2000))
    initial_mu = short.mu.item()
    for objective in short, long:
        for step in range(objective.config.steps):
            objective.observe(torch.tensor([0, 0.5]))
            objective.finish_step(step)
    assert short.mu > initial_mu
    assert short.lam.item() == pytest.approx(long.lam.item()) and short.lam > 0


def test_cell_attention_equals_reference_on_gathered_cells():
    module, queries, cells = CellAttention(64), torch.randn(2, 3, 5, 64), torch.randn(2, 11, 3, 64)
    weights, normed = torch.randn(2, 3, 5, 11).softmax(-1), module.norm(queries)
    others = torch.einsum("bvqr,bruw->bvquw", weights, cells) + normed.transpose(1, 2)[:, None]
    expected = compute_reference_attention(module, normed[..., None, :], others)[..., 0, :]
    torch.testing.assert_close(module(queries, cells, weights), expected)


def test_paper_preset_does_not_whiten():
    sample = [Activations({2: 50 * torch.randn(1, 40, 3, 16)}, 3)]
    for preset, is_whitened in ("cpu", True), ("paper", False):
        probe = build_probe("standard", 2, **make_job(preset=preset).options.model_dump())
        before = probe(sample[0])
        probe.calibrate(sample)
        assert torch.equal(probe(sample[0]), before) != is_whitened
