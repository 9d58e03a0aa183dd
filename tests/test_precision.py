import re

import numpy as np
import pytest
import torch

from probekit import Stream, build_cache, load_encoder, make_job, open_cache, train_probes
from probekit.activations.codec import compress
from probekit.models import precision
from probekit.models.precision import compute_column_errors
from probekit.models.registry import MINI


@pytest.fixture
def set_formats(monkeypatch):
    """Return a function that mocks the CPU's reduced-precision formats."""

    def patch_formats(*formats):
        for module in "models.precision", "training.jobs":
            monkeypatch.setattr(f"probekit.{module}.list_reduced_formats", lambda device: formats)

    return patch_formats


def make_low_variance_tokens():
    """Return tokens whose row-to-row deviation is 1e-3 of their norm, except for one outlier."""
    generator = torch.Generator().manual_seed(0)
    cells = torch.randn(3, 32, generator=generator) + 1e-3 * torch.randn(
        50, 3, 32, generator=generator
    )
    cells[0] += 10
    return cells


def test_column_error_detects_loss_that_global_norm_misses():
    exact = make_low_variance_tokens()
    rounded = exact.bfloat16().float()
    assert (rounded - exact).norm() / exact.norm() < 0.003
    assert compute_column_errors(rounded, exact).min() > 0.5


@pytest.mark.parametrize(("storage", "tolerance"), [("float16", 0.001), ("int8", 0.01)])
def test_codec_preserves_low_variance_columns(storage, tolerance):
    exact = make_low_variance_tokens()
    assert compute_column_errors(compress(exact, storage).decompress(), exact).max() < tolerance


def test_auto_precision_keeps_embedding_in_float32(set_formats):
    set_formats("bfloat16")
    encoder, reference = (
        load_encoder("mini", precision=p, device="cpu") for p in ("auto", "float32")
    )
    assert encoder.precision.compute == "bfloat16"
    assert 0 < encoder.precision.bfloat16_error < precision.TOLERANCE
    values = np.random.default_rng(0).normal(size=(20, 3))
    reduced, exact = encoder.activations(values), reference.activations(values)
    assert torch.equal(reduced[0], exact[0])
    assert 0 < compute_column_errors(reduced[3], exact[3]).max() < 0.02


def test_float32_fallback_records_error_in_manifest(tiny_path, set_formats):
    set_formats("bfloat16")
    content = torch.load(tiny_path)
    content["state_dict"]["encoder.5.layer.weight"] *= 1e-3  # rows now barely differ
    torch.save(content, "low_variance.ckpt")
    manifest = build_cache(load_encoder("low_variance.ckpt"), [1], train=1, val=0, test=0).manifest
    assert manifest.precision.compute == "float32"
    assert manifest.precision.bfloat16_error > precision.TOLERANCE


def test_extended_cache_keeps_precision(tiny, tiny_path, small_prior, tiny_cache):
    build_cache(tiny, out="cache", prior=small_prior, train=1, val=0, test=0)
    reduced = load_encoder(tiny_path, precision="bfloat16")
    cache = build_cache(reduced, out="cache", prior=small_prior, train=2)
    assert cache.precision.compute == "float32"
    expected = tiny_cache.activations("train", 1, 3)
    torch.testing.assert_close(cache.activations("train", 1, 3), expected, atol=5e-4, rtol=1e-3)


def test_float16_overflow_falls_back_to_bfloat16(set_formats):
    set_formats("float16", "bfloat16")
    content = torch.load(MINI)
    content["state_dict"] = {
        k: v for k, v in content["state_dict"].items() if not re.match(r"blocks\.[1-9]", k)
    }
    content["config"]["nlayers"] = 1
    for name, factor in ("v", 1e6), ("out", 1e-6):  # the same function, but float16 overflows
        content["state_dict"][
            f"blocks.0.per_column_attention_between_cells.{name}_projection.weight"
        ] *= factor
    torch.save(content, "large.ckpt")
    selected = load_encoder("large.ckpt", device="cpu").precision
    assert selected.compute == "bfloat16" and selected.float16_error > precision.TOLERANCE


def test_bfloat16_cache_is_used_in_float32_on_a_device_without_bfloat16(
    tiny_path, small_prior, set_formats, monkeypatch
):
    set_formats()
    encoder = load_encoder(tiny_path, precision="bfloat16", device="cpu")
    build_cache(encoder, [2], out="cache", prior=small_prior, train=2, val=2, test=2)
    dtypes = set()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda _, __, output: dtypes.add(output.dtype) if torch.is_tensor(output) else None
    ):
        train_probes(
            Stream.after(open_cache("cache")), [make_job("standard", 2, steps=2)], device="cpu"
        )
        extended = build_cache(
            load_encoder(tiny_path, device="cpu"), out="cache", prior=small_prior, train=3
        )
    assert dtypes == {torch.float32} and extended.precision.compute == "bfloat16"
