"""Use a finished run."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from safetensors import SafetensorError

from probekit.activations.batches import collate_examples, encode_batches
from probekit.activations.edit_specs import parse_edits
from probekit.activations.examples import Example
from probekit.activations.keys import sort_keys
from probekit.config import diff_configs
from probekit.data.batch import TableBatch, move_to_device
from probekit.data.probe_target import Target
from probekit.data.tables import Bools, Floats, Table, require_graphs, validate_arrays
from probekit.devices import fork_rng, get_memory_budget, select_device
from probekit.errors import ProbekitError, check_type
from probekit.metrics.bootstrap import Estimate
from probekit.metrics.target_scores import METRIC_TITLES, get_primary_metric
from probekit.models.base import Encoder
from probekit.models.edits import Edit
from probekit.models.registry import reload_encoder, require_weights
from probekit.probes.registry import PROBES, check_variables, select_probe_class
from probekit.probes.relational import RelationalProbe
from probekit.progress import SILENT, Reporter
from probekit.training.predict import make_setup, predict, to_probabilities
from probekit.training.runs import WEIGHTS_FILE, read_finished, read_weights, resolve_run_directory
from probekit.training.scoring import score_predictions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CELLS_PER_CHUNK = 200_000
_MAX_TABLES_PER_CHUNK = 50

type Edits = Sequence[str | Edit]


class TrainedProbe:
    """A run's best weights on top of its encoder. By default, both compute in float32.

    Attributes:
        run: The job and the provenance of its activations.
        result: The test scores.
        threshold: The edge probability with the best validation F1, for a graph target.
    """

    def __init__(
        self,
        directory: Path,
        encoder: str | Path | Encoder | None,
        probe: str | None,
        device: str,
        target: str | Target | None = None,
    ) -> None:
        self.directory = directory
        self.run, self.result = read_finished(directory)
        self.threshold = self.result.threshold
        self.device = select_device(device)
        self._encoder_argument = encoder
        self.job = job = self.run.job
        if not (probe or job.probe in PROBES or job.probe.partition(":")[0] in sys.modules):
            raise ProbekitError(
                f"{directory} uses the probe {job.probe}, and a run's files never import code. "
                f"If you trust that module, pass `probe={job.probe}`, or import it first."
            )
        if target is not None:
            self.job = job.replace_target(target)
            stored, named = (j.target_info.model_dump(exclude={"code"}) for j in (job, self.job))
            if differences := diff_configs(stored, named):
                raise ProbekitError(f"The run decodes another `target`: its {differences[0]}.")
        width = self.run.width or self.run.provenance.encoder.width
        probe_class = select_probe_class(probe or job.probe, job.target_info)
        with fork_rng(0):
            self.probe = probe_class(make_setup(probe_class, job, width, lambda: self.encoder))
        weights = read_weights(directory, self.result.weights_digest)
        try:
            self.probe.load_state_dict(safetensors.torch.load(weights))
        except (RuntimeError, SafetensorError) as error:
            raise ProbekitError(
                f"{directory / WEIGHTS_FILE} is damaged or from another probe. "
                "Restore it, or train the run again in a new directory."
            ) from error
        self.probe.to(self.device)

    def __repr__(self) -> str:
        metric = get_primary_metric(self.job.target_info)
        score = self.result.test.overall.get_estimates().get(metric, Estimate())
        return f"<TrainedProbe {self.result.title}: test {METRIC_TITLES[metric]} {score.text()}>"

    def plot(self) -> Figure:
        """Return a figure of the run's losses and validation metric by step."""
        from probekit.training.run_tables import plot_curve  # imports matplotlib

        return plot_curve(self.directory)

    @cached_property
    def encoder(self) -> Encoder:
        info = self.run.provenance.encoder
        if isinstance(self._encoder_argument, Encoder):
            require_weights(self._encoder_argument, info)
            return self._encoder_argument
        return reload_encoder(
            info, precision="float32", spec=self._encoder_argument, device=self.device
        )

    def predict(
        self, values: ArrayLike, intervened: ArrayLike | None = None, *, edits: Edits | None = None
    ) -> Floats:
        """Decode the target from raw tables.

        Args:
            values: Finite numbers [..., rows, variables].
            intervened: 0/1 flags of the same shape. The default is no intervention.
            edits: Changes to the encoder's pass. The default is those that the run was trained on.

        Returns:
            Values or probabilities [...] per table, [..., variables] per variable,
            [..., rows, variables] per cell, or [..., variables, variables] per pair, where [i, j]
            means i → j. Three or more classes add a last axis.

        Raises:
            ProbekitError: For invalid arrays, or more variables than the probe takes.
        """
        numbers, flags = validate_arrays(values, intervened)
        tables = [Table(numbers[index], flags[index]) for index in np.ndindex(numbers.shape[:-2])]
        predictions = [each for (each,) in _predict_tables([self], tables, edits)]
        return np.reshape(predictions, (*numbers.shape[:-2], *predictions[0].shape))

    def score(
        self, tables: Sequence[Table], reporter: Reporter = SILENT, *, edits: Edits | None = None
    ) -> list[dict[str, Any]]:
        """Return one row of scores per table, for `summarize`.

        Args:
            tables: Tables with the ground truth that the target needs.
            reporter: Receives the progress.
            edits: As in `predict`.

        Raises:
            ProbekitError: If a table lacks the ground truth, or a user's target was not named.
        """
        return score_together([self], tables, reporter, edits=edits)[0]


