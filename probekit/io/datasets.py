"""Users' tables and their true graphs, in .npz files and in tabular files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from probekit.data.tables import (
    FAMILY_KINDS,
    MAX_ROWS,
    UNKNOWN,
    Bools,
    Table,
    check_size,
    validate_arrays,
)
from probekit.errors import ProbekitError
from probekit.io.cells import (
    DecimalMark,
    ParsedTable,
    find_name_index,
    fold_name,
    format_names,
    unescape_cell,
)
from probekit.io.interventions import (
    INTERVENTION_COLUMN,
    check_not_targets,
    find_intervention_column,
    read_targets,
)
from probekit.io.labels import is_identifier
from probekit.io.parsing import find_sentinels, parse_numbers
from probekit.io.readers import SUFFIXES, convert_parser_error, read_file
from probekit.io.summaries import remove_summary_rows
from probekit.io.writers import format_csv
from probekit.storage import write_text

_EDGE_HEADERS = (("cause", "effect"), ("source", "target"), ("from", "to"), ("parent", "child"))


def read_tables(
    path: str | Path,
    *,
    truth: str | Path | None = None,
    intervention_column: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    decimal: DecimalMark | None = None,
) -> list[Table]:
    """Read the tables in a file or in a directory's files.

    Args:
        path: An .npz, CSV, TSV, Parquet or workbook file, or a directory of them.
        truth: A CSV of the true edges. Default: `NAME.edges.csv` for `NAME.csv`, or else the
            `edges.csv` of a directory that has no other table.
        intervention_column: The column that lists each row's targets. Default: `intervention`.
        header_row: The 1-based row with the column names, or 0 for none. Default: detected.
        sheet: A workbook's sheet. Default: its only visible sheet with a table.
        decimal: "point" or "comma". Default: detected.

    Raises:
        ProbekitError: A file is unreadable or ambiguous, or a cell is not a finite number.
    """
    path = Path(path)
    if not path.exists():
        raise ProbekitError(f"There is no file or directory {path}. Check the path.")
    truth = None if truth is None else Path(truth)
    files = _list_table_files(path, truth) if path.is_dir() else [path]
    if not files:
        raise ProbekitError(f"{path} has no .npz, CSV, Parquet or xlsx table. Check the path.")
    tables = []
    for file in files:
        if file.suffix.lower() != ".npz":
            parsed = read_file(
                file, header_row=header_row, sheet=sheet, decimal=decimal, max_rows=MAX_ROWS
            )
            edges_path = truth or _find_edges(file)
            tables.append(_convert_table(parsed, file.name, edges_path, intervention_column))
        elif truth:
            raise ProbekitError(f"{file} stores its graphs as `adjacency`. Omit `truth`.")
        else:
            tables += _read_npz(file)
    return tables


def get_edges_path(table_path: Path) -> Path:
    return table_path.with_suffix(".edges.csv")


def write_table(table: Table, path: Path, edges_path: Path) -> None:
    """Write the two CSV files that `read_tables` reads back."""
    assert table.adjacency is not None
    names = np.array(table.columns)
    rows = [
        dict(zip(table.columns, values.tolist(), strict=True))
        | {INTERVENTION_COLUMN: "|".join(names[flags])}
        for values, flags in zip(table.values, table.intervened, strict=True)
    ]
    pairs = [{"cause": a, "effect": b} for a, b in names[np.argwhere(table.adjacency)].tolist()]
    write_text(path, format_csv(rows))
    write_text(edges_path, format_csv(pairs, ["cause", "effect"]))


def _list_table_files(directory: Path, truth: Path | None = None) -> list[Path]:
    return [
        file
        for file in sorted(directory.iterdir())
        if file.suffix.lower() in (".npz", *SUFFIXES)
        and not file.name.startswith((".", "~$"))  # hidden files, and Excel's lock files
        and file.stem.lower().split(".")[-1] != "edges"
        and not (truth and truth.exists() and file.samefile(truth))
    ]


def _find_edges(path: Path) -> Path | None:
    if get_edges_path(path).is_file():
        return get_edges_path(path)
    shared = path.with_name("edges.csv")
    return shared if shared.is_file() and _list_table_files(path.parent) == [path] else None


def _read_npz(path: Path) -> list[Table]:
    with (
        convert_parser_error(path, "an .npz file of plain arrays"),
        np.load(path, allow_pickle=False) as file,
    ):
        names = {"values", "intervened", "adjacency", *FAMILY_KINDS} & set(file)
        arrays = {name: file[name] for name in names}
    if "values" not in arrays:
        raise ProbekitError(f"{path} has no array `values`. Save it as [tables, rows, variables].")
    values, intervened = validate_arrays(arrays["values"], arrays.get("intervened"), str(path))
    *batch, _, variable_count = values.shape
    graphs = arrays.get("adjacency")
    if graphs is not None:
        expected = (*batch, variable_count, variable_count)
        if graphs.shape != expected or not np.isin(graphs, (0, 1)).all():
            raise ProbekitError(f"{path} needs `adjacency` as 0/1 entries of shape {expected}.")
        if np.diagonal(graphs, axis1=-2, axis2=-1).any():
            raise ProbekitError(
                f"{path} has an edge from a variable to itself. Clear the diagonal."
            )
    try:
        families = [np.broadcast_to(arrays.get(kind, UNKNOWN), batch) for kind in FAMILY_KINDS]
        graph, mechanism, noise = (family.astype(str) for family in families)
    except ValueError as error:
        raise ProbekitError(f"{path} needs one graph, mechanism and noise per table.") from error
    return [
        Table(
            values[index],
            intervened[index],
            None if graphs is None else graphs[index].astype(bool),
            str(graph[index]),
            str(mechanism[index]),
            str(noise[index]),
            origin=f"{path.name}#{number}",
        )
        for number, index in enumerate(np.ndindex(*batch))
    ]


def _convert_table(
    table: ParsedTable, origin: str, truth: Path | None, intervention_column: str | None
) -> Table:
    table, columns = remove_summary_rows(table, parse_numbers(table))
    target_column = find_intervention_column(table, intervention_column)
    names = [
        name
        for name, cells in columns.items()
        if name != target_column and not is_identifier(table, name, cells)
    ]
    check_size(len(table.frame), len(names), table.origin)
    for name in names:
        if columns[name].is_text.any():
            check_not_targets(table, name)
        for is_invalid, description in (
            (~np.isfinite(columns[name].numbers), "expected a finite number"),
            (find_sentinels(columns[name].numbers), "that is a missing-value code"),
        ):
            if is_invalid.any():
                raise ProbekitError(
                    f"{table.format_cell(name, int(is_invalid.argmax()))}; {description}. "
                    "Correct the cell, or remove its row or column."
                )
    values = np.column_stack([columns[name].numbers for name in names])
    flags = np.zeros(values.shape, dtype=bool)
    if target_column is not None:
        flags = read_targets(table, target_column, names)
    variable_names = tuple(map(str, names))
    adjacency = None if truth is None else _read_edges(truth, variable_names)
    return Table(values, flags, adjacency, names=variable_names, origin=origin)


def _read_edges(path: Path, names: Sequence[str]) -> Bools:
    table = read_file(path)
    frame = replace(table, frame=table.frame.rename(columns=fold_name)).frame  # checks the names
    if "probability" in frame:
        raise ProbekitError(
            f"{path} has a probability column, so it holds predictions, such as the output of "
            "discover. Pass a CSV that lists only the true edges as `truth`."
        )
    pair = next((list(pair) for pair in _EDGE_HEADERS if set(pair) <= set(frame)), None)
    if pair is None:
        raise ProbekitError(
            f"{path} has the columns {format_names(frame.columns)}; expected cause,effect."
        )
    adjacency = np.zeros((len(names), len(names)), dtype=bool)
    for line, *endpoints in frame[pair].itertuples():
        cause, effect = (
            find_name_index(unescape_cell(str(endpoint)), names, f"{path}, line {line},")
            for endpoint in endpoints
        )
        if cause == effect:
            raise ProbekitError(
                f"{path}, line {line}, joins {names[cause]!r} to itself. Remove it."
            )
        adjacency[cause, effect] = True
    return adjacency
