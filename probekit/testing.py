"""Conformance checks for an encoder, to call from its author's tests."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from probekit.data.batch import TableBatch, select_tables
from probekit.models import edits
from probekit.models.base import Encoder
from probekit.models.hooked_model import load_model
from probekit.models.metadata import PREDICTIONS, Precision, is_control
from probekit.models.registry import load_encoder
from probekit.models.site_encoder import make_example_batch

_SHAPE = 3, 24, 6  # tables, rows, variables
_TOLERANCE = 1e-3  # relative to the largest activation


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= _TOLERANCE * expected.abs().max())


def _check_layers(encoder: Encoder, batch: TableBatch, layers: dict[int, Tensor]) -> None:
    repeated = encoder.capture(batch, list(layers))
    alone = encoder.capture(select_tables(batch, slice(1, 2)), list(layers))
    for layer, cells in layers.items():
        token_counts = [1] if layer in encoder.info.row_layers else [_SHAPE[2], _SHAPE[2] + 1]
        shapes = [(*_SHAPE[:2], count, encoder.info.get_width(layer)) for count in token_counts]
        _require(cells.shape in shapes, f"Layer {layer} has shape {cells.shape}, not {shapes[0]}.")
        _require(cells.isfinite().all(), f"Layer {layer} is not finite.")
        _require(_is_close(repeated[layer], cells), f"Layer {layer} differs between two passes.")
        _require(
            _is_close(alone[layer], cells[1:2]),
            f"Layer {layer} of a table depends on the other tables in its batch.",
        )


def _check_token_order(encoder: Encoder, batch: TableBatch, embedding: Tensor) -> None:
    for variable in range(_SHAPE[2]):
        values = batch.values.clone()
        values[..., variable] = values[..., variable].flip(1)
        changed = encoder.capture(batch._replace(values=values), [0])[0]
        changes = (changed - embedding)[:, :, : _SHAPE[2]].square().sum((0, 1, 3))
        _require(
            changes[variable] > 0 and changes.argmax() == variable,
            f"At layer 0, variable {variable} does not change token {variable} most.",
        )


def _check_edits(encoder: Encoder, batch: TableBatch, layers: dict[int, Tensor]) -> None:
    last = encoder.info.depth
    for layer in range(last):
        name = f"{layer}.output"
        unchanged = encoder.capture(batch, [last], [edits.zero(name, tokens=[])])[last]
        _require(_is_close(unchanged, layers[last]), f"An empty edit of {name} changes the model.")
        edited = encoder.capture(batch, [last], [edits.resample(name)])[last]
        _require(
            not torch.equal(edited, unchanged), f"An edit of {name} does not reach layer {last}."
        )


def _check_controls(encoder: Encoder, batch: TableBatch, layers: dict[int, Tensor]) -> None:
    last, digests = encoder.info.depth, {encoder.info.weights}
    for prefix in "random-1:", "random-2:", "untrained:":
        control = load_encoder(
            prefix + encoder.info.spec, precision="float32", device=encoder.device
        )
        captured = control.capture(batch, [0, last])
        _require(captured[last].isfinite().all(), f"The control {prefix} is not finite.")
        if prefix == "untrained:":
            _require(_is_close(captured[0], layers[0]), "The control untrained: changes layer 0.")
        else:
            _require(
                control.info.weights not in digests and not _is_close(captured[last], layers[last]),
                f"The control {prefix} equals the model. Its weights must be torch parameters.",
            )
        digests.add(control.info.weights)


def _check_predictions(encoder: Encoder) -> None:
    model, values = load_model(encoder), np.random.default_rng(0).normal(size=_SHAPE[1:])
    logits = []
    for test_rows in values[16:], values[16:20]:
        trace = model.run(model.task(values[:16], values[:16, 0] > 0, test_rows))
        logits.append(trace.logits())
    _require(logits[0].isfinite().all(), "The logits are not finite.")
    _require(_is_close(logits[1], logits[0][:4]), "A test row's logits depend on other test rows.")


def check_encoder(encoder: Encoder | str | Path) -> None:
    """Check, on small random tables, what probes and edits assume of an encoder.

    Its layers must have the declared shapes, and be finite, deterministic and independent of the
    other tables in a batch. Token j must belong to variable j. Edits must reach the last layer, the
    controls must differ from the model, and test rows must not influence each other.

    Args:
        encoder: An encoder with a network, or an argument of `load_encoder`.

    Raises:
        AssertionError: With the first property that does not hold.
    """
    if not isinstance(encoder, Encoder):
        encoder = load_encoder(encoder, precision="float32")
    encoder = encoder.configure(Precision())
    batch = make_example_batch(_SHAPE, encoder.device)
    layers = encoder.capture(batch, encoder.validate_layers(None))
    _check_layers(encoder, batch, layers)
    if 0 not in encoder.info.row_layers:
        _check_token_order(encoder, batch, layers[0])
    _check_edits(encoder, batch, layers)
    if not is_control(encoder.info.spec):
        _check_controls(encoder, batch, layers)
    if PREDICTIONS not in encoder.info.lacks:
        _check_predictions(encoder)
