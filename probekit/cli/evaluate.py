"""`probekit evaluate`."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from probekit.baselines.registry import BASELINES
from probekit.cli import options
from probekit.cli.discover import Decimal, HeaderRow, Sheet
from probekit.cli.terminal import Terminal, make_score_table, print_result
from probekit.data.preprocessing import impute_table
from probekit.data.tables import Table
from probekit.discovery.model import BUNDLED_MODEL, DiscoveryConfig
from probekit.errors import ProbekitError
from probekit.metrics.summary import Summary, summarize
from probekit.models.metadata import get_default_spec
from probekit.plugins import is_reference, list_entry_points
from probekit.priors.paper import Prior
from probekit.priors.registry import resolve_prior
from probekit.priors.targets import GRAPH_TARGETS
from probekit.storage import check_path_absent, write_text
from probekit.training.presets import PRESETS
from probekit.training.runs import (
    BUNDLED_RUN,
    SCORES_FILE,
    RunConfig,
    read_finished,
    resolve_run_directory,
)

_DISCOVERY_TEST_TABLES = 300
_BASELINE_NAMES = (*BASELINES, "attention")
_METHODS = (*_BASELINE_NAMES, "discover", BUNDLED_RUN)


@dataclass(frozen=True)
class Evaluation:
    """A method's scores.

    Attributes:
        title: The heading of the printed scores.
        metadata: The fields that describe the method in the JSON and in each CSV row.
        details: Further fields of the JSON.
        summary: The means over tables.
        rows: Each table's scores, or the CSV file in which a run stored them.
    """

    title: str
    metadata: dict[str, Any]
    details: dict[str, Any]
    summary: Summary
    rows: list[dict[str, Any]] | Path


def evaluate(
    method: Annotated[
        str,
        Argument(
            help=f"A run's directory, a baseline's module:function, or {', '.join(_METHODS)}."
        ),
    ],
    data: Annotated[
        Path | None, Option(help="An .npz or CSV file, or a directory. Default: the test split.")
    ] = None,
    truth: options.Truth = None,
    intervention_column: options.InterventionColumn = None,
    header_row: HeaderRow = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    encoder: Annotated[
        str | None, Option(help="The encoder for attention, or a run's checkpoint if it has moved.")
    ] = None,
    probe: options.OwnProbe = None,
    target: Annotated[
        str | None, Option(help="module:attribute, to import your own target.")
    ] = None,
    prior: Annotated[
        str | None, Option(help="Score on the test tables of this prior, as in `probe`.")
    ] = None,
    layer: Annotated[int, Option(help="The layer of attention.")] = 4,
    head: Annotated[int | None, Option(min=0, help="Its head. Default: their mean.")] = None,
    attends: Annotated[
        Literal["effect", "cause"], Option(help="Which end of an edge attends to the other.")
    ] = "effect",
    resamples: Annotated[
        int | None, Option(help="A baseline's fits per table. Default: 10.")
    ] = None,
    time_limit: Annotated[
        float | None, Option(help="A baseline's seconds per table. Default: 600.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write each table's scores to this CSV file.")] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a run or a baseline against true graphs, by size and by family.

    Example: probekit evaluate probes/my-run --data table.csv --truth table.edges.csv
    """
    run_directory = _resolve_run(method)
    if out:
        check_path_absent(out)
    with Terminal() as terminal:
        reader_options = options.drop_none(header_row=header_row, sheet=sheet, decimal=decimal)
        tables = options.read_data(data, truth, intervention_column, **reader_options)
        is_discovery_model = run_directory is not None and DiscoveryConfig.exists(run_directory)
        if prior and tables is not None:
            raise ProbekitError("`prior` and `data` both give the tables. Pass only one of them.")
        if prior and not is_discovery_model:
            tables = _sample_test_tables(prior, run_directory)
        if run_directory and is_discovery_model:
            evaluation = _evaluate_discovery(run_directory, tables, prior, device, terminal)
        elif run_directory:
            load_options = {"encoder": encoder, "probe": probe, "target": target, "device": device}
            evaluation = _evaluate_run(run_directory, tables, load_options, terminal)
        else:
            limits = options.drop_none(resamples=resamples, seconds=time_limit)
            attention = {
                "encoder": encoder or get_default_spec(),
                "layer": layer,
                "head": head,
                "attends": attends,
            }
            evaluation = _evaluate_baseline(method, tables, limits, attention, terminal)
    if out:
        write_text(out, _format_scores(evaluation))
    failures = evaluation.details.get("failures", {})
    threshold = evaluation.metadata["threshold"]
    is_graph = evaluation.metadata.get("target", "edges") in GRAPH_TARGETS
    print_result(
        as_json,
        evaluation.metadata
        | evaluation.details
        | {"data": data or prior or "test split"}
        | evaluation.summary.model_dump(),
        f"{evaluation.title}: {data or prior or 'the test split'}",
        "Means with 95% intervals."
        + (f" Edges are probabilities of {threshold} or more." if is_graph else ""),
        make_score_table(evaluation.summary),
        *(f"{n} table(s) failed and score as chance: {cause}" for cause, n in failures.items()),
    )


