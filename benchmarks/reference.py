"""tabpfn's unmodified model with forward hooks: the reference for correctness and speed."""

from pathlib import Path

import numpy as np
import torch
from tabpfn.model_loading import load_model


def write_random_checkpoint(path, *, width=192, layers=12, heads=6, seed=0):
    """Write random weights with the official v2 checkpoint's keys and, by default, its shape."""
    generator = torch.Generator().manual_seed(seed)

    def sample_uniform(*shape, fan_in):
        return (2 * torch.rand(shape, generator=generator) - 1) / fan_in**0.5

    def sample_linear(name, fan_out, fan_in, bias=True):
        weight = {f"{name}.weight": sample_uniform(fan_out, fan_in, fan_in=fan_in)}
        return weight | ({f"{name}.bias": sample_uniform(fan_out, fan_in=fan_in)} if bias else {})

    weights = (
        sample_linear("encoder.5.layer", width, 4, bias=False)
        | sample_linear("y_encoder.2.layer", width, 2)
        | sample_linear("feature_positional_embedding_embeddings", width, width // 4)
        | sample_linear("decoder_dict.standard.0", 4 * width, width)
        | sample_linear("decoder_dict.standard.2", 10, 4 * width)
    )
    for block in (f"transformer_encoder.layers.{layer}" for layer in range(layers)):
        weights |= sample_linear(f"{block}.mlp.linear1", 4 * width, width, bias=False)
        weights |= sample_linear(f"{block}.mlp.linear2", width, 4 * width, bias=False)
        for attention in (f"{block}.self_attn_between_{axis}" for axis in ("features", "items")):
            weights[f"{attention}._w_qkv"] = sample_uniform(
                3, heads, width // heads, width, fan_in=width / 3
            )
            weights[f"{attention}._w_out"] = sample_uniform(
                heads, width // heads, width, fan_in=width
            )
    config = {"emsize": width, "nlayers": layers, "nhead": heads, "features_per_group": 2}
    config |= {"max_num_classes": 10, "num_buckets": 1000}
    torch.save({"state_dict": weights, "config": config}, path)
    return Path(path)


def load_reference_model(path):
    return load_model(path=Path(path), estimator_type="classifier")[0].eval()


def make_reference_features(values, intervened, group=2):
    """Map [tables, rows, variables] to [rows, tables, group × variables]: z-score, flag, zeros."""
    std = values.std(1, keepdims=True)
    z_scores = (values - values.mean(1, keepdims=True)) / np.where(std > 0, std, 1)
    pairs = torch.tensor(np.stack([z_scores, intervened], -1), dtype=torch.float32)
    return torch.nn.functional.pad(pairs, (0, group - 2)).flatten(2).transpose(0, 1)


@torch.no_grad()
def capture_with_hooks(model, values, intervened, layers=None, labels=None):
    """Return {layer: [tables, rows, variables + 1, width]} from a full forward pass."""
    activations = {}

    def record_layer(layer, tensor):
        if layers is None or layer in layers:
            activations[layer] = tensor.clone()

    hooks = [model.blocks[0].register_forward_pre_hook(lambda _, args: record_layer(0, args[0][0]))]
    hooks += [
        block.register_forward_hook(
            lambda _, __, output, layer=layer: record_layer(layer, output[0])
        )
        for layer, block in enumerate(model.blocks, 1)
    ]
    features = make_reference_features(values, intervened, model.features_per_group)
    model(features, torch.zeros(features.shape[:2]) if labels is None else labels)
    for hook in hooks:
        hook.remove()
    return activations
