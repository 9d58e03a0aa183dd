"""The probe whose tokens go through the frozen encoder as test rows."""

import torch
from torch import Tensor

from probekit.errors import ProbekitError
from probekit.probes.base import Activations, Probe, ProbeSetup
from probekit.probes.head import EdgeHead, QueryTokens


class NoDecoderProbe(Probe):
    """Only the tokens and the head learn. Block k reads layer k-1 of the table's own rows."""

    is_pure = True

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__(setup)
        if setup.layer == 0:
            raise ProbekitError("no-decoder runs blocks 1 to `layer`. Choose `layer` 1 or more.")
        encoder = setup.encoder()
        if not hasattr(encoder, "run_test_rows"):
            raise ProbekitError(f"no-decoder needs blocks, and {encoder.info.name} has none.")
        self.run_test_rows = encoder.run_test_rows
        self.layers = tuple(range(setup.layer))
        self.max_variables = setup.options.max_variables
        self.queries = QueryTokens(setup, setup.options.max_variables)
        self.target_queries = QueryTokens(setup, 1)
        self.head = EdgeHead(setup.width)

    def make_test_rows(self, activations: Activations) -> Tensor:
        """[B, Q, T, W]: the learned rows, with a target column if the table has one."""
        batch_size, _, token_count, _ = activations.tokens[0].shape
        variables = activations.variables
        columns = [
            self.queries(batch_size, variables),
            self.target_queries(batch_size, token_count - variables),
        ]
        return torch.cat(columns, 1).transpose(1, 2)

    def forward(self, activations: Activations) -> Tensor:
        block_inputs = [activations.tokens[layer] for layer in self.layers]
        decoded_BQTW = self.run_test_rows(self.make_test_rows(activations), block_inputs)
        return self.head(decoded_BQTW[:, :, : activations.variables].transpose(1, 2))
