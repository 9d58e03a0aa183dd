"""A layer sweep of `small` against its strongest control, and a graph from the bundled run."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import seaborn as sns
from matplotlib.figure import Figure

from probekit.activations.stream import Stream
from probekit.analysis import plots
from probekit.data.tables import Floats, Table
from probekit.models.registry import load_encoder
from probekit.priors.paper import Prior
from probekit.progress import SILENT, Reporter
from probekit.training.inference import load_probe
from probekit.training.jobs import train_probes
from probekit.training.presets import make_job
from probekit.training.runs import BUNDLED_RUN, Result

ENCODER = "small"
_CONTROLS = (f"untrained:{ENCODER}", f"random:{ENCODER}", f"raw:{ENCODER}")
_PRIOR = Prior(train_variables=(5, 6, 7, 8), train_rows=100, test_variables=(7,), test_rows=200)
_TEST_TABLE_COUNT = 80
_SHOWN_VARIABLE_COUNT, _SHOWN_EDGE_COUNTS = 7, range(5, 11)


@dataclass(frozen=True)
class Demo:
    """`best` and `control` have the highest validation AP among the layers and the controls.

    `probabilities` and `threshold` are those of the bundled run, for `table`.
    """

    layers: list[Result]
    best: Result
    control: Result
    table: Table
    probabilities: Floats
    threshold: float

    def plot(self) -> Figure:
        """Draw the test AP of each layer, and the true and the decoded graph of `table`."""
        figure = Figure(figsize=(12, 3.8), layout="constrained")
        curve, true, predicted = figure.subplots(1, 3, width_ratios=(1.5, 1, 1))
        indices = range(len(self.layers))
        for label, results, color in (
            (ENCODER, self.layers, plots.PALETTE[0]),
            (f"{self.control.encoder}, the best control", [self.control] * len(indices), "grey"),
        ):
            estimates = [result.test.overall.ap for result in results]
            points = np.array([(each.mean, each.low, each.high) for each in estimates], float).T
            marker = "o" if results is self.layers else ""
            plots.draw_curve(curve, indices, *points, color=color, label=label, marker=marker)
        curve.set(title="Linear probe on each layer, with 95% intervals", ylabel="test AP")
        plots.format_layer_axes([curve])
        sns.despine(ax=curve)
        plots.draw_graph(true, np.asarray(self.table.adjacency), self.table)
        true.set_title("True graph of one test table")
        plots.draw_graph(predicted, self.probabilities >= self.threshold, self.table)
        predicted.set_title(f"Decoded by {BUNDLED_RUN}")
        return figure


def _select_best(results: Iterable[Result]) -> Result:
    return max(results, key=lambda result: result.val_ap or 0)


def _select_table() -> Table:
    """Return the paper's prior's first test table that is small enough to draw."""
    tables = (Prior().table("test", index) for index in count())
    return next(
        table
        for table in tables
        if table.shape[1] == _SHOWN_VARIABLE_COUNT
        and np.asarray(table.adjacency).sum() in _SHOWN_EDGE_COUNTS
    )


def run_demo(
    directory: Path, *, steps: int, device: str = "auto", reporter: Reporter = SILENT
) -> Demo:
    """Train `linear` for `steps` on each layer and on each control, with runs in `directory`."""

    def train_layers(spec: str, layers: list[int] | None = None) -> list[Path]:
        encoder = load_encoder(spec, device=device)
        stream = Stream(encoder, _PRIOR, val=30, test=_TEST_TABLE_COUNT)
        jobs = [
            make_job("linear", layer, steps=steps, validations=3)
            for layer in encoder.validate_layers(layers)
        ]
        return train_probes(stream, jobs, root=directory, device=device, reporter=reporter)

    layers = list(map(Result.read, train_layers(ENCODER)))
    best = _select_best(layers)
    control = _select_best(Result.read(*train_layers(spec, [best.layer])) for spec in _CONTROLS)
    table, probe = _select_table(), load_probe(BUNDLED_RUN, device=device)
    probabilities = probe.predict(table.values, table.intervened)
    return Demo(layers, best, control, table, probabilities, probe.threshold)
