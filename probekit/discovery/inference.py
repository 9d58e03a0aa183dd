"""Compute the probabilities of edges and of hidden common causes from samples."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch

from probekit.data.batch import move_to_device
from probekit.data.tables import Floats
from probekit.devices import select_device
from probekit.discovery.canonical import canonicalize
from probekit.discovery.dependence import measure_dependence
from probekit.discovery.encoding import encode_samples
from probekit.discovery.graphs import DEFAULT_THRESHOLD
from probekit.discovery.knowledge import Knowledge
from probekit.discovery.model import BUNDLED_MODEL, DiscoveryConfig, load_network
from probekit.discovery.neighborhoods import find_neighborhoods, predict_by_subsets
from probekit.discovery.sample import MAX_JOINT_VARIABLES, MIN_ROWS, Indices, Sample
from probekit.discovery.separation import resolve_separations
from probekit.discovery.significance import reject_unsupported_pairs
from probekit.probes.regression import MAX_EFFECTIVE_ROWS
from probekit.progress import SILENT, Reporter
from probekit.workers import limit_blas_threads

_MAX_CELLS = 200_000  # in a longer table, the further rows enter through their covariances


class Predictor(Protocol):
    """A discovery model or a probe.

    Attributes:
        title: Its name in results.
        threshold: The default minimum probability of a link.
        is_probe: Whether it needs imputed cells, and predicts no confounding.
    """

    title: str
    threshold: float
    is_probe: bool

    def predict(self, sample: Sample, knowledge: Floats) -> Floats:
        """Return the probabilities [2, variables, variables] of edges and of confounding.

        `sample` is canonical, and `knowledge` is as in `NetworkInput`.
        """


class ModelPredictor:
    """The `Predictor` of the discovery model in `directory`."""

    threshold, is_probe = DEFAULT_THRESHOLD, False

    def __init__(self, directory: Path, device: str) -> None:
        self.title = "bundled model" if directory == BUNDLED_MODEL else f"model {directory.name}"
        self.device = select_device(device)
        self.network = load_network(directory).to(self.device)

    @torch.no_grad()
    def predict(self, sample: Sample, knowledge: Floats) -> Floats:
        max_rows = max(MAX_EFFECTIVE_ROWS, _MAX_CELLS // len(knowledge))
        inputs = encode_samples([sample], knowledge[None], max_rows)
        outputs = self.network(move_to_device(inputs, self.device))
        matrices = torch.cat([outputs.compute_edge_probabilities(), outputs.confounding.sigmoid()])
        return matrices.cpu().numpy() * (1 - np.eye(len(knowledge)))


@cache
def _load_bundled_model(device: str) -> ModelPredictor:
    return ModelPredictor(BUNDLED_MODEL, device)


def open_predictor(run: Any, device: str) -> Predictor:
    """Open a model's or run's directory, a loaded probe, or the bundled model if `run` is None.

    Raises:
        ProbekitError: `run` is absent or damaged, or does not predict edges.
    """
    if run is None or run == BUNDLED_MODEL:
        return _load_bundled_model(device)
    if isinstance(run, str | Path) and DiscoveryConfig.exists(Path(run)):
        return ModelPredictor(Path(run), device)
    from probekit.discovery.probe_inference import ProbePredictor  # imports the encoders

    return ProbePredictor(run, device)


def _predict_sample(
    predictor: Predictor, sample: Sample, knowledge: Floats, reporter: Reporter
) -> Floats:
    def predict_subset(indices: Indices) -> Floats:
        subset = sample.select_columns(indices)
        return predictor.predict(subset, knowledge[np.ix_(subset.variables, subset.variables)])

    with limit_blas_threads():
        dependence = measure_dependence(sample)
    if len(sample.variables) <= MAX_JOINT_VARIABLES:
        matrices = predict_subset(np.arange(len(sample.variables)))
    else:
        matrices = predict_by_subsets(predict_subset, find_neighborhoods(dependence), reporter)
    matrices = reject_unsupported_pairs(matrices, sample, dependence)
    matrices[0] = resolve_separations(matrices[0], sample, dependence)
    is_always_set = sample.intervened.all(0)
    matrices[:, :, is_always_set] = matrices[1, is_always_set] = 0
    return matrices


def _draw_half(rng: np.random.Generator, sample: Sample) -> Sample:
    """Return a random half of the rows, or of the groups if there are many."""
    units = np.arange(len(sample.values))
    if sample.groups is not None and len(np.unique(sample.groups)) >= MIN_ROWS:
        units = pd.factorize(sample.groups)[0]
    unit_count = units.max() + 1
    return sample.select_rows(rng.permutation(unit_count)[units] < unit_count // 2)


def infer_probabilities(
    predictor: Predictor,
    samples: Sequence[Sample],
    knowledge: Knowledge,
    resample_count: int = 0,
    reporter: Reporter = SILENT,
) -> tuple[Floats, Floats]:
    """Decide each pair of variables by the first of `samples` that contains both.

    Returns:
        The edge probabilities [1 + resample_count, variables, variables], from all rows and then
        from random halves, and the probabilities [variables, variables] of confounding.
    """
    constraints = np.asarray(knowledge.required, float) - knowledge.forbidden
    edges = np.zeros((1 + resample_count, *constraints.shape))
    confounding = np.zeros(constraints.shape)
    for sample in reversed(samples):
        with limit_blas_threads():
            sample = canonicalize(sample)
        block, rng = np.ix_(sample.variables, sample.variables), np.random.default_rng(0)
        edges[0][block], confounding[block] = _predict_sample(
            predictor, sample, constraints, reporter
        )
        for index in range(1, resample_count + 1):
            half = _draw_half(rng, sample)
            edges[index][block] = _predict_sample(predictor, half, constraints, SILENT)[0]
            reporter.advance("Resampling", index, resample_count)
    return edges, confounding