def score_together(
    probes: Sequence[TrainedProbe],
    tables: Sequence[Table],
    reporter: Reporter = SILENT,
    *,
    edits: Edits | None = None,
) -> list[list[dict[str, Any]]]:
    """Return each probe's rows of scores. They must have the same encoder, label and edits."""
    check_type("tables", tables, list | tuple)
    for table in tables:
        check_type("tables", table, Table, "read_tables")
    if any(trained.job.target_info.is_graph for trained in probes):
        require_graphs(tables)
    targets = [trained.job.get_target() for trained in probes]
    all_rows: list[list[dict[str, Any]]] = [[] for _ in probes]
    for table, predictions in zip(tables, _predict_tables(probes, tables, edits), strict=True):
        for rows, trained, target, each in zip(all_rows, probes, targets, predictions, strict=True):
            (scores,) = score_predictions(target, [table], [each], trained.threshold)
            rows.append({"table": table.origin} | scores)
        reporter.advance("Evaluating", len(all_rows[0]), len(tables))
    return all_rows


def _predict_tables(
    probes: Sequence[TrainedProbe], tables: Sequence[Table], edits: Edits | None
) -> Iterator[tuple[Floats, ...]]:
    for trained in probes:
        check_variables(trained.probe, max((table.shape[1] for table in tables), default=0))
    first = probes[0]
    edit_objects = parse_edits(first.run.provenance.edits if edits is None else edits)
    keys = sort_keys(each.job.get_key(layer) for each in probes for layer in each.probe.layers)
    table_bytes = max((4 * table.values.size for table in tables), default=1)
    table_bytes *= max(each.run.width or first.encoder.info.width for each in probes) * len(keys)
    chunk_size = min(_MAX_TABLES_PER_CHUNK, int(get_memory_budget(first.device) / 16 / table_bytes))
    for chunk in batched(tables, max(1, chunk_size)):
        loaded = collate_examples([Example(table) for table in chunk], first.run.provenance.label)
        batches = encode_batches(loaded, keys, first.encoder, first.device, edits=edit_objects)
        outputs = (predict(p.probe, batches, p.device, p.job, p.result.scaling) for p in probes)
        yield from zip(*outputs, strict=True)


@torch.no_grad()
def predict_long_table(trained: TrainedProbe, scores: Floats, flags: Bools) -> Floats:
    """Layer 0 embeds each column by itself, so a long table can be read a few at a time."""
    probe, column_count = trained.probe.eval(), max(1, _CELLS_PER_CHUNK // len(scores))
    assert isinstance(probe, RelationalProbe)
    cells = []
    for start in range(0, scores.shape[1], column_count):
        columns = np.s_[None, :, start : start + column_count]
        batch = move_to_device(
            TableBatch.from_arrays(scores[columns], flags[columns]), trained.device
        )
        tokens = trained.encoder.capture(batch, [0])[0]
        cells.append(probe.reader(tokens[:, :, : batch.values.shape[2]]))
    return to_probabilities(probe.compute_logits(torch.cat(cells, 1))[-1])[0].numpy()


def load_probe(
    directory: str | Path,
    *,
    encoder: str | Path | Encoder | None = None,
    probe: str | None = None,
    target: str | Target | None = None,
    device: str = "auto",
) -> TrainedProbe:
    """Open a finished run.

    Args:
        directory: The run's directory, or `small-standard` for the bundled run.
        encoder: The path of its checkpoint if that has moved, or the loaded encoder.
        probe: `module:Class`, which allows the import of a probe of your own.
        target: Your own target or its `module:attribute`, which `score` needs.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        ProbekitError: If the run is missing, unfinished or damaged, or needs code to be imported.
    """
    check_type("directory", directory, str | Path)
    return TrainedProbe(resolve_run_directory(directory), encoder, probe, device, target)
