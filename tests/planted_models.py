"""Hand-built models with known mechanisms. `--encoder planted_models:create_encoder` loads one."""

import torch
from torch import nn

import probekit


class Residual(nn.Module):
    """Adds `mlp(cells)`, whose matrix is given as {(input channel, output channel): weight}."""

    def __init__(self, entries):
        super().__init__()
        self.mlp = nn.Linear(4, 4, bias=False)
        self.mlp.weight.data.zero_()
        for (source, target), weight in entries.items():
            self.mlp.weight.data[target, source] = weight

    def forward(self, cells):
        return cells + self.mlp(cells)


class Circuit(nn.Module):
    """The value starts in channel 0. The head reads channel 2 of column 0 as the class's logit."""

    def __init__(self, *blocks):
        super().__init__()
        self.embedding = nn.Linear(1, 4, bias=False)
        self.embedding.weight.data = torch.eye(4, 1)
        self.blocks = nn.Sequential(*map(Residual, blocks))

    def forward(self, values):
        return self.blocks(self.embedding(values[..., None]))


def predict(module, values, labels):
    logits = module(values)[:, labels.shape[1] :, 0, 2]
    return torch.stack([-logits, logits], -1)


def wrap_circuit(*blocks):
    return probekit.ModuleEncoder(
        Circuit(*blocks),
        ["embedding", "blocks.*"],
        parts={"mlp": "mlp"},
        predict=predict,
        device="cpu",
    )


class Transformer(nn.Module):
    """Attention within rows, then within columns, then a wider layer with one token per row."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(2, 8)
        self.within_rows, self.within_columns = (
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)
        )
        self.pooled = nn.Linear(8, 12)

    def forward(self, values, flags):
        table_count, row_count, _ = values.shape
        cells = self.embedding(torch.stack([values, flags.float()], -1))
        cells = self.within_rows(cells.flatten(0, 1)).unflatten(0, (table_count, row_count))
        cells = self.within_columns(cells.transpose(1, 2).flatten(0, 1))
        return self.pooled(cells.unflatten(0, (table_count, -1)).mean(1)).relu_()


def create_encoder():
    return probekit.ModuleEncoder(
        Transformer(),
        layers=["embedding", "within_*", "pooled"],
        forward=lambda module, batch: module(batch.values, batch.intervened),
        device="cpu",
    )
