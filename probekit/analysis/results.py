"""A study's tidy results, and interval estimates from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.analysis.config import MIXED, PRETRAINED, PROBES_WITHOUT_DEPTH, RunSpec, StudyConfig
from probekit.errors import ProbekitError
from probekit.metrics.bootstrap import Estimate, bootstrap_sum
from probekit.metrics.summary import METRICS

RESULTS_FILE, MEASUREMENTS_FILE, CURVES_FILE = "results.csv", "measurements.csv", "curves.csv"
RUN_COLUMNS = ["weights", "label", "layer", "probe", "depth", "target", "seed"]
COLUMNS = [
    *("study", "encoder", "weights", "accuracy", "label", "layer", "probe", "depth", "target"),
    *("seed", "rows", "table", "features", "family", "mechanism", "noise", "edges"),
    *METRICS,
    *("code_length", "seconds", "failure", "val_ap", "val_gain", "score", "val_score"),
]
MEASUREMENT_COLUMNS = [
    *("study", "encoder", "weights", "split", "table", "layer", "head", "measure", "condition"),
    *("source", "attended", "value", "seed"),
]
CURVE_COLUMNS = [*RUN_COLUMNS, "step", "train_loss", "val_loss", "val_ap", "val_score"]
_DEFAULT_FILTERS = {"weights": PRETRAINED, "label": "constant", "rows": MIXED}


def describe_run(spec: RunSpec, seed: int) -> dict[str, Any]:
    """Return a run's values of `RUN_COLUMNS`. A probe without a decoder has no depth."""
    depth = None if spec.probe in PROBES_WITHOUT_DEPTH else spec.depth
    return spec.model_dump() | {"depth": depth, "seed": seed}


def _filter_rows(frame: pd.DataFrame, filters: dict[str, Any], *, keep_empty: bool) -> pd.DataFrame:
    for column, value in filters.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            frame = frame[frame[column].isin(values) | (frame[column].isna() & keep_empty)]
    return frame


@dataclass(frozen=True)
class Results:
    """`frame` is results.csv, `measurements` is measurements.csv, and `curves` is curves.csv."""

    design: StudyConfig
    frame: pd.DataFrame
    measurements: pd.DataFrame
    curves: pd.DataFrame

    def select(self, study: str, **filters: Any) -> pd.DataFrame:
        """Return the rows of `study` whose columns have these values.

        A list allows any of its values, None allows all, and an empty cell always matches. The
        defaults are pretrained weights, the constant label, the study's target and mixed rows.
        """
        filters = {"study": study, "target": self.design.target_name} | _DEFAULT_FILTERS | filters
        return _filter_rows(self.frame, filters, keep_empty=True)

    def measured(self, study: str, **filters: Any) -> pd.DataFrame:
        """Filter measurements as `select` does. Defaults: pretrained weights and test tables."""
        defaults = {"study": study, "weights": PRETRAINED, "split": "test"}
        return _filter_rows(self.measurements, defaults | filters, keep_empty=False)


def _read_frame(directory: Path, name: str, columns: list[str]) -> pd.DataFrame | None:
    """Read the file or its gzipped form. Columns that format 1 lacks are empty, and its seed 0."""
    for path in directory / name, directory / f"{name}.gz":
        if path.exists():
            frame = pd.read_csv(path, low_memory=False).reindex(columns=columns)
            return frame.assign(seed=frame["seed"].fillna(0).astype(int))
    return None


def load_results(directory: str | Path) -> Results:
    """Open a finished study, whose CSV files may be gzipped.

    Raises:
        ProbekitError: The directory is not a study, or the study has not finished.
    """
    directory = Path(directory)
    design = StudyConfig.read(directory)
    frame = _read_frame(directory, RESULTS_FILE, COLUMNS)
    measurements = _read_frame(directory, MEASUREMENTS_FILE, MEASUREMENT_COLUMNS)
    unfinished = set(design.studies)
    if frame is not None and measurements is not None:
        unfinished -= {*frame.dropna(subset="weights")["study"], *measurements["study"]}
    if unfinished:
        raise ProbekitError(
            f"The study {directory} has not finished {', '.join(sorted(unfinished))}. "
            "Repeat its command to resume it."
        )
    curves = _read_frame(directory, CURVES_FILE, CURVE_COLUMNS)
    curves = pd.DataFrame(columns=CURVE_COLUMNS) if curves is None else curves
    return Results(design, frame, measurements, curves)


