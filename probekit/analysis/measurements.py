"""The work of a study that trains nothing. Each part is one file, which any process may write."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from probekit.analysis.config import PRETRAINED, RANDOM
from probekit.analysis.definition import get_definition
from probekit.data.tables import Split
from probekit.io.writers import format_csv
from probekit.storage import acquire_lock, write_text

if TYPE_CHECKING:
    from probekit.analysis.study import Study
    from probekit.models.hooked_model import HookedModel
    from probekit.models.patching import PatchingTask

Row = dict[str, Any]
MeasureTable = Callable[[int], Iterable[Row]]
_TABLES_PER_FILE = 10


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A function of a table's index, evaluated on the first `table_count` tables of `split`.

    Attributes:
        prepare: Returns that function. Its rows have columns of measurements.csv.
        variant: Part of the file names. It must change whenever the function's output does.
        layers: The layers that the rows cover, if the user chooses them.
    """

    prepare: Callable[[], MeasureTable]
    table_count: int
    weights: str = PRETRAINED
    split: Split = "test"
    seed: int = 0
    variant: str = ""
    layers: Sequence[int] = ()


def list_task_measurements(
    measure_task: Callable[[HookedModel, PatchingTask], Iterable[Row]], study: Study
) -> Iterator[Measurement]:
    """Measure each of the study's tasks on pretrained weights, and on one draw of random ones."""

    def prepare(weights: str) -> MeasureTable:
        model = study.encoders.load_model(weights)
        return lambda index: measure_task(model, study.draw_task(model, index))

    for weights in PRETRAINED, RANDOM:
        yield Measurement(
            prepare=partial(prepare, weights), table_count=study.design.tasks, weights=weights
        )


@dataclass(frozen=True)
class MeasurementFile:
    study_name: str
    measurement: Measurement
    indices: range
    path: Path

    def write(self, study: Study) -> None:
        """Measure the tables `indices`, unless another process has done so."""
        from probekit.parallel import count_workers, parallel_map

        measurement = self.measurement
        with acquire_lock(study.directory, self.path.name, timeout=-1):
            if self.path.exists():
                return
            measure_table = measurement.prepare()
            key = study.design.get_encoder_key(measurement.weights, measurement.seed)
            metadata = {
                "study": self.study_name,
                "encoder": study.encoders.load_model(key).info.name,
                "weights": measurement.weights,
                "split": measurement.split,
                "seed": measurement.seed,
            }

            def make_rows(index: int) -> list[Row]:
                return [metadata | {"table": index} | row for row in measure_table(index)]

            is_thread_safe = study.encoders.load_model(key).encoder.is_thread_safe
            workers = count_workers(study.device) if is_thread_safe else 1
            tables = parallel_map(make_rows, self.indices, workers)
            write_text(self.path, format_csv([row for rows in tables for row in rows]))


def _list_files(study: Study, name: str) -> Iterator[MeasurementFile]:
    list_measurements = get_definition(name).list_measurements
    for measurement in list_measurements(study) if list_measurements else ():
        key = study.design.get_encoder_key(measurement.weights, measurement.seed)
        stem = "-".join(filter(None, [name, measurement.variant, key, measurement.split]))
        for start in range(0, measurement.table_count, _TABLES_PER_FILE):
            indices = range(start, min(measurement.table_count, start + _TABLES_PER_FILE))
            path = study.directory / "measurements" / f"{stem}-{start:05}-{indices.stop:05}.csv"
            yield MeasurementFile(name, measurement, indices, path)


def _find_previous(study: Study, files: Sequence[MeasurementFile]) -> pd.DataFrame | None:
    """Return the study's rows of measurements.csv, if they cover what `files` would."""
    rows = study.previous.find_measurements(files[0].study_name)
    if rows is None:
        return None
    for file in files:
        measurement = file.measurement
        # Format 1 measured one seed, and had no controls for interventions.
        is_optional = measurement.seed or measurement.weights != PRETRAINED
        if is_optional and not study.design.redraws_random_weights:
            continue
        is_same = (rows["weights"] == measurement.weights) & (rows["seed"] == measurement.seed)
        subset = rows[is_same & (rows["split"] == measurement.split)]
        if set(file.indices) - set(subset["table"]) or set(measurement.layers) - set(
            subset["layer"]
        ):
            return None
    return rows


def list_measurement_files(study: Study) -> list[MeasurementFile]:
    """Return the files of each study whose measurements are incomplete."""
    required = []
    for name in study.design.studies:
        files = list(_list_files(study, name))
        if not all(file.path.exists() for file in files) and _find_previous(study, files) is None:
            required += files
    return required


def read_measurements(study: Study) -> Iterator[pd.DataFrame]:
    """Yield the measurements of a finished study."""
    for name in study.design.studies:
        files = list(_list_files(study, name))
        if all(file.path.exists() for file in files):
            yield from (pd.read_csv(file.path) for file in files)
        else:
            yield _find_previous(study, files)
