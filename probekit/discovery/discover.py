"""From a user's table to a causal graph."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from probekit.discovery.column_types import TypeDeclaration
from probekit.discovery.knowledge import Edges, Tiers, apply_knowledge, build_knowledge
from probekit.discovery.preparation import load_table, prepare_table
from probekit.discovery.result import Discovery, check_threshold
from probekit.errors import ProbekitError
from probekit.io.cells import DecimalMark, format_names
from probekit.progress import SILENT, Reporter
from probekit.workers import limit_blas_threads

MAX_RESAMPLES = 1000
_MIN_TRAINED_ROWS = 60


def discover(
    frame: Any,
    intervened: Any = None,
    *,
    intervention_column: Hashable | None = None,
    group_column: Hashable | None = None,
    time_column: Hashable | None = None,
    column_types: Mapping[Hashable, TypeDeclaration] | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    decimal: DecimalMark | None = None,
    forbidden: Edges | None = None,
    required: Edges | None = None,
    tiers: Tiers | None = None,
    run: Any = None,
    threshold: float | None = None,
    resamples: int = 0,
    device: str = "auto",
    reporter: Reporter = SILENT,
) -> Discovery:
    """Estimate the causal graph of a table. Each change to the table is issued as a warning.

    Args:
        frame: A DataFrame, an array [rows, variables], or a CSV, TSV, Parquet or workbook path.
        intervened: 0/1 flags [rows, columns] of the cells that were set by an intervention.
        intervention_column: The column that lists each row's targets. Default: `intervention`.
        group_column: The column that identifies dependent rows, such as a subject's replicates.
        time_column: The column that orders a time series.
        column_types: Overrides of the inferred types: "continuous", "count", "ordinal",
            "nominal", "identifier", "time", or a list of ordinal levels in ascending order.
        header_row: The file's 1-based row with the column names, or 0 for none.
        sheet: The workbook's sheet.
        decimal: The decimal mark of text cells, "point" or "comma".
        forbidden: The (cause, effect) pairs that are not edges.
        required: The (cause, effect) pairs that are edges.
        tiers: Lists of variables. No variable causes one in an earlier list.
        run: The directory of a discovery model or of a probe's run, or a loaded probe.
            Default: the bundled model.
        threshold: The minimum probability of a link in the graph. Default: 0.5, or that of `run`.
        resamples: The number of random halves of the rows that give each edge's stability.
        device: "auto", "cpu", "cuda" or "cuda:N".
        reporter: Receives the notes and the progress, in place of warnings.

    Raises:
        ProbekitError: The table is unreadable, ambiguous or outside the size limits, or an
            argument is invalid.
    """
    if not 0 <= resamples <= MAX_RESAMPLES:
        raise ProbekitError(f"`resamples` is {resamples}; expected 0 to {MAX_RESAMPLES}.")
    if threshold is not None:
        check_threshold(threshold)
    table = load_table(frame, header_row=header_row, sheet=sheet, decimal=decimal)
    with limit_blas_threads():
        prepared = prepare_table(
            table,
            intervened,
            intervention_column=intervention_column,
            group_column=group_column,
            time_column=time_column,
            column_types=column_types,
        )
    names, report, sample = prepared.names, prepared.report, prepared.samples[0]
    knowledge = build_knowledge(
        names, report.left_out, report.merged, forbidden=forbidden, required=required, tiers=tiers
    )

    # Imported here so that invalid input is rejected without loading torch.
    from probekit.discovery.inference import infer_probabilities, open_predictor

    predictor = open_predictor(run, device)
    threshold, row_count = threshold or predictor.threshold, len(sample.values)
    if run is None and row_count < _MIN_TRAINED_ROWS:
        report.messages.append(
            f"The model was trained on {_MIN_TRAINED_ROWS} or more rows; "
            f"this table has {row_count}."
        )
    if imputed := report.missing if predictor.is_probe else {}:
        report.messages.append("Imputed the missing cells, because a probe needs complete rows.")
    if permanent_targets := [names[i] for i in sample.variables[sample.intervened.all(0)]]:
        report.messages.append(
            f"Gave no causes to {format_names(permanent_targets)}: a target in every row."
        )
    matrices, confounding = infer_probabilities(
        predictor, prepared.samples, knowledge, resamples, reporter
    )
    matrices = np.array([apply_knowledge(matrix, knowledge, threshold) for matrix in matrices])
    for note in report.format_notes():
        if reporter is SILENT:
            warnings.warn(note, stacklevel=2)
        reporter.note(note)
    index = pd.Index(names, tupleize_cols=False)
    return Discovery(
        pd.DataFrame(matrices[0], index.rename("cause"), index.rename("effect")),
        confounding=None if predictor.is_probe else pd.DataFrame(confounding, index, index),
        threshold=threshold,
        columns=list(table.frame),
        rows=row_count,
        intervened_rows=int(sample.intervened.any(1).sum()),
        left_out=report.left_out,
        imputed=imputed,
        merged=report.merged,
        column_types=report.column_types,
        notes=report.format_notes(),
        probe=predictor.title,
        resampled=matrices[1:],
        samples=prepared.samples,
        knowledge=knowledge,
    )
