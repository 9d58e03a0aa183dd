"""The compact form in which shards store activations."""

from typing import NamedTuple

import torch
from torch import Tensor

from probekit.activations.checksums import Arrays
from probekit.activations.manifest import Storage

_CENTER_ROW_COUNT = 5


class CompressedActivations(NamedTuple):
    """One layer, as `centre + scale * offsets`. The fields are named as in a shard.

    A column's tokens can differ from row to row by less than float16 resolves. Rounding their
    offsets from a float32 center, and not the tokens themselves, keeps that signal.
    """

    offsets: Tensor  # [..., R, T, W]
    centre: Tensor  # [..., T, W]
    scale: Tensor | None = None  # [..., R, T, 1], for int8

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> CompressedActivations:
        return cls(**{name: torch.from_numpy(array) for name, array in arrays.items()})

    def to_arrays(self) -> Arrays:
        parts = self._asdict().items()
        return {name: tensor.cpu().numpy() for name, tensor in parts if tensor is not None}

    def decompress(self) -> Tensor:
        """Return float32 [..., R, T, W]."""
        tokens = self.offsets.to(torch.float32, copy=True)
        if self.scale is not None:
            tokens.mul_(self.scale)
        return tokens.add_(self.centre.unsqueeze(-3))


def compress(tokens_RTW: Tensor, storage: Storage) -> CompressedActivations:
    # The median of a few rows is cheap, and an outlier does not move it.
    center = tokens_RTW[:: max(1, len(tokens_RTW) // _CENTER_ROW_COUNT)].median(0).values
    offsets = (tokens_RTW - center).contiguous()
    if storage != "int8":
        return CompressedActivations(offsets.to(getattr(torch, storage)), center)
    scale = offsets.abs().amax(-1, keepdim=True).clamp_min_(1e-30) / 127
    return CompressedActivations(offsets.div_(scale).round_().to(torch.int8), center, scale)
