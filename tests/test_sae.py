from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

import probekit
from probekit import ProbekitError, Stream, load_sae, train_saes
from probekit.models.base import Encoder
from probekit.models.metadata import EncoderInfo
from probekit.progress import Reporter
from probekit.sae.model import SparseAutoencoder
from probekit.sae.splicing import measure_splice
from probekit.training import checkpoint

DIRECTIONS = normalize(torch.randn(17, 12, generator=torch.Generator().manual_seed(0)))


class SuperpositionEncoder(Encoder):
    """A token is one of 16 directions in 12 channels, or with `has_flag` a 17th if intervened."""

    def __init__(self, name, *, has_flag):
        info = EncoderInfo(name=name, spec=name, weights=name, width=12, depth=0)
        super().__init__(info, torch.device("cpu"))
        self.has_flag = has_flag

    def run(self, batch, runner):
        indices = (1e4 * batch.values).long() % 16
        tokens = DIRECTIONS[indices.masked_fill(batch.intervened & self.has_flag, 16)]
        for point in runner.points:
            runner.visit(point, tokens)


def test_planted_feature_is_found_in_the_model_and_not_in_the_control(small_prior):
    source = Stream(SuperpositionEncoder("<planted>", has_flag=True), small_prior, val=8, test=8)
    control = SuperpositionEncoder("control", has_flag=False)
    settings = {"steps": 128, "cells_per_table": 32, "reuse": 16, "learning_rate": 0.02}
    (directory,) = train_saes(source, "0", dictionary_size=32, k=1, control=control, **settings)
    sae = load_sae(directory, device="cpu")
    match = sae.result.matches["intervened"]
    assert sae.result.explained_variance.low > 0.9
    assert match.correlation.low > max(0.9, match.channel_correlation.high)
    assert normalize(sae.decoder_weight)[match.feature] @ DIRECTIONS[16] > 0.9
    assert sae.features["intervened"].idxmax() == match.feature
    assert load_sae(directory / "control").result.matches["intervened"].correlation.high < 0.3
    assert ((sae.encode(DIRECTIONS) > 0).sum(1) == 1).all()
    page = (directory / "report.html").read_text()
    assert (
        "&lt;planted&gt;" in page and "<planted>" not in page and match.correlation.text(2) in page
    )


def test_resumed_sweep_equals_uninterrupted_run(tiny_cache, monkeypatch):
    class Interrupt(Reporter):
        def advance(self, task, done, total, detail=""):
            if done == 25:
                raise KeyboardInterrupt

    monkeypatch.setattr("probekit.sae.loop._SPLICE_TABLE_COUNT", 0)
    settings = {"k": 2, "steps": 30, "cells_per_table": 2, "batch_size": 2, "control": "none"}
    (expected,) = train_saes(tiny_cache, "2.output", **settings)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        train_saes(tiny_cache, "1,2", out="sweep", reporter=Interrupt(), **settings)
    assert torch.load("sweep/2-output-n128-k2/resume.pt")["step"] == 24
    actual = train_saes(tiny_cache, "1,2", out="sweep", **settings)[1]
    torch.testing.assert_close(
        load_sae(actual).state_dict(), load_sae(expected).state_dict(), atol=0, rtol=0
    )
    assert (actual / "curve.csv").read_text() == (expected / "curve.csv").read_text()
    with pytest.raises(ProbekitError, match="steps is 30, not 31"):
        train_saes(tiny_cache, "2", out=actual, **settings | {"steps": 31})


def test_exact_reconstruction_recovers_the_task_loss():
    encoder = probekit.load_encoder("mini", precision="float32", device="cpu")
    autoencoder = SparseAutoencoder(64, 128, 64).requires_grad_(False)
    for weight in autoencoder.encoder_weight, autoencoder.decoder_weight:
        weight.copy_(torch.cat([torch.eye(64), -torch.eye(64)]))
    prior = probekit.Prior(test_variables=[3], test_rows=400, graphs=["scale_free_in"])
    tables = [prior.table("test", index) for index in range(3)]
    losses = measure_splice(encoder, (), autoencoder, "0.output", tables)
    assert losses["ablated"].mean > losses["intact"].mean + 0.1
    assert losses["recovered"].mean == pytest.approx(1, abs=1e-3)


def test_command_trains_control_and_inspect_reads_it(tiny_cache, cli):
    line = f"sae --cache {tiny_cache.directory} --hook-point 1.output --steps 2 --out sae"
    assert "--k" in cli.expect_error(f"{line} --k 9 --dictionary-size 8")
    assert not Path("sae").exists()
    (content,) = cli.json(line)["saes"]
    assert content["control"]["encoder"] == "random:tiny.ckpt"
    assert content["splice"]["spliced"]["mean"] != content["splice"]["intact"]["mean"]
    assert f"{content['explained_variance']['mean']:.3f}" in cli.run("inspect sae --verify").out
