"""Set up a probe, and run it on batches without training it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from probekit.activations.batches import EncodedBatch
from probekit.data.probe_target import GRAPH_INFO, TargetInfo
from probekit.data.tables import Floats
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.parallel import count_workers, parallel_map
from probekit.probes.base import Activations, Probe, ProbeSetup
from probekit.probes.registry import check_variables
from probekit.training.runs import OutputScaling, ProbeJob

_AXIS_NAMES = {
    "table": "tables",
    "variable": "tables, variables",
    "cell": "tables, rows, variables",
    "pair": "tables, variables, variables",
}


def make_setup(
    probe_class: type[Probe], job: ProbeJob, width: int, get_encoder: Callable[[], Encoder]
) -> ProbeSetup:
    """Return the argument of the probe's constructor, for training and for loading."""
    options = probe_class.Options(**job.options.model_dump(), **job.custom_options or {})
    return ProbeSetup(job.layer, width, get_encoder, options, job.target_info)


def compute_logits(
    probe: Probe, activations: Activations, target: TargetInfo = GRAPH_INFO
) -> Tensor:
    """Return the probe's output in float32, with the checks that a user's own probe needs."""
    check_variables(probe, activations.variables)
    logits = probe(activations)
    batch_size, row_count = activations.tokens[probe.layers[0]].shape[:2]
    expected = (batch_size, *target.get_output_shape(row_count, activations.variables))
    actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    has_intermediate_logits = probe.training and actual[1:] == expected
    if actual != expected and not has_intermediate_logits:
        axes = _AXIS_NAMES[target.level] + (", classes" if target.output_count > 1 else "")
        raise ProbekitError(
            f"{type(probe).__name__}.forward returned {actual}. It must return "
            f"{'logits' if target.classes else 'values'} of shape [{axes}], here {expected}."
        )
    return logits.float()


def _check_not_nan(outputs: Tensor) -> Tensor:
    if outputs.isnan().any():
        raise ProbekitError("The probe gave NaN. Train it again with a lower `learning_rate`.")
    return outputs


def to_probabilities(logits_BVV: Tensor) -> Tensor:
    """Return float64 edge probabilities on the CPU, with a zero diagonal."""
    diagonal = torch.eye(logits_BVV.shape[-1], dtype=torch.bool)
    return _check_not_nan(logits_BVV.cpu().masked_fill(diagonal, -torch.inf)).double().sigmoid()


def _to_predictions(outputs: Tensor, target: TargetInfo, scaling: OutputScaling) -> Tensor:
    if target.is_graph:
        return to_probabilities(outputs)
    offset = torch.tensor(scaling.offset, dtype=torch.float64).squeeze()
    values = outputs.cpu().double() * scaling.scale + offset
    if target.classes:
        values = values.softmax(-1) if target.output_count > 1 else values.sigmoid()
    if target.level == "pair":
        values.diagonal(0, 1, 2).zero_()
    return _check_not_nan(values)


def predict(
    probe: Probe,
    batches: Sequence[EncodedBatch],
    device: torch.device,
    job: ProbeJob | None = None,
    scaling: OutputScaling | None = None,
) -> list[Floats]:
    """Return each table's probabilities or values, in the order of the batches' `indices`.

    Without `job`, the probe reads layer outputs and predicts a graph.
    """
    target = job.target_info if job else GRAPH_INFO

    @torch.no_grad()
    def predict_batch(batch: EncodedBatch) -> Tensor:
        tokens = {n: batch.tokens[job.get_key(n) if job else n] for n in probe.layers}
        outputs = compute_logits(probe, Activations(tokens, batch.variable_count), target)
        return _to_predictions(outputs, target, scaling or OutputScaling())

    probe.eval()
    workers = min(len(batches), count_workers(device)) if probe.is_pure else 1
    outputs = parallel_map(predict_batch, batches, workers)
    by_index = {
        index: predictions.numpy()
        for batch, output in zip(batches, outputs, strict=True)
        for index, predictions in zip(batch.indices, output, strict=True)
    }
    return [by_index[index] for index in range(len(by_index))]
