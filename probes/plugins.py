"""A model, a prior, a target and a probe, outside the package. See docs/plugins.md."""

import numpy as np
import torch
from torch import Tensor, nn

import probekit


def create_encoder() -> probekit.ModuleEncoder:
    """Two layers that act on each cell. A real function would load trained weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 8), nn.Sequential(nn.GELU(), nn.Linear(8, 12)))
    return probekit.ModuleEncoder(
        model,
        layers=["0", "1"],  # module paths, with outputs [tables, rows, variables, width]
        forward=lambda module, batch: module(batch.values[..., None]),
        name="cell-mlp",
    )


class SkewPrior(probekit.BasePrior):
    """Columns with their own skews, of which one random pair is linked."""

    row_count: int = 100
    variable_count: int = 5

    def sample(self, rng: np.random.Generator) -> probekit.Table:
        skews = rng.uniform(-0.8, 0.8, self.variable_count)
        z_scores = rng.normal(size=(self.row_count, self.variable_count))
        cause, effect = rng.permutation(self.variable_count)[:2]
        z_scores[:, effect] = 0.8 * z_scores[:, cause] + 0.6 * z_scores[:, effect]
        adjacency = np.zeros((self.variable_count, self.variable_count), dtype=bool)
        adjacency[cause, effect] = True
        values = np.expm1(skews * z_scores) / skews
        intervened = np.zeros(values.shape, dtype=bool)
        return probekit.Table(values, intervened, adjacency, ground_truth={"skews": skews})


skew = probekit.Target(
    level="variable", kind="continuous", compute=lambda table: table.ground_truth["skews"]
)


class MLPProbe(probekit.Probe):
    """A hidden layer on each cell, then the mean over rows, or for pairs the covariance."""

    class Options(probekit.ProbeOptions):
        hidden_width: int = 32

    def __init__(self, setup: probekit.ProbeSetup) -> None:
        super().__init__(setup)
        self.is_pairwise = setup.target.level == "pair"
        self.hidden = nn.Sequential(nn.Linear(setup.width, setup.options.hidden_width), nn.GELU())
        self.output = nn.Linear(setup.options.hidden_width, setup.target.output_count)

    def forward(self, activations: probekit.Activations) -> Tensor:
        cells = activations[self.layers[0]]  # [tables, rows, variables, width]
        hidden = self.hidden(cells)
        features = hidden.mean(1)
        if self.is_pairwise:
            centered = hidden - features[:, None]
            features = torch.einsum("briw,brjw->bijw", centered, centered) / cells.shape[1]
        return self.output(features).squeeze(-1)
