"""Compare the layers of models on one task: CKA, and the transfer of a linear probe."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import TYPE_CHECKING

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import one_hot

from probekit.analysis.measurements import Row
from probekit.analysis.moments import Moments
from probekit.models.inputs import TARGET

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.trace import Trace

_RIDGE_PENALTY = 0.1
_CONSTANT_TOLERANCE = 1e-5  # of the variation over rows, relative to the norm


def summarize_rows(trace: Trace, layer: int) -> Tensor:
    """Return each test row's vector [rows, W]: the target's token, or else the tokens' mean."""
    cells_RTW = trace.layers[layer][trace.task.test_rows].double()
    return cells_RTW[:, -1] if trace.task.tokens[-1] == (TARGET,) else cells_RTW.mean(1)


def _compute_kernel(features_RW: Tensor) -> Tensor:
    """Return the U-centered linear kernel with norm 1, flattened, or NaN for constant features."""
    centered, count = features_RW - features_RW.mean(0), len(features_RW)
    kernel = (centered @ centered.T).fill_diagonal_(0)
    means = kernel.sum(0) / (count - 2)
    means = means - means.sum() / (2 * (count - 1))
    kernel = (kernel - means - means[:, None]).fill_diagonal_(0).flatten()
    is_constant = centered.norm() <= _CONSTANT_TOLERANCE * features_RW.norm()
    return kernel * torch.nan if is_constant else kernel / kernel.norm()


def compute_cka(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Return the linear CKA [len(first), len(second)] of features [rows, width] of the same rows.

    It uses the unbiased estimate of HSIC. The biased one is near 1 for wide, independent features.
    """
    left, right = (torch.stack(list(map(_compute_kernel, each))) for each in (first, second))
    return left @ right.T


def measure_cka(trace: Trace, source_trace: Trace, measure: str = "cka") -> Iterator[Row]:
    """Yield the CKA of each `layer` of `trace` with each `source` layer, if neither is constant."""
    layers, sources = (
        [summarize_rows(each, layer) for layer in range(len(each.layers))]
        for each in (trace, source_trace)
    )
    matrix = compute_cka(layers, sources).cpu()
    for layer, source in matrix.isfinite().nonzero().tolist():
        value = matrix[layer, source].item()
        yield {"layer": layer, "source": source, "measure": measure, "value": value}


def measure_transfer(trace: Trace, y_test: ArrayLike) -> Iterator[Row]:
    """Yield the score at each `layer` of a ridge probe of the target that was fitted at `source`.

    Half of the test rows fit it. The score on the others is the accuracy, or for a regressor the
    correlation. Layers of different widths are not compared.
    """
    targets, classes = trace.task.encode_targets(y_test), trace.task.classes
    outputs = targets[:, None] if classes is None else one_hot(targets, len(classes))
    features = [summarize_rows(trace, layer) for layer in range(len(trace.layers))]
    split, probes = len(targets) // 2, []
    for rows in features:
        (moments := Moments()).update(rows[:split], outputs[:split])
        probes.append(moments.fit_ridge(_RIDGE_PENALTY))
    for (source, (weights, bias)), (layer, rows) in product(enumerate(probes), enumerate(features)):
        if rows.shape[1] == len(weights):
            predicted = rows[split:] @ weights + bias
            if classes is None:
                score = (
                    torch.stack([predicted[:, 0], targets[split:]]).corrcoef()[0, 1].nan_to_num()
                )
            else:
                score = (predicted.argmax(1) == targets[split:]).double().mean()
            yield {"layer": layer, "source": source, "measure": "transfer", "value": score.item()}
