"""Choose the number format that an encoder's blocks run in."""

import math
from typing import get_args

import torch
from torch import Tensor

from probekit.data.batch import TableBatch
from probekit.data.random_streams import RandomStream
from probekit.devices import list_reduced_formats
from probekit.errors import ProbekitError
from probekit.models.base import Encoder
from probekit.models.metadata import Compute, Precision
from probekit.priors.paper import Prior

TOLERANCE = 0.05
_CHECK_VARIABLE_COUNT = 10
# Fixed tables. After z-scoring, a Cauchy outlier leaves the other values of its column very close.
_CHECK_TABLES = [
    (
        Prior(
            seed=RandomStream.PRECISION_CHECK,
            test_variables=(_CHECK_VARIABLE_COUNT,),
            test_rows=200,
            noises=(noise,),
        ),
        index,
    )
    for noise, count in (("cauchy", 4), ("laplace", 1), ("gaussian", 1))
    for index in range(count)
]


def compute_column_errors(approximate: Tensor, exact: Tensor) -> Tensor:
    """Return each column's error relative to its row-to-row signal, for [..., R, V, W].

    Both are centered over rows by medians, so that one outlier cannot hide the other rows.
    """

    def compute_deviation(cells: Tensor) -> Tensor:
        return (cells - cells.median(-3, keepdim=True).values).norm(dim=-1).median(-2).values

    return compute_deviation(approximate - exact) / compute_deviation(exact).clamp_min(1e-12)


def measure_error(encoder: Encoder, compute: str) -> float:
    """Return the worst column's error at any layer of the check tables, in the format `compute`."""
    # One table per request, so that only a few are in memory at a time.
    batches = [TableBatch.from_tables([prior.table("val", i)]) for prior, i in _CHECK_TABLES]
    requests = [(batch, encoder.validate_layers(None)) for batch in batches]
    exact_tables, reduced_tables = (
        encoder.configure(Precision(compute=each)).encode(requests) for each in ("float32", compute)
    )
    errors = [
        compute_column_errors(reduced[key], exact[key])[:, :_CHECK_VARIABLE_COUNT].max()
        for exact, reduced in zip(exact_tables, reduced_tables, strict=True)
        for key in exact
    ]
    worst = torch.stack(errors).max()
    return worst.item() if math.isfinite(worst) else 1e9


def choose_precision(encoder: Encoder, request: str) -> Precision:
    """Resolve `auto` to the device's first reduced format in which the checkpoint is accurate."""
    if request in get_args(Compute):
        return Precision(compute=request)
    if request != "auto":
        raise ProbekitError(
            f"There is no precision {request!r}. Use auto, {', '.join(get_args(Compute))}."
        )
    errors = {}
    for compute in list_reduced_formats(encoder.device) if encoder.chooses_precision else ():
        errors[f"{compute}_error"] = error = measure_error(encoder, compute)
        if error <= TOLERANCE:
            return Precision(compute=compute, **errors)
    return Precision(compute="float32", **errors)


def match_precision(encoder: Encoder, stored: Precision) -> Encoder:
    """Return `encoder` in a cache's precision, or in float32 if its device would emulate that."""
    is_native = stored.compute in (encoder.precision.compute, *list_reduced_formats(encoder.device))
    precision = stored if is_native else Precision()
    return encoder if precision == encoder.precision else encoder.configure(precision)