class PreviousResults:
    """The CSV files that a study wrote when it last finished, which may be all that is left of it.

    Each method returns None for work that the files do not hold.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @cached_property
    def _scores(self) -> pd.DataFrame | None:
        return _read_frame(self.directory, RESULTS_FILE, COLUMNS)

    @cached_property
    def _measurements(self) -> pd.DataFrame | None:
        return _read_frame(self.directory, MEASUREMENTS_FILE, MEASUREMENT_COLUMNS)

    @cached_property
    def _scores_by_run(self) -> dict[Any, pd.DataFrame]:
        return self._group_by_run(self._scores)

    @cached_property
    def _curves_by_run(self) -> dict[Any, pd.DataFrame]:
        return self._group_by_run(_read_frame(self.directory, CURVES_FILE, CURVE_COLUMNS))

    @staticmethod
    def _group_by_run(frame: pd.DataFrame | None) -> dict[Any, pd.DataFrame]:
        if frame is None:
            return {}
        keys = [frame[name].fillna(0) if name == "depth" else frame[name] for name in RUN_COLUMNS]
        return dict(iter(frame.groupby(keys)))

    @staticmethod
    def _make_key(spec: RunSpec, seed: int) -> tuple[Any, ...]:
        values = describe_run(spec, seed)
        return tuple(values[name] or 0 for name in RUN_COLUMNS)

    def find_run(self, spec: RunSpec, seed: int) -> pd.DataFrame | None:
        """Return one row for each table, merged over the studies that share the run."""
        rows = self._scores_by_run.get(self._make_key(spec, seed))
        return rows if rows is None else rows.groupby(["rows", "table"], as_index=False).first()

    def find_curve(self, spec: RunSpec, seed: int) -> pd.DataFrame | None:
        return self._curves_by_run.get(self._make_key(spec, seed))

    def has_timing(self, spec: RunSpec) -> bool:
        rows = self.find_run(spec, 0)
        return rows is not None and bool(rows["seconds"].notna().any())

    def find_baseline(self, name: str, rows: str, indices: Sequence[int]) -> pd.DataFrame | None:
        if self._scores is None:
            return None
        filters = {"encoder": "none", "probe": name, "rows": rows, "table": list(indices)}
        scores = _filter_rows(self._scores, filters, keep_empty=False)
        return scores if len(scores) == len(indices) else None

    def find_measurements(self, study: str) -> pd.DataFrame | None:
        frame = self._measurements
        return None if frame is None else frame[frame["study"] == study]


def _pivot_scores(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return [seeds, tables], without the tables that some seed has no score for."""
    return rows.groupby(["seed", "table"])[metric].mean().unstack().dropna(axis=1)


def estimate_mean(rows: pd.DataFrame, metric: str = "ap") -> Estimate:
    """Return the mean of the column `metric`, with an interval over seeds and tables."""
    return bootstrap_sum([_pivot_scores(rows, metric).to_numpy(float)])


def estimate_difference(
    first: pd.DataFrame, second: pd.DataFrame, metric: str = "ap", *, paired: bool = True
) -> Estimate:
    """Return the mean of `first` minus that of `second`. If `paired`, on their common tables."""
    minuend, subtrahend = (_pivot_scores(rows, metric) for rows in (first, second))
    if paired:
        minuend, subtrahend = minuend.align(subtrahend, join="inner", axis=1)
    return bootstrap_sum([minuend.to_numpy(float), -subtrahend.to_numpy(float)], paired=paired)


def estimate_group_means(
    rows: pd.DataFrame, columns: str | list[str], metric: str = "ap"
) -> pd.DataFrame:
    """Return `columns`, `mean`, `low` and `high` for each group of rows."""
    columns = [columns] if isinstance(columns, str) else columns
    records = [
        dict(zip(columns, key, strict=True)) | estimate_mean(group, metric).model_dump()
        for key, group in rows.groupby(columns, sort=False)
    ]
    frame = pd.DataFrame(records, columns=[*columns, *Estimate.model_fields])
    return frame.astype(dict.fromkeys(Estimate.model_fields, float))


def select_common_tables(rows: pd.DataFrame, column: str = "probe") -> pd.DataFrame:
    """Keep the test tables that every value of `column` has."""
    counts = rows.groupby("table")[column].transform("nunique")
    return rows[counts == rows[column].nunique()]
