"""The loss that skipping, repeating or swapping a block adds, and how much later blocks repair."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from probekit.analysis.measurements import Row
from probekit.models import edits
from probekit.models.patching import PatchingTask

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel

SKIP, REPEAT, SWAP = "skip", "repeat", "swap with next"
FROZEN, SELF_REPAIR = "skip, later updates frozen", "self-repair"


def measure_layer_edits(model: HookedModel, example: PatchingTask) -> Iterator[Row]:
    """Yield the nats that each edit of each block adds to the loss.

    `FROZEN` subtracts the block's update from the last layer, so no later block can react.
    `SELF_REPAIR` is that minus `SKIP`: positive if later blocks compensate, and negative if they
    build on the block.
    """
    clean = model.run(example.task)
    clean_loss = clean.loss(example.y_test)
    for stage in model.encoder.stages:
        for layer in stage:
            changes = {SKIP: edits.skip(layer), REPEAT: edits.repeat(layer)}
            if layer + 1 in stage:
                changes[SWAP] = edits.swap(layer, layer + 1)
            added = {}
            for name, edit in changes.items():
                with model.editing(edit):
                    added[name] = (
                        model.run(example.task, reuse=clean).loss(example.y_test) - clean_loss
                    )
            if layer - 1 in model.encoder.head_layers:
                update = clean.layers[layer] - clean.layers[layer - 1]
                logits = clean.decode(clean.layers[-1] - update)
                added[FROZEN] = clean.compute_loss(logits, example.y_test).item() - clean_loss
                added[SELF_REPAIR] = added[FROZEN] - added[SKIP]
            yield from (
                {"layer": layer, "measure": name, "value": value} for name, value in added.items()
            )
