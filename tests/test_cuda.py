"""The CUDA path against the CPU's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import probekit
from probekit.analysis.interventions import fit_role_codes, intervene
from probekit.analysis.roles import draw_role_task
from probekit.devices import list_reduced_formats
from probekit.models.precision import TOLERANCE, measure_error
from probekit.probes.registry import PROBES
from probekit.progress import Reporter

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("spec", ["mini", "random:tabpfn-v2", "random:tabpfn-v2.5"])
def test_cuda_activations_equal_cpu(spec, batch):
    cpu, gpu = (
        probekit.load_encoder(spec, precision="float32", device=device).activations(*batch, [0, 6])
        for device in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu, cpu, atol=1e-3, rtol=0, check_device=False)


def test_mini_passes_the_check_in_every_reduced_format():
    encoder = probekit.load_encoder("mini", device="cuda")
    assert encoder.precision.compute == "float16"
    for compute in list_reduced_formats(encoder.device):
        assert 0 < measure_error(encoder, compute) < TOLERANCE


@pytest.mark.parametrize("token_count", [2, 16, 21, 64])
def test_short_attention_and_gradient_equal_torch(token_count):
    from probekit.models.tabpfn.short_attention import attend

    generator = torch.Generator("cuda").manual_seed(0)
    qkv = torch.randn(37, token_count, 3 * 64, device="cuda", generator=generator).half()
    exact = qkv.float().requires_grad_()
    heads = exact.view(37, token_count, 3, 2, 32).permute(2, 0, 3, 1, 4)
    expected = scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    actual = attend(qkv.requires_grad_(), 2)
    for output in expected, actual:
        output.sin().sum().backward()
    torch.testing.assert_close(actual.float(), expected, atol=5e-3, rtol=0)
    torch.testing.assert_close(qkv.grad.float(), exact.grad, atol=1e-2, rtol=0)


def test_graphed_steps_equal_eager_steps_and_never_synchronize(small_prior, monkeypatch):
    class SynchronizationGuard(Reporter):
        def advance(self, task, done, total, detail=""):
            torch.cuda.set_sync_debug_mode("error" if 40 <= done < 55 else "default")

    encoder = probekit.load_encoder("mini", precision="float32", device="cuda")
    stream = probekit.Stream(encoder, small_prior, val=4, test=4)
    settings = {"steps": 60, "tokens": 4, "validations": 1, "learning_rate": 1e-3}
    jobs = [probekit.make_job(probe, 2, **settings) for probe in ("standard", "linear")]
    losses = []
    for threshold in 1, 1000:
        monkeypatch.setattr("probekit.compilation._MIN_STEPS_FOR_GRAPHS", threshold)
        try:
            runs = probekit.train_probes(
                stream, jobs, out=f"{threshold}", workers=2, reporter=SynchronizationGuard()
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")
        losses.append([pd.read_csv(run / "curve.csv")["val_loss"].item() for run in runs])
    np.testing.assert_allclose(*losses, rtol=1e-3)


def test_dropout_is_seeded(tiny_path, small_prior):
    Path("noisy.py").write_text(
        "import torch\nfrom probekit.probes.linear import LinearProbe\n"
        "class Noisy(LinearProbe):\n    def forward(self, activations):\n"
        "        return torch.dropout(super().forward(activations), 0.5, self.training)\n"
    )
    stream = probekit.Stream(probekit.load_encoder(tiny_path), small_prior, val=4, test=4)
    job = probekit.make_job("noisy:Noisy", 2, steps=5, validations=1)
    runs = [probekit.train_probes(stream, [job], out=out, workers=0)[0] for out in "ab"]
    np.testing.assert_allclose(
        *(pd.read_csv(run / "curve.csv")["train_loss"] for run in runs), rtol=1e-5
    )


def test_probes_trained_on_a_gpu_cache_predict_the_same_on_the_cpu(tiny_path, small_prior):
    encoder = probekit.load_encoder(tiny_path, device="cuda")
    cache = probekit.build_cache(encoder, out="cache", prior=small_prior, train=16, val=4, test=4)
    jobs = [probekit.make_job(probe, 2, steps=6, tokens=4, validations=1) for probe in PROBES]
    table = cache.table("test", 0)
    for run in probekit.train_probes(probekit.Stream.after(cache), jobs, device="cuda", workers=2):
        cpu, gpu = (
            probekit.load_probe(run, device=device).predict(table.values, table.intervened)
            for device in ("cpu", "cuda")
        )
        np.testing.assert_allclose(gpu, cpu, atol=2e-3)


@pytest.mark.filterwarnings("ignore:The probe was trained")
def test_cuda_discovery_equals_cpu():
    table = probekit.Prior().table("test", 2)
    cpu, gpu = (
        probekit.discover(table.values, table.intervened, device=d) for d in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu.probabilities, cpu.probabilities, atol=0.01)


def test_cuda_interventions_equal_cpu():
    values_by_device = []
    for device in "cpu", "cuda":
        model = probekit.load_model("mini", device=device)
        *fitted, tested = (draw_role_task(model, "val", index, rows=60) for index in range(9))
        rows = intervene(model, tested, fit_role_codes(model, fitted, [2]))
        values_by_device.append([row["value"] for row in rows])
    np.testing.assert_allclose(*values_by_device, atol=5e-3)


def test_pretraining_and_degrading_run(cli):
    cli.run("pretrain --steps 5 --layers 2 --objective joint --workers 2 --out small")
    assert probekit.load_encoder("small/model.ckpt", device="cpu").info.depth == 2
    worse = cli.json("degrade --encoder mini --accuracy 0.6 --device cuda")
    assert worse["accuracy"] <= 0.6 < worse["before"]
