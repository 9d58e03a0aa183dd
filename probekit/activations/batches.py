"""From examples to batches of activations: stored ones are decompressed, and others encoded."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map

from probekit.activations.codec import CompressedActivations
from probekit.activations.examples import Example
from probekit.activations.keys import Key, format_key, sort_keys, split_keys
from probekit.data.batch import TableBatch, move_to_device
from probekit.data.labels import Label
from probekit.data.tables import Table
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.models.edits import Edit

type TargetFunctions = Mapping[str, Callable[[Table], NDArray[Any]]]
_WIDTH_CHECK_ROW_COUNT = 37  # a prime, which is unlikely to be the size of another axis


class LoadedBatch(NamedTuple):
    """Examples of one shape, on the CPU. `indices` are their positions in the request."""

    indices: list[int]
    tables: TableBatch
    targets: dict[str, Tensor]
    stored: dict[Key, CompressedActivations]


class EncodedBatch(NamedTuple):
    """`tokens[layer]` is float32 [B, R, T, W] and `targets[name]` is [B, ...], on the device."""

    indices: list[int]
    variable_count: int
    targets: dict[str, Tensor]
    tokens: dict[Key, Tensor]


def collate_examples(
    examples: Sequence[Example], label: Label, targets: TargetFunctions | None = None
) -> list[LoadedBatch]:
    """Stack the examples of each shape. Variables are never padded: TabPFN has no feature mask.

    `targets` maps each target's key to the function that computes it for one table.
    """
    groups = defaultdict(list)
    for index, example in enumerate(examples):
        groups[example.table.shape, bool(example.compressed)].append(index)

    def stack(*parts: Tensor | None) -> Tensor | None:
        return None if parts[0] is None else torch.stack(parts)  # type: ignore[arg-type]

    def collate(indices: list[int]) -> LoadedBatch:
        tables = [examples[index].table for index in indices]
        truths = {
            name: np.stack([compute(t) for t in tables], dtype=np.float32)
            for name, compute in (targets or {}).items()
        }
        return LoadedBatch(
            indices,
            TableBatch.from_tables(tables, label),
            {name: torch.from_numpy(truth) for name, truth in truths.items()},
            tree_map(stack, *(examples[index].compressed for index in indices)),
        )

    return [collate(indices) for indices in groups.values()]


def encode_batches(
    batches: Sequence[LoadedBatch],
    layers: Sequence[Key],
    encoder: Encoder | None,
    device: torch.device,
    *,
    validate: bool = True,
    edits: Sequence[Edit] = (),
) -> list[EncodedBatch]:
    """Return each batch's activations on `device`.

    `encoder` may be None if all activations are stored. `validate` tests the
    activations for non-finite values, which makes the host wait for a GPU.
    """
    requests = [(batch.tables, layers) for batch in batches if not batch.stored]
    captures = list(encoder.encode(requests, edits)) if encoder else []
    encoded = []
    for batch in batches:
        if batch.stored:
            stored = move_to_device(batch.stored, device)
            tokens = {layer: compressed.decompress() for layer, compressed in stored.items()}
        else:
            tokens = move_to_device(captures.pop(0), device)
            if validate and encoder:
                check_finite(tokens, encoder)
        targets = move_to_device(batch.targets, device)
        encoded.append(EncodedBatch(batch.indices, batch.tables.values.shape[2], targets, tokens))
    return encoded


def check_finite(tokens: dict[Key, Tensor], encoder: Encoder) -> None:
    """Of the layers it tests the last, since a non-finite value propagates to every later one."""
    layers, names = split_keys(tokens)
    for key in sort_keys([*layers[-1:], *names]):
        if not torch.isfinite(tokens[key].sum()):
            location = f"at {key}" if isinstance(key, str) else f"by layer {key}"
            raise ProbekitError(
                f"{encoder.info.name} gave non-finite activations {location}. "
                "Check its weights, or try `precision=float32`."
            )


def measure_widths(
    encoder: Encoder, table: Table, keys: Sequence[Key], label: Label, edits: Sequence[Edit]
) -> dict[Key, int]:
    """Return each hook point's width, from one pass over the first rows of `table`.

    Raises:
        ProbekitError: If a hook point or an edit does not exist, or a hook point has no tokens.
    """
    row_count = table.shape[0]
    if not edits:  # an edit may select any row
        row_count = min(row_count, _WIDTH_CHECK_ROW_COUNT)
    batch = TableBatch.from_tables([table], label)
    values, intervened, labels = (tensor[:, :row_count] for tensor in batch[:3])
    batch = TableBatch(values, intervened, labels, batch.label_variable)
    (captured,) = encoder.encode([(batch, keys)], edits)
    for key, tokens in captured.items():
        if tokens.ndim != 4 or tokens.shape[1] != row_count:
            raise ProbekitError(
                f"{format_key(key)} has shape {tuple(tokens.shape)}; expected [tables, rows, "
                "tokens, width]. Choose a hook point that holds tokens, such as 1.mlp."
            )
    return {key: tokens.shape[-1] for key, tokens in captured.items()}
