"""Gather a finished study's scores, learning curves and measurements into tidy CSV files."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from probekit.analysis.config import MIXED, PRETRAINED, RunSpec
from probekit.analysis.definition import get_definition
from probekit.analysis.measurements import read_measurements
from probekit.analysis.results import (
    COLUMNS,
    CURVE_COLUMNS,
    CURVES_FILE,
    MEASUREMENT_COLUMNS,
    MEASUREMENTS_FILE,
    RESULTS_FILE,
    describe_run,
)
from probekit.analysis.study import SCORE_FILES, Study
from probekit.data.probe_target import TargetInfo
from probekit.io.writers import format_csv
from probekit.metrics.bootstrap import Estimate
from probekit.metrics.target_scores import get_primary_metric
from probekit.storage import write_text
from probekit.training.runs import CURVE_FILE, Result

_FINAL_FRACTION = 0.25  # of the steps, over which `val_gain` is measured


def _read_curve(study: Study, directory: Path) -> pd.DataFrame:
    curve, target = pd.read_csv(directory / CURVE_FILE), study.design.target
    if target is None:
        return curve
    return curve.rename(columns={f"val_{get_primary_metric(target.info)}": "val_score"})


def _compute_table_scores(losses: pd.Series, result: Result, target: TargetInfo) -> pd.Series:
    """Return 1 - loss / the loss of a constant, whose mean over tables is the run's R² or D²."""
    score = result.test.overall.get_estimates().get(get_primary_metric(target), Estimate()).mean
    return 1 - losses * (np.nan if score is None else 1 - score) / (losses.mean() or 1)


def _compute_final_gain(curve: pd.DataFrame, metric: str) -> float:
    """Return the validation rise over the last steps, or NaN without an earlier point."""
    steps, best = curve["step"].to_numpy(), curve[f"val_{metric}"].cummax().to_numpy()
    start = (1 - _FINAL_FRACTION) * steps[-1]
    return best[-1] - np.interp(start, steps, best) if steps[0] <= start else np.nan


def _read_run_scores(study: Study, spec: RunSpec, seed: int) -> pd.DataFrame:
    if not (directory := study.find_run_directory(spec, seed)):
        return study.previous.find_run(spec, seed)
    result = Result.read(directory)
    frames = [
        pd.read_csv(directory / name).assign(rows=rows, table=study.table_indices[rows])
        for rows, name in SCORE_FILES.items()
        if study.table_indices[rows]
    ]
    scores = pd.concat(frames, ignore_index=True)
    if target := study.design.target:
        scores["score"] = _compute_table_scores(scores["loss"], result, target.info)
        scores["val_score"] = result.val_score
    return scores.assign(
        **describe_run(spec, seed),
        encoder=result.encoder,
        code_length=result.code_length,
        val_ap=result.val_ap,
        val_gain=_compute_final_gain(_read_curve(study, directory), study.design.metric),
    )


def _collect_scores(study: Study) -> Iterable[pd.DataFrame]:
    design = study.design
    for name in design.studies:
        for spec in design.grid[name]:
            for seed in range(design.seeds):
                frame = _read_run_scores(study, spec, seed).assign(study=name)
                if not (get_definition(name).measures_accuracy and spec.layer):
                    frame["accuracy"] = None
                elif "accuracy" not in frame or frame["accuracy"].isna().all():
                    key = design.get_encoder_key(spec.weights, seed)
                    frame["accuracy"] = study.encoders.measure_accuracy(key)
                if (name, spec.weights, seed) != ("baselines", PRETRAINED, 0):
                    frame["seconds"] = None
                elif (path := study.get_timing_path(spec.probe)).exists():
                    seconds = frame["table"].map(pd.read_csv(path)["seconds"])
                    frame["seconds"] = seconds.where(frame["rows"] == MIXED)
                yield frame
    for name in design.available_baselines:
        scores = study.read_baseline_scores(name)
        assert scores is not None
        yield scores.assign(study="baselines", encoder="none", probe=name, target="edges", seed=0)


def _collect_curves(study: Study) -> Iterable[pd.DataFrame | None]:
    for runs in study.design.group_runs().values():
        for spec, seed in runs:
            if directory := study.find_run_directory(spec, seed):
                yield _read_curve(study, directory).assign(**describe_run(spec, seed))
            else:
                yield study.previous.find_curve(spec, seed)


def _write_frames(path: Path, frames: Iterable[pd.DataFrame | None], columns: list[str]) -> None:
    nonempty = [frame.dropna(axis=1, how="all") for frame in frames if frame is not None]
    tidy = pd.concat(nonempty or [pd.DataFrame()]).reindex(columns=columns)
    decimals = dict.fromkeys(columns, 4) | {"seconds": 6, "value": 5}
    write_text(path, format_csv(tidy.round(decimals).convert_dtypes()))


def write_results(study: Study) -> None:
    """Write measurements.csv, curves.csv and results.csv of a study that has no work left."""
    directory = study.directory
    _write_frames(directory / MEASUREMENTS_FILE, read_measurements(study), MEASUREMENT_COLUMNS)
    _write_frames(directory / CURVES_FILE, _collect_curves(study), CURVE_COLUMNS)
    _write_frames(directory / RESULTS_FILE, _collect_scores(study), COLUMNS)
