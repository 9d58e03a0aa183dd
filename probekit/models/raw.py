"""The control with no model."""

import numpy as np
import torch

from probekit.data.batch import TableBatch
from probekit.models.base import Encoder
from probekit.models.hooks import HookRunner
from probekit.models.metadata import RAW_DEPTH, EncoderInfo


class RawEncoder(Encoder):
    """Each cell's z-score and flag, under a fixed projection to `width` channels.

    Every layer is the same and the label is ignored, so any probe's command runs on it unchanged.
    """

    accepts_missing = False

    def __init__(self, width: int, device: torch.device) -> None:
        name = f"raw:{width}"
        super().__init__(
            EncoderInfo(name=name, spec=name, weights=name, width=width, depth=RAW_DEPTH), device
        )
        projection = np.random.default_rng(0).normal(size=(2, width))
        self._projection = torch.tensor(projection, dtype=torch.float32, device=device)

    def run(self, batch: TableBatch, runner: HookRunner) -> None:
        cells_BRVW = torch.stack([batch.values, batch.intervened], -1) @ self._projection
        for point in runner.points:
            runner.visit(point, cells_BRVW)
