"""`probekit discover`."""

import gc
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from probekit.cli import options
from probekit.cli.terminal import Terminal, make_table, print_result
from probekit.errors import ProbekitError

if TYPE_CHECKING:
    from probekit.discovery.result import Discovery

_MAX_PRINTED_EDGES, _PRINTED_CANDIDATES = 40, 5

HeaderRow = Annotated[
    int | None, Option(min=0, help="The row with the column names, from 1, or 0 for none.")
]
Sheet = Annotated[str | None, Option(help="The workbook's sheet.")]
Decimal = Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark.")]


@contextmanager
def _defer_garbage_collection() -> Iterator[None]:
    """Collect garbage rarely, because each collection during an import scans all modules."""
    thresholds = gc.get_threshold()
    gc.set_threshold(2_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        if "triton" not in sys.modules:  # it would report its frozen objects as leaks at exit
            gc.freeze()


def discover(
    table: Annotated[Path, Argument(help="A CSV, TSV, Parquet or xlsx file.")],
    intervention_column: options.InterventionColumn = None,
    mask: Annotated[
        Path | None, Option(help="A table of 0/1 flags that marks the intervened cells.")
    ] = None,
    group_column: Annotated[
        str | None, Option(help="The column that identifies dependent rows, such as a subject.")
    ] = None,
    time_column: Annotated[str | None, Option(help="The column that orders a time series.")] = None,
    column_types: Annotated[
        list[str] | None,
        Option(
            help="NAME=TYPE, with continuous, count, ordinal, nominal, identifier or time, or with "
            "ordered levels such as 'size=S<M<L'. May be repeated."
        ),
    ] = None,
    header_row: HeaderRow = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    knowledge: Annotated[
        Path | None, Option(help="A JSON or TOML file with the keys forbidden, required and tiers.")
    ] = None,
    out: Annotated[
        list[Path] | None,
        Option(
            help="Write every pair as .csv, or the graph as .graphml, .dot, .png, .svg or .pdf. "
            "May be repeated."
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
    threshold: Annotated[
        float | None, Option(help="A link's minimum probability. Default: 0.5, or the run's.")
    ] = None,
    resamples: Annotated[
        int, Option(help="Random halves of the rows, which give each edge's stability.")
    ] = 0,
    run: Annotated[
        Path | None, Option(help="Your own model, or a probe's run. Default: the bundled model.")
    ] = None,
    encoder: options.MovedEncoder = None,
    probe: options.OwnProbe = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Find the causal graph of your own table.

    It also reports the pairs that probably share a hidden cause.

    Example: probekit discover table.csv --out edges.csv --out graph.png
    """
    with _defer_garbage_collection(), Terminal() as terminal:
        from probekit.discovery import discover as discovery
        from probekit.discovery.knowledge import read_knowledge_file
        from probekit.discovery.result import check_format

        output_paths = out or []
        for path in output_paths:
            check_format(path)
            if path.resolve() in (table.resolve(), mask and mask.resolve()):
                raise ProbekitError(f"{path} is an input. Choose another `out`.")
            if path.exists() and not overwrite:
                raise ProbekitError(f"{path} exists. Choose another `out`, or add `overwrite`.")
        constraints = read_knowledge_file(knowledge) if knowledge else {}
        trained: Any = run
        if run and (encoder or probe):
            from probekit.training.inference import load_probe

            trained = load_probe(run, encoder=encoder, probe=probe, device=device)
        elif encoder or probe:
            raise ProbekitError("`encoder` and `probe` describe `run`, which is missing.")
        result = discovery.discover(
            table,
            mask,
            intervention_column=intervention_column,
            group_column=group_column,
            time_column=time_column,
            column_types=dict(map(_parse_column_type, column_types or [])),
            header_row=header_row,
            sheet=sheet,
            decimal=decimal,
            run=trained,
            threshold=threshold,
            resamples=resamples,
            device=device,
            reporter=terminal,
            **constraints,
        )
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            for path in output_paths:
                result.save(path)
        for message in dict.fromkeys(str(warning.message) for warning in caught):
            terminal.note(message)
    _print_discovery(result, table, output_paths, as_json)


def _parse_column_type(text: str) -> tuple[str, Any]:
    name, _, declaration = text.rpartition("=")
    if not name:
        raise ProbekitError(f"`column_types` is {text!r}; expected NAME=TYPE.")
    levels = [level.strip() for level in declaration.split("<")]
    return name, levels if len(levels) > 1 else declaration


def _describe_confounding(result: Discovery) -> list[str]:
    """Return a line that lists the pairs with a likely hidden common cause, if there are any."""
    import numpy as np

    from probekit.io.cells import format_names

    if result.confounding is None:
        return []
    names, matrix = result.confounding.index, result.confounding.to_numpy()
    pairs = sorted(np.argwhere(np.triu(matrix >= result.threshold)), key=lambda p: -matrix[*p])
    texts = [f"{names[i]} and {names[j]} ({matrix[i, j]:.2f})" for i, j in pairs]
    return [f"A hidden common cause is likely for {format_names(texts)}."] if texts else []


def _print_discovery(
    result: Discovery, table: Path, output_paths: list[Path], as_json: bool
) -> None:
    from probekit.io.cells import strip_control_characters

    graph, pairs = result.graph(), result.edges
    pairs["in_graph"] = pairs.set_index(["cause", "effect"]).index.isin(list(graph.edges))
    selected = pairs[pairs["in_graph"]] if graph.size() else pairs.head(_PRINTED_CANDIDATES)
    score_names = [name for name in ("probability", "stability") if name in pairs]
    rows = []
    for pair in selected.head(_MAX_PRINTED_EDGES).to_dict("records"):
        edge = graph.get_edge_data(pair["cause"], pair["effect"], {})
        scores = pair | edge
        if pair["status"] == "unoriented":
            scores["probability"] = edge["link_probability"]
        effect_format = "{effect_size:+.3g} [{effect_low:.3g}, {effect_high:.3g}]"
        rows.append(
            [
                *(strip_control_characters(pair[key]) for key in ("cause", "effect")),
                *(f"{scores[name]:.2f}" for name in score_names),
                pair["status"],
                effect_format.format(**edge) if "effect_size" in edge else "",
            ]
        )
    lines = []
    if len(selected) > len(rows):
        lines.append(f"… and {len(selected) - len(rows)} more. --out edges.csv has them all.")
    if (pairs["status"] == "unoriented").any():
        lines.append("An unoriented link could point either way. Its probability is that of both.")
    lines += _describe_confounding(result)
    if not result.intervened_rows:
        lines.append("The table has no interventions, so directions are less certain than links.")
    fields = ("probe", "rows", "intervened_rows", "threshold", "left_out", "imputed", "notes")
    print_result(
        as_json,
        {"table": table, "variables": list(graph), "files": output_paths}
        | {name: getattr(result, name) for name in (*fields, "merged", "column_types")}
        | {"edges": as_json and pairs.astype(object).where(pairs.notna(), None).to_dict("records")},
        f"{len(graph)} variables and {result.rows:,} rows, {result.intervened_rows:,} of them "
        f"interventional ({result.probe})",
        f"{graph.size()} links have a probability of {result.threshold:g} or more"
        + ("" if graph.size() else ". These come closest"),
        make_table(["cause", "effect", *score_names, "status", "effect size [95%]"], rows),
        *lines,
        *(f"Wrote {path}" for path in output_paths),
    )
