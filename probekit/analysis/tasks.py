"""The prediction tasks of the layer analyses: from the prior, or from a user's labeled table."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype

from probekit.analysis.config import DataInfo
from probekit.analysis.roles import bin_target, draw_role_task
from probekit.config import compute_digest
from probekit.errors import ProbekitError, check_type
from probekit.io.cells import find_name_index, get_cell_text
from probekit.io.parsing import parse_numbers
from probekit.io.readers import read_file
from probekit.models.patching import PatchingTask

if TYPE_CHECKING:  # importing tabpfn takes seconds, and drawing a report does not need it
    from probekit.models.hooked_model import HookedModel

_PRIOR_ROWS, _MIN_ROWS, _MAX_ROWS = 288, 30, 600
_MAX_CLASSES = 10  # a numeric target with more distinct values is continuous


def _read_frame(path: Path) -> pd.DataFrame:
    """A column that has any text is categorical."""
    table = read_file(path)
    return pd.DataFrame(
        {
            name: get_cell_text(table.frame[name]).replace("", None)
            if cells.is_text.any()
            else pd.Series(cells.numbers, table.frame.index)
            for name, cells in parse_numbers(table).items()
        }
    )


@dataclass(frozen=True, eq=False)
class LabeledTable:
    """The rows of a user's table that have a target."""

    inputs: pd.DataFrame
    targets: pd.Series
    info: DataInfo

    @classmethod
    def read(cls, data: str | Path | pd.DataFrame, target_column: str | None) -> LabeledTable:
        """Raise `ProbekitError` for an unreadable file, an unknown column or too few rows."""
        check_type("data", data, str | Path | pd.DataFrame)
        if target_column is None:
            raise ProbekitError("`data` needs `target_column`: the column to predict.")
        frame = data if isinstance(data, pd.DataFrame) else _read_frame(Path(data))
        index = find_name_index(target_column, list(frame.columns), "`target_column`", "a column")
        frame = frame[frame.iloc[:, index].notna()].reset_index(drop=True)
        targets = frame.iloc[:, index]
        if len(frame) < _MIN_ROWS or targets.nunique() < 2 or frame.shape[1] < 2:
            raise ProbekitError(
                f"`data` has {len(frame)} labeled rows, {targets.nunique()} distinct targets and "
                f"{frame.shape[1]} columns; expected at least {_MIN_ROWS}, 2 and 2."
            )
        info = DataInfo(
            name="table" if isinstance(data, pd.DataFrame) else Path(data).name,
            target_column=str(targets.name),
            digest=compute_digest(frame.to_csv().encode()),
        )
        return cls(frame.drop(columns=targets.name), targets, info)


def draw_task(model: HookedModel, data: LabeledTable | None, index: int) -> PatchingTask:
    """Return test task `index`, whose rows are the same for every model. Two thirds of them train.

    Its donor has the same training rows, and another test row in place of each test row.
    """
    if data is None:
        role_task = draw_role_task(model, "test", index, rows=_PRIOR_ROWS)
        task, y_test = role_task.task, role_task.test_labels
    else:
        rows = np.random.default_rng(index).permutation(len(data.targets))[:_MAX_ROWS]
        split, targets = 2 * len(rows) // 3, data.targets.to_numpy()[rows]
        if not (is_numeric_dtype(data.targets) and data.targets.nunique() > _MAX_CLASSES):
            is_known = np.isin(targets, targets[:split])
            rows, targets = rows[is_known], targets[is_known]
        elif model.encoder.criterion is None:
            targets = bin_target(targets.astype(float), split)
        inputs, y_test = data.inputs.iloc[rows], targets[split:]
        task = model.task(inputs.iloc[:split], targets[:split], inputs.iloc[split:])
    train_rows, test_rows = task.features.tensor_split([len(task.labels)])
    donor = replace(task, features=torch.cat([train_rows, test_rows.roll(1, 0)]))
    return PatchingTask(task, y_test, donor)
