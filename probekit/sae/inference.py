"""Use a finished autoencoder."""

from pathlib import Path

import pandas as pd
import safetensors.torch
from matplotlib.figure import Figure

from probekit.devices import fork_rng, select_device
from probekit.errors import check_type
from probekit.sae.model import SparseAutoencoder
from probekit.sae.records import FEATURES_FILE, read_results
from probekit.sae.report import draw_matches
from probekit.training.run_tables import create_figure
from probekit.training.runs import read_weights


class TrainedSAE(SparseAutoencoder):
    """A frozen autoencoder with its records.

    Attributes:
        config: Its hook point, sizes and provenance.
        result: Its test scores.
        features: Each feature's density and correlation with each known quantity.
    """

    def __init__(self, directory: Path) -> None:
        results = read_results(directory)
        config, result = results[0]
        with fork_rng(0):
            super().__init__(config.width, config.dictionary_size, config.k)
        self.config, self.result, self._results = config, result, results
        self.load_state_dict(safetensors.torch.load(read_weights(directory, result.weights_digest)))
        self.requires_grad_(False)
        self.features = pd.read_csv(directory / FEATURES_FILE, index_col="feature")

    def __repr__(self) -> str:
        variance = self.result.explained_variance.text()
        return f"<TrainedSAE {self.config.title}: explained variance {variance}>"

    def plot(self) -> Figure:
        """Return a figure of each known quantity's best feature."""
        return draw_matches(create_figure(), self._results)


def load_sae(directory: str | Path, *, device: str = "auto") -> TrainedSAE:
    """Open a finished autoencoder.

    Args:
        directory: One that `train_saes` or `probekit sae` wrote.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        ProbekitError: If it is missing, unfinished or damaged.
    """
    check_type("directory", directory, str | Path)
    return TrainedSAE(Path(directory)).to(select_device(device))
