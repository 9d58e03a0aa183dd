"""Estimate the remaining training time of a study by timing short runs on its device."""

from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median_low
from tempfile import TemporaryDirectory
from time import perf_counter

from probekit.activations.stream import Stream
from probekit.analysis.config import PRETRAINED, RAW, RunSpec
from probekit.analysis.study import Study
from probekit.priors.paper import Prior
from probekit.training.jobs import train_probes

_TIMED_STEPS, _TIMED_TABLES, _SAMPLED_SHAPES = 4, 5, 51


@dataclass(frozen=True)
class CostEstimate:
    """The runs of one encoder pass by probe, how many are `left`, and the `seconds` those take."""

    weights: str
    label: str
    probes: dict[str, int]
    layers: list[int]
    left: int
    seconds: float


def _make_typical_prior(study: Study) -> Prior:
    """Return a prior whose tables all have the median shape of the study's tables."""
    prior, sample = study.prior, range(_SAMPLED_SHAPES)
    train_shapes = [prior.shape("train", index * prior.block) for index in sample]
    test_shapes = [prior.shape("test", index) for index in sample]
    train_rows, train_variables = map(median_low, zip(*train_shapes, strict=True))
    test_rows, test_variables = map(median_low, zip(*test_shapes, strict=True))
    return Prior(
        train_rows=train_rows,
        train_variables=(train_variables,),
        test_rows=test_rows,
        test_variables=(test_variables,),
        block=prior.block,
    )


def estimate_cost(study: Study) -> list[CostEstimate]:
    """Return an estimate for each encoder pass. Nothing is written to the study directory.

    Each kind of probe is timed on `raw`, which costs nothing to encode. An encoder pass costs what
    `linear` takes on the encoder beyond its time on `raw`.
    """
    design, budget = study.design, study.design.budget
    prior = study.prior if design.target else _make_typical_prior(study)  # for its ground truth
    recipe = design.training["standard"].recipe
    scored_count = budget.test + budget.observational + budget.val

    def time_run(spec: RunSpec, steps: int, test: int) -> float:
        source = Stream(study.encoders.load_encoder(spec.weights), prior, val=1, test=test)
        jobs = [study.make_job(spec, 0, steps=steps, validations=1, reuse=1)]
        with TemporaryDirectory() as root:
            start = perf_counter()
            train_probes(source, jobs, root=Path(root), device=str(study.device), alone=True)
            return perf_counter() - start

    @cache
    def measure_seconds(spec: RunSpec) -> tuple[float, float]:
        """Return the seconds per training step and per scored table."""
        overhead = min(time_run(spec, 1, 1) for _ in range(2))  # the first run is a warm-up
        step = (time_run(spec, 1 + _TIMED_STEPS, 1) - overhead) / _TIMED_STEPS
        table = (time_run(spec, 1, 1 + _TIMED_TABLES) - overhead) / _TIMED_TABLES
        return max(0, step), max(0, table)

    def estimate_probe_seconds(spec: RunSpec) -> float:
        weights = PRETRAINED if spec.probe == "no-decoder" else RAW
        step, table = measure_seconds(
            design.make_spec(spec.probe, weights=weights, depth=spec.depth)
        )
        return step * recipe.steps + table * (scored_count + budget.val * (recipe.validations - 1))

    def estimate_encoder_seconds(layer: int) -> float:
        encoded = measure_seconds(design.make_spec("linear", design.last_cell_layer))
        raw = measure_seconds(design.make_spec("linear", weights=RAW))
        step, table = (max(0, total - probe) for total, probe in zip(encoded, raw, strict=True))
        seconds = step * recipe.steps / recipe.reuse + table * scored_count
        return seconds * layer / design.last_cell_layer

    study.index_runs()
    estimates = []
    for (key, label), runs in design.group_runs().items():
        remaining = [spec for spec, seed in runs if not study.is_finished(spec, seed)]
        seconds = sum(map(estimate_probe_seconds, remaining))
        if remaining and key != RAW:
            seconds += estimate_encoder_seconds(max(spec.layer for spec in remaining))
        probes, layers = Counter(spec.probe for spec, _ in runs), {spec.layer for spec, _ in runs}
        estimates.append(
            CostEstimate(key, label, dict(probes), sorted(layers), len(remaining), seconds)
        )
    return estimates