def _resolve_run(method: str) -> Path | None:
    """Return the run directory that `method` names, or None for a baseline."""
    if RunConfig.exists(directory := resolve_run_directory(method)):
        return directory
    if method in _BASELINE_NAMES:
        return None
    if method == "discover":
        return BUNDLED_MODEL
    if directory.exists():
        return directory
    if is_reference(method) or method in list_entry_points("baseline"):
        return None
    raise ProbekitError(
        f"There is no run or baseline {method!r}; expected a run's directory, "
        f"module:function, or one of {', '.join(_METHODS)}."
    )


def _sample_test_tables(name: str, run_directory: Path | None) -> list[Table]:
    """Return test tables of the prior `name`, with the run's seed and table count."""
    run = RunConfig.read(run_directory) if run_directory else None
    prior = resolve_prior(name, seed=run.provenance.prior_seed if run else 0)
    indices = range(run.test_tables if run else PRESETS["cpu"].test)
    return [impute_table(prior.table("test", index)) for index in indices]


def _evaluate_discovery(
    directory: Path, tables: list[Table] | None, prior: str | None, device: str, terminal: Terminal
) -> Evaluation:
    """Score `discover` with a model on `tables`, or else on the test split of `prior` or `wide`."""
    from probekit.discovery.evaluation import score_discovery
    from probekit.discovery.graphs import DEFAULT_THRESHOLD

    source = resolve_prior(prior or "wide")
    tables = tables or [source.table("test", index) for index in range(_DISCOVERY_TEST_TABLES)]
    rows = score_discovery(tables, terminal, run=directory, device=device)
    metadata = {"target": "edges", "threshold": DEFAULT_THRESHOLD}
    return Evaluation("discover", metadata, {"run": directory}, summarize(rows), rows)


def _evaluate_run(
    directory: Path, tables: list[Table] | None, load_options: dict[str, Any], terminal: Terminal
) -> Evaluation:
    """Score a run on `tables`, or else on its test split."""
    _, result = read_finished(directory)
    metadata = result.model_dump(include={"encoder", "probe", "layer", "target", "threshold"})
    details = {"run": directory}
    if tables:
        from probekit.training.inference import load_probe

        rows = load_probe(directory, **load_options).score(tables, terminal)
    else:
        return Evaluation(result.title, metadata, details, result.test, directory / SCORES_FILE)
    return Evaluation(result.title, metadata, details, summarize(rows), rows)


def _evaluate_baseline(
    name: str,
    tables: list[Table] | None,
    limits: dict[str, Any],
    attention: dict[str, Any],
    terminal: Terminal,
) -> Evaluation:
    """Score a baseline on `tables`, or else on the default test split."""
    from probekit.baselines.runner import THRESHOLD, score_baseline

    title, metadata, load = name, {"baseline": name, "threshold": THRESHOLD}, None
    if name == "attention":
        from probekit.baselines.attention import attention_readout

        metadata |= attention
        title = f"attention in layer {attention['layer']} of {attention['encoder']}"
        load = partial(attention_readout, *attention.values())
    tables = tables or [Prior().table("test", index) for index in range(PRESETS["cpu"].test)]
    rows = score_baseline(name, tables, load=load, reporter=terminal, **limits)
    failures = Counter(row["failure"] for row in rows if row.get("failure"))
    return Evaluation(title, metadata, {"failures": failures}, summarize(rows), rows)


def _format_scores(evaluation: Evaluation) -> str:
    if isinstance(evaluation.rows, Path):
        return evaluation.rows.read_text(encoding="utf-8")
    from probekit.io.writers import format_csv

    return format_csv([evaluation.metadata | row for row in evaluation.rows])
