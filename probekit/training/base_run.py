"""What all probe runs share: the curve, the best weights and the files of the run directory."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from probekit.data.tables import Floats, Table
from probekit.io.writers import format_csv
from probekit.metrics.summary import summarize
from probekit.metrics.target_scores import get_primary_metric
from probekit.probes.base import Probe
from probekit.storage import write_text
from probekit.training.checkpoint import STATE_FILE, load_state, save_state, write_weights
from probekit.training.runs import CURVE_FILE, SCORES_FILE, OutputScaling, Result, RunConfig
from probekit.training.scoring import compute_validation_metrics, score_predictions


@dataclasses.dataclass
class TrainingState:
    """The field names are keys in resume.pt."""

    step: int = 0
    seconds: float = 0.0
    recent: list[list[float]] = dataclasses.field(default_factory=list)  # [loss, ρ] per step
    curve: list[dict[str, float]] = dataclasses.field(default_factory=list)
    best: dict[str, float] = dataclasses.field(default_factory=dict)
    stale_validations: int = 0
    nats: float = 0.0  # the cross-entropy of the graphs so far, each before it was trained on
    pairs: float = 0.0


class BaseRun(ABC):
    """`probe` must be on its device. `log_point` receives each new point of the curve."""

    def __init__(self, config: RunConfig, directory: Path, probe: Probe) -> None:
        self.config, self.directory, self.probe, self.job = config, directory, probe, config.job
        self.target = self.job.get_target()
        self.metric = get_primary_metric(self.job.target_info)
        self.state = TrainingState()
        self.scaling = OutputScaling()
        self.best_weights: dict[str, Tensor] = {}
        self.log_point: Callable[[Mapping[str, float]], None] | None = None

    @abstractmethod
    def _dump_training_state(self) -> dict[str, Any]:
        """Return the further keys of resume.pt."""

    @abstractmethod
    def _load_training_state(self, content: dict[str, Any]) -> None:
        """Restore what `_dump_training_state` returned."""

    def set_scaling(self, scaling: OutputScaling) -> None:
        self.scaling = scaling

    def _summarize_training(self) -> dict[str, float]:
        """Return the curve's columns that describe the steps since the last validation."""
        return {}

    def validate(self, tables: Sequence[Table], predictions: Sequence[Floats]) -> None:
        """Add a point to the curve, and keep the weights if they are the best so far."""
        state, column = self.state, f"val_{self.metric}"
        metrics, threshold = compute_validation_metrics(self.target, tables, predictions)
        point = {"step": state.step, "seconds": state.seconds} | self._summarize_training()
        point |= metrics or {"val_loss": math.nan, column: math.nan}
        # If the metric is undefined, as AP is without any edge, the latest weights are kept.
        is_best = not point[column] <= state.best.get(column, -math.inf)
        is_lowest = all(point["val_loss"] < earlier["val_loss"] for earlier in state.curve)
        if is_best:
            state.best = point | {"threshold": threshold}
            self.best_weights = {
                name: tensor.detach().cpu().contiguous().clone()
                for name, tensor in self.probe.state_dict().items()
            }
        state.stale_validations = 0 if is_best or is_lowest else state.stale_validations + 1
        state.curve.append(point)
        state.recent = []
        if self.log_point:
            self.log_point(point)

    def _write_csv(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        metadata = {"encoder": self.config.provenance.encoder.name}
        fields = {"probe", "layer", "hook_point", "target"}
        metadata |= self.job.model_dump(include=fields, exclude_none=True)
        write_text(self.directory / name, format_csv([metadata | row for row in rows]))

    def save(self) -> None:
        """Write the state from which training resumes."""
        content = {
            "weights": self.probe.state_dict(),
            "best_weights": self.best_weights,
            "history": dataclasses.asdict(self.state),
            "scaling": self.scaling.model_dump(),
        }
        save_state(self.directory, content | self._dump_training_state())
        self._write_csv(CURVE_FILE, self.state.curve)

    def resume(self) -> None:
        if content := load_state(self.directory):
            self.probe.load_state_dict(content["weights"])
            self.best_weights = content["best_weights"]
            self.state = TrainingState(**content["history"])
            self.set_scaling(OutputScaling(**content.get("scaling", {})))
            self._load_training_state(content)

    def finish(
        self, tables: Sequence[Table], predictions: Sequence[Floats], table_counts: tuple[int, int]
    ) -> None:
        """Score the test tables and write the results. `table_counts` is (cached, streamed)."""
        state, job, encoder = self.state, self.job, self.config.provenance.encoder.name
        rows = score_predictions(self.target, tables, predictions, state.best["threshold"])
        metadata = {"encoder": encoder, "run": self.config.fingerprint}
        weights_digest = write_weights(self.directory, self.best_weights, metadata)
        self._write_csv(CURVE_FILE, state.curve)
        self._write_csv(SCORES_FILE, rows)
        best_score = state.best[f"val_{self.metric}"]
        val_score = None if math.isnan(best_score) else best_score
        Result(
            encoder=encoder,
            probe=job.probe,
            layer=job.layer,
            hook_point=job.hook_point,
            parameters=sum(p.numel() for p in self.probe.parameters() if p.requires_grad),
            steps=state.step,
            best_step=int(state.best["step"]),
            seconds=round(state.seconds, 1),
            cached_tables=table_counts[0],
            live_tables=table_counts[1],
            val_ap=val_score if self.metric == "ap" else None,
            val_score=val_score,
            threshold=state.best["threshold"],
            target=job.target,
            scaling=self.scaling,
            code_length=state.nats / state.pairs / math.log(2) if state.pairs else None,
            weights_digest=weights_digest,
            test=summarize(rows),
        ).write(self.directory)
        (self.directory / STATE_FILE).unlink(missing_ok=True)
