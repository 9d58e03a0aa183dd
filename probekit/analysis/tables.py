"""Table cells that several studies share."""

import pandas as pd

from probekit.analysis.config import MIXED, OBSERVATIONAL
from probekit.analysis.results import estimate_mean


def format_mean(values: pd.Series, digits: int = 3) -> str:
    """Return the mean without an interval, or `-` if there are no values."""
    return f"{values.mean():.{digits}f}" if values.notna().any() else "-"


def format_scores(rows: pd.DataFrame) -> dict[str, str]:
    """Return the main scores of one method, from its mixed and its observational rows."""
    mixed, observational = (rows[rows["rows"] == kind] for kind in (MIXED, OBSERVATIONAL))
    return {
        "AUROC": estimate_mean(mixed, "auroc").text(),
        "AP": estimate_mean(mixed).text(),
        "skeleton AP": estimate_mean(mixed, "skeleton_ap").text(),
        "orientation": estimate_mean(mixed, "orientation").text(),
        "SID": estimate_mean(mixed, "sid").text(1),
        "observational AP": estimate_mean(observational).text(),
    }


def format_measurements(columns: dict[str, pd.DataFrame], digits: int = 3) -> dict[str, str]:
    """Return the mean `value` and its interval for each named selection of measurements."""
    return {name: estimate_mean(rows, "value").text(digits) for name, rows in columns.items()}
