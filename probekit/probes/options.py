"""The settings of a probe's architecture."""

from typing import Annotated, Literal

from pydantic import Field

from probekit.config import Config
from probekit.data.tables import MAX_VARIABLES

Attention = Literal["self", "cross", "cells"]
BUILT_IN_PROBES = ("standard", "evolving", "no-decoder", "linear", "relational")


def get_tied_depth(layer: int) -> int:
    return layer or 4


class ProbeOptions(Config):
    """The settings of a probe's architecture. Each probe reads those that apply to it.

    Attributes:
        tokens: The decoder's learned tokens for each variable.
        max_variables: The widest table for which the decoder has tokens.
        depth: The decoder's layers. `"layer"` gives it as many as the encoder has run, and 4 at
            layer 0.
        attention: What a token attends to across variables: the other variables' tokens (`self`),
            their row-averaged cells (`cross`), or their tokens plus their cells in the rows that it
            has just attended to (`cells`).
        whiten: Whether the activations are decorrelated first.
        pair_components: The linear probe's number of principal components, for a pair target other
            than a graph.
    """

    V1_FIELDS = "tokens max_variables depth attention"

    tokens: int = Field(30, ge=2, le=1024)
    max_variables: int = Field(20, ge=2, le=MAX_VARIABLES)
    depth: Annotated[int, Field(ge=1, le=48)] | Literal["layer"] = 4
    attention: Attention = "self"
    whiten: bool = True
    pair_components: int = Field(16, ge=1, le=64)

    def get_depth(self, layer: int) -> int:
        return get_tied_depth(layer) if self.depth == "layer" else self.depth
