"""The label loss and the masked loss of a TabPFN network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from probekit.models.tabpfn.blocks import fuse_feature_attention, run_block
from probekit.models.tabpfn.checkpoints import Network
from probekit.models.tabpfn.embedding import (
    count_thinking_rows,
    embed,
    group_features,
    group_variables,
)
from probekit.training.objective import Objective
from probekit.training.pretraining_batches import BIN_COUNT, LabelBatch, MaskedBatch


class PretrainingModel(nn.Module):
    """A network, with a linear head for hidden cells on each of `masked_layers`."""

    def __init__(self, network: Network, masked_layers: Sequence[int] = ()) -> None:
        super().__init__()
        self.network = network
        self.heads = nn.ModuleDict(
            {str(n): nn.Linear(network.emsize, BIN_COUNT) for n in masked_layers}
        )
        self.blocks = list(network.blocks)  # a plain list registers no parameter again
        self.is_compiled = False

    def accelerate(self, compute: str, *, is_compiled: bool) -> None:
        """Prepare the blocks for the format `compute`. Call it once the model is on its device."""
        self.is_compiled = is_compiled
        if compute == "float16":
            device = next(self.parameters()).device
            self.blocks = list(fuse_feature_attention(self.network.blocks, device))

    def forward(self, batch: LabelBatch | MaskedBatch) -> Tensor:
        """Return class logits [B, M, classes], or each head's logits [heads, B, K, bins]."""
        return (
            self._predict_labels(batch)
            if isinstance(batch, LabelBatch)
            else self._predict_cells(batch)
        )

    def _predict_labels(self, batch: LabelBatch) -> Tensor:
        network, labels_BN = self.network, batch.train_labels_BN
        groups = group_features(batch.features_BRC, network.features_per_group)
        codes = batch.column_codes if network.architecture_name == "tabpfn_v2" else None
        cells = embed(network, groups, labels_BN, codes)
        train_row_count = count_thinking_rows(network) + labels_BN.shape[1]
        for block in self.blocks:
            cells = run_block(block, cells, train_row_count, is_compiled=self.is_compiled)
        logits = network.output_projection(cells[:, train_row_count:, -1]).float()
        classes = torch.arange(network.n_out, device=logits.device)
        return logits.masked_fill(classes > labels_BN.amax(1)[:, None, None], -1e4)

    def _predict_cells(self, batch: MaskedBatch) -> Tensor:
        groups = group_variables(batch.values_BRV, batch.intervened_BRV, 2)
        cells = embed(self.network, groups, groups.new_zeros(groups.shape[:2]), batch.column_codes)
        indices = batch.cell_indices_BK[..., None].expand(-1, -1, cells.shape[-1])
        outputs = []
        for layer, block in enumerate(self.blocks[: max(map(int, self.heads))], 1):
            cells = run_block(block, cells, cells.shape[1], is_compiled=self.is_compiled)
            if str(layer) in self.heads:
                outputs.append(self.heads[str(layer)](cells.flatten(1, 2).gather(1, indices)))
        return torch.stack(outputs).float()


class PretrainingObjective(Objective):
    """The weighted cross-entropy of test rows' labels and of hidden cells' quantile bins."""

    metric_names = ("loss", "label_loss", "masked_loss")

    def compute_loss(
        self, outputs: Tensor, batch: LabelBatch | MaskedBatch
    ) -> tuple[Tensor, Tensor]:
        zero = outputs.new_zeros(())
        if isinstance(batch, LabelBatch):
            losses = cross_entropy(outputs.mT, batch.test_labels_BM, reduction="none")
            loss = (losses * batch.weights_BM).sum()
            return loss, torch.stack([loss, loss, zero])
        bins = batch.bins_BK.expand(len(outputs), -1, -1)
        losses = cross_entropy(outputs.flatten(0, 2), bins.flatten(), reduction="none")
        loss = (losses.view_as(bins) * batch.weights_BK).sum() / len(outputs)
        return loss, torch.stack([loss, zero, loss])
