import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression

from probekit import Activations, ProbeSetup, WidePrior, load_encoder
from probekit.data.preprocessing import standardize
from probekit.devices import fork_rng
from probekit.probes import regression
from probekit.probes.cell_reader import CellReader
from probekit.probes.relational import RelationalProbe


def compute_residuals(target, inputs, weights):
    return target - LinearRegression().fit(inputs, target, weights).predict(inputs)


def test_evidence_equals_partial_correlation():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(200, 4)) @ rng.normal(size=(4, 4)), rng.random((4, 200))
    penalties = torch.full((1, 4, 4), 1e6)
    penalties[0, [0, 1], 3] = 0
    fit = regression.regress(
        torch.tensor(values.T[None, :, None]),
        torch.tensor(weights[None]),
        penalties,
        min_penalty=1e-11,
    )
    for cause, given in (0, [1]), (1, [0]), (2, [0, 1]):
        residuals = [
            compute_residuals(values[:, each], values[:, given], weights[3]) for each in (cause, 3)
        ]
        covariance = np.cov(residuals, aweights=weights[3])
        expected = abs(covariance[0, 1]) / np.sqrt(covariance.diagonal().prod())
        assert fit.evidence[0, cause, 3, 0] / 2 == pytest.approx(expected, abs=1e-3)
    expected = values[:, 3] - compute_residuals(values[:, 3], values[:, :2], weights[3])
    np.testing.assert_allclose(fit.fitted[0, 3], expected, atol=1e-3)


@pytest.mark.parametrize("spec", ["mini", "raw:8"])
def test_cell_reader_inverts_layer_0(spec):
    encoder, prior = load_encoder(spec, precision="float32", device="cpu"), WidePrior(block=1)
    tables = [
        t for t in map(prior.table, ["val"] * 40, range(40), strict=True) if t.values.size < 3000
    ]
    tokens = [encoder.activations(t.values[None], t.intervened[None], [0])[0] for t in tables]
    reader = CellReader(encoder.info.width, 0)
    reader.fit(tokens[:8], tables[:8])
    for cells, table in zip(tokens[8:], tables[8:], strict=True):
        values, flags = reader(cells)[0].permute(2, 1, 0).double().numpy()
        assert np.array_equal(flags, table.intervened)
        np.testing.assert_allclose(standardize(values), standardize(table.values), atol=1e-4)


@pytest.mark.parametrize("layer", [0, 2])
def test_permutation_equivariance_and_chunk_invariance(layer, monkeypatch):
    with fork_rng(0):
        probe, tokens = (
            RelationalProbe(ProbeSetup(layer, 8, None)).eval(),
            torch.randn(2, 700, 5, 8),
        )
        rows, order = torch.randperm(700), torch.randperm(5)
    logits = probe(Activations({layer: tokens}, 5))
    assert logits.std() > 0.05
    monkeypatch.setitem(regression._CELLS_PER_CHUNK, "cpu", 1)
    permuted = probe(Activations({layer: tokens[:, rows][:, :, order]}, 5))
    torch.testing.assert_close(permuted, logits[:, order][:, :, order], atol=5e-3, rtol=0)


def test_bfloat16_accuracy_and_gradients():
    with fork_rng(0):
        probe, tokens = RelationalProbe(ProbeSetup(2, 8, None)), torch.randn(2, 60, 4, 8)
    exact = probe(Activations({2: tokens}, 4))
    with torch.autocast("cpu", torch.bfloat16):
        reduced = probe(Activations({2: tokens}, 4))
    torch.testing.assert_close(reduced, exact, atol=0.25, rtol=0)
    reduced.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in probe.parameters())


def test_degenerate_tables_give_finite_logits_and_gradients():
    with fork_rng(0):
        probe, cells = RelationalProbe(ProbeSetup(0, 8, None)), torch.randn(1, 9, 6, 2)
    cells[..., 1] = cells[..., 1] > 1
    cells[0, 0, :, 0], cells[0, 1], cells[0, 3, :, 1] = 0, cells[0, 2], 1
    probe.compute_logits(cells).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in probe.parameters())
