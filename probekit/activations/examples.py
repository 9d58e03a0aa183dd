"""One table with its stored activations."""

from dataclasses import dataclass, field

from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from probekit.activations.codec import CompressedActivations
from probekit.activations.keys import Key, normalize_key
from probekit.data.tables import Table
from probekit.errors import ProbekitError


@dataclass(frozen=True, eq=False)
class Example:
    """One table with its stored activations.

    `example[3]` or `example["3.mlp"]` is float32 [rows, variables, width].

    Attributes:
        table: The values, flags and graph.
    """

    table: Table
    compressed: dict[Key, CompressedActivations] = field(default_factory=dict, repr=False)

    def tokens(self, layer: Key) -> Tensor:
        """Return [rows, tokens, width]: the variables, then the target token if there is one.

        Raises:
            ProbekitError: If `layer`, an index or a hook point's name, was not read.
        """
        if (layer := normalize_key(layer)) not in self.compressed:
            raise ProbekitError(f"This example has layers {list(self.compressed)}, not {layer!r}.")
        return self.compressed[layer].decompress()

    def __getitem__(self, layer: Key) -> Tensor:
        """Return float32 [rows, variables, width]."""
        return self.tokens(layer)[:, : self.table.shape[1]]


# Tables differ in shape, so torch's DataLoader yields each batch as a list of examples.
default_collate_fn_map[Example] = lambda examples, **_: list(examples)
