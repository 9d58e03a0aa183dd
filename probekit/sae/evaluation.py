"""Score an autoencoder's reconstruction, and its features against known quantities.

Axes in names: C cells, Q quantities, and U units, which are the features and then the input's
channels. Every table has equal weight.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from probekit.data.tables import Floats
from probekit.metrics.bootstrap import Estimate, bootstrap_function
from probekit.sae.model import SparseAutoencoder
from probekit.sae.quantities import QUANTITIES
from probekit.sae.records import Match

_MOMENTS = ("weight", "x", "xx", "y", "yy", "xy")
_MIN_RELATIVE_VARIANCE = 1e-5  # the moments are summed in float32
_VALUES_PER_CHUNK = 4_000_000


@np.errstate(divide="ignore", invalid="ignore")
def _compute_correlation(moments: Mapping[str, Floats]) -> Floats:
    """Return Pearson's r elementwise, or NaN where a variance is 0."""
    x, xx, y, yy, xy = (moments[name] / moments["weight"] for name in _MOMENTS[1:])
    is_defined = (xx - x**2 > _MIN_RELATIVE_VARIANCE * xx) & (
        yy - y**2 > _MIN_RELATIVE_VARIANCE * yy
    )
    return np.where(is_defined, (xy - x * y) / np.sqrt((xx - x**2) * (yy - y**2)), np.nan)


class FeatureScorer:
    """Takes all validation tables, which select the best units, and then all test tables."""

    def __init__(self, autoencoder: SparseAutoencoder) -> None:
        self.autoencoder = autoencoder
        self.feature_count, width = autoencoder.decoder_weight.shape
        shape = (len(_MOMENTS), len(QUANTITIES), self.feature_count + width)
        self.moments = {split: np.zeros(shape) for split in ("val", "test")}
        self.densities = {split: np.zeros(self.feature_count) for split in ("val", "test")}
        self.best_units_2Q = np.empty(0, dtype=int)
        self.test_moments: list[Floats] = []  # [moments, 2, Q] of the best units, by table
        self.test_errors: list[Floats] = []  # squared error, squared norm and mean [W], by table

    def _correlate(self, split: str) -> Floats:
        return _compute_correlation(dict(zip(_MOMENTS, self.moments[split], strict=True)))

    @torch.no_grad()
    def add_table(self, split: str, tokens_CW: Tensor, quantities_CQ: Tensor) -> None:
        model, cell_count = self.autoencoder, len(tokens_CW)
        moments, errors = np.zeros_like(self.moments[split]), np.zeros(2 + tokens_CW.shape[1])
        size = max(1, _VALUES_PER_CHUNK // self.feature_count)
        for tokens, quantities in zip(
            tokens_CW.split(size), quantities_CQ.split(size), strict=True
        ):
            reconstruction, channels = model(tokens), (tokens - model.mean) / model.scale
            units_CU = torch.cat([reconstruction.features, channels], 1)
            mask, y = (~quantities.isnan()).float().T, quantities.nan_to_num().T
            sums = [mask.sum(1, True), mask @ units_CU, mask @ units_CU.square()]
            sums += [y.sum(1, True), y.square().sum(1, True), y @ units_CU]
            moments += torch.stack(torch.broadcast_tensors(*sums)).cpu().numpy() / cell_count
            self.densities[split] += (reconstruction.features > 0).sum(0).cpu().numpy() / cell_count
            squares = torch.stack([reconstruction.errors.square().sum(), channels.square().sum()])
            errors += torch.cat([squares, channels.sum(0)]).cpu().numpy() / cell_count
        self.moments[split] += moments
        if split == "test":
            if not self.test_moments:
                parts = np.split(
                    abs(np.nan_to_num(self._correlate("val"))), [self.feature_count], 1
                )
                self.best_units_2Q = np.stack(
                    [parts[0].argmax(1), self.feature_count + parts[1].argmax(1)]
                )
            self.test_moments.append(moments[:, np.arange(len(QUANTITIES)), self.best_units_2Q])
            self.test_errors.append(errors)

    def get_dead_fraction(self) -> float:
        return float(np.mean(self.densities["val"] + self.densities["test"] == 0))

    def estimate_explained_variance(self) -> Estimate:
        @np.errstate(divide="ignore", invalid="ignore")
        def compute(means: dict[str, Floats]) -> dict[str, Floats]:
            squared_error, squared_norm, *channel_means = means.values()
            return {"value": 1 - squared_error / (squared_norm - np.square(channel_means).sum(0))}

        columns = {str(i): column for i, column in enumerate(np.transpose(self.test_errors))}
        return bootstrap_function(columns, compute)["value"]

    def find_matches(self) -> dict[str, Match]:
        """Return the best units for each quantity that varies in both splits."""
        validation, moments = self._correlate("val"), np.stack(self.test_moments, -1)

        def estimate(kind: int, quantity: int) -> Estimate:
            sign = np.sign(validation[quantity, self.best_units_2Q[kind, quantity]])
            columns = dict(zip(_MOMENTS, moments[:, kind, quantity], strict=True))
            return bootstrap_function(columns, lambda m: {"r": sign * _compute_correlation(m)})["r"]

        matches = {}
        for index, name in enumerate(QUANTITIES):
            feature, channel = self.best_units_2Q[:, index].tolist()
            if (channel_correlation := estimate(1, index)).mean is not None:
                matches[name] = Match(
                    feature=feature,
                    density=self.densities["test"][feature] / len(self.test_moments),
                    correlation=estimate(0, index),
                    channel=channel - self.feature_count,
                    channel_correlation=channel_correlation,
                )
        return matches

    def make_feature_table(self) -> pd.DataFrame:
        """Return each feature's density and correlation with each quantity, on test tables."""
        correlations = pd.DataFrame(
            self._correlate("test").T[: self.feature_count], columns=QUANTITIES
        )
        frame = correlations.dropna(axis=1, how="all").round(4)
        frame.insert(0, "density", self.densities["test"] / len(self.test_moments))
        return frame.reset_index(names="feature")
