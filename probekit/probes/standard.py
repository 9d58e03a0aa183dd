"""The paper's probe: learned tokens and a decoder that reads one layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from probekit.compilation import compile_dynamic
from probekit.probes.base import Activations, Probe, ProbeSetup
from probekit.probes.decoder import DecoderLayer
from probekit.probes.head import EdgeHead, QueryTokens
from probekit.probes.whitening import Whitening


class StandardProbe(Probe):
    is_pure = True

    def __init__(self, setup: ProbeSetup) -> None:
        super().__init__(setup)
        self.options = options = setup.options
        self.input_layers = self.list_input_layers(setup)
        self.layers = tuple(sorted(set(self.input_layers)))
        self.max_variables = options.max_variables
        self.whitenings: Any = nn.ModuleList(Whitening(setup.width) for _ in self.layers)
        self.queries = QueryTokens(setup, options.max_variables)
        self.decoder = nn.ModuleList(
            DecoderLayer(setup.width, options.attention) for _ in self.input_layers
        )
        self.head = EdgeHead(setup.width)

    @staticmethod
    def list_input_layers(setup: ProbeSetup) -> list[int]:
        """Return the encoder layer that each decoder layer reads."""
        return [setup.layer] * setup.options.get_depth(setup.layer)

    def calibrate(self, sample: Sequence[Activations]) -> None:
        for layer, whitening in zip(self.layers, self.whitenings, strict=True):
            if self.options.whiten:
                whitening.fit([activations[layer] for activations in sample])

    def _prepare_cells(self, cells_BRVW: Tensor, whitening: Any) -> tuple[Tensor, Tensor | None]:
        """Return the cells [B, V, R, W], and the decoder layers' `context`."""
        if self.options.whiten:
            cells_BRVW = (cells_BRVW - whitening.mean) @ whitening.basis
        cells_BVRW = cells_BRVW.transpose(1, 2).contiguous()
        if self.options.attention == "cross":
            return cells_BVRW, cells_BVRW.mean(2)
        return cells_BVRW, cells_BRVW.contiguous() if self.options.attention == "cells" else None

    def forward(self, activations: Activations) -> Tensor:
        cells = {
            layer: self._prepare_cells(activations[layer], whitening)
            for layer, whitening in zip(self.layers, self.whitenings, strict=True)
        }
        queries = self.queries(*cells[self.layers[0]][0].shape[:2]).contiguous()
        run_layer = DecoderLayer.forward
        if self.is_compiled and self.training and len(queries) > 1:
            context_axis_count = 3 if self.options.attention == "cells" else 2
            run_layer = compile_dynamic(run_layer, 0, 2, 2, context_axis_count)
        for layer, decoder_layer in zip(self.input_layers, self.decoder, strict=True):
            queries = run_layer(decoder_layer, queries, *cells[layer])  # type: ignore[arg-type]
        return self.head(queries)
