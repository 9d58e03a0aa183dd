"""`probekit study` and `probekit report`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from probekit.cli import options
from probekit.cli.terminal import Terminal, make_table, print_result
from probekit.models.metadata import format_layers, parse_layers
from probekit.progress import format_seconds

if TYPE_CHECKING:
    from probekit.analysis.study import Study

PresetName = Annotated[str | None, Option(help="quick, cpu, gpu or paper. Default: cpu.")]
SeedCount = Annotated[int | None, Option(help="The number of seeds. Default: 3, or 1 for quick.")]
StudyDirectory = Annotated[Path | None, Option(help="The study directory. Default: in studies/.")]


def study(
    names: Annotated[
        list[str],
        Argument(
            help="One or more of layers, encoders, decoders, baselines, interventions, lens, "
            "attention, similarity, layer-edits, attribution, targets, emergence, tied-depth, "
            "labels and comparison, or all."
        ),
    ],
    encoder: Annotated[
        list[str] | None,
        Option(
            help="A trained encoder's name, checkpoint or module:function. Repeatable. "
            "Default: PROBEKIT_ENCODER, or else tabpfn-v2."
        ),
    ] = None,
    preset: PresetName = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set", "--settings", help="NAME=VALUE, such as steps=800 or test=200. Repeatable."
        ),
    ] = None,
    prior: options.PriorSpec = None,
    target: Annotated[
        str | None, Option(help="For layers: a target's name or module:attribute. Default: edges.")
    ] = None,
    layers: options.Layers = None,
    layer: Annotated[int | None, Option(help="The comparison layer. Default: 4.")] = None,
    seeds: SeedCount = None,
    probes: Annotated[
        str | None, Option(help="Such as standard,linear. Default: each study's own.")
    ] = None,
    baselines: Annotated[
        str | None, Option(help="Such as gies,module:function. Default: all built-in ones.")
    ] = None,
    tasks: options.TaskCount = None,
    pretraining: Annotated[
        Path | None, Option(help="For emergence: the directory of `probekit pretrain`.")
    ] = None,
    data: Annotated[
        Path | None, Option(help="For similarity, layer-edits and attribution: a labeled table.")
    ] = None,
    target_column: Annotated[str | None, Option(help="The column of --data to predict.")] = None,
    only: Annotated[
        str | None,
        Option(help="Some of the stages encoders,runs,baselines,measurements. Default: all."),
    ] = None,
    shard: options.Shard = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the grid and its cost.")] = False,
    out: StudyDirectory = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Run experiments with their controls, and write results, figures and a report.

    Run it again to resume, or to add studies, layers or seeds. Options that are omitted then keep
    their stored values.

    Example: probekit study all --encoder mini --preset quick
    """
    selected_layers = None if layers is None else parse_layers(layers)
    selected_shard, parsed_settings = (
        options.parse_shard(shard),
        options.parse_assignments(settings, "settings"),
    )
    with Terminal() as terminal:
        from probekit.analysis.planning import open_study
        from probekit.analysis.runner import run_study
        from probekit.models.registry import load_encoder

        opened = open_study(
            names,
            [load_encoder(spec, device=device) for spec in encoder or [""]],
            preset=preset,
            settings=parsed_settings,
            prior=prior,
            target=target,
            out=out,
            layers=selected_layers,
            layer=layer,
            seeds=seeds,
            probes=_parse_names(probes),
            baselines=_parse_names(baselines),
            tasks=tasks,
            pretraining=pretraining,
            data=data,
            target_column=target_column,
            reporter=terminal,
        )
        if dry_run:
            output = _describe_cost(opened)
        elif (status := run_study(opened, shard=selected_shard, only=_parse_names(only))).report:
            output = _describe_report(status.report)
        else:
            message = f"This part is done. {status.left} runs and files remain in {status.folder}."
            output = dataclasses.asdict(status), message
    print_result(as_json, *output)


def report(
    directory: Annotated[Path, Argument(help="A finished study.")], as_json: options.Json = False
) -> None:
    """Draw a study's figures and report again from its results.csv.

    Example: probekit report studies/mini-quick
    """
    from probekit.analysis.report import write_report

    print_result(as_json, *_describe_report(write_report(directory)))


def _parse_names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]


def _describe_report(path: Path) -> tuple[Any, ...]:
    from probekit.analysis.claims import make_claims_table
    from probekit.analysis.results import load_results

    results = load_results(path.parent)
    claims, name = make_claims_table(results), results.design.encoder.name
    title = f"The paper's claims on {results.design.encoder_title}, with 95% intervals"
    return (
        {"folder": path.parent, "encoder": name, "report": path, "left": 0}
        | {"claims": claims.to_dict("records"), "not_run": results.design.not_run}
        | {"skipped": results.design.skipped},
        *([title, make_table(list(claims.columns), claims.values)] if len(claims) else []),
        f"\nFigures and scores are in {path}",
    )


def _describe_cost(study: Study) -> tuple[Any, ...]:
    from probekit.analysis.cost import estimate_cost
    from probekit.analysis.measurements import list_measurement_files

    estimates, design = estimate_cost(study), study.design
    seconds = sum(estimate.seconds for estimate in estimates)
    run_count = sum(estimate.left for estimate in estimates)
    rows = (
        [
            estimate.weights,
            estimate.label,
            format_layers(estimate.layers),
            ", ".join(f"{count} {probe}" for probe, count in estimate.probes.items()),
            str(estimate.left),
            format_seconds(estimate.seconds) if estimate.left else "-",
        ]
        for estimate in estimates
    )
    table_counts = {
        name: design.budget.get_table_count(name) for name in design.available_baselines
    }
    duration = f"about {format_seconds(seconds)} on {study.device}"
    lines = [f"{run_count} runs to do in {study.directory}: {duration}."]
    if file_count := sum(not file.path.exists() for file in list_measurement_files(study)):
        lines.append(f"Then {file_count} files of measurements that train nothing.")
    if table_counts:
        lines.append(
            f"Then baselines, at up to {design.budget.seconds:g} s on one core for each table: "
            + ", ".join(f"{name} on {count}" for name, count in table_counts.items())
        )
    return (
        {"folder": study.directory, "encoder": design.encoder.name, "left": run_count}
        | {"seconds": seconds, "grid": list(map(dataclasses.asdict, estimates))}
        | {"baseline_tables": table_counts},
        f"Runs on {design.encoder.name}, with {design.seeds} seed(s)",
        make_table(["weights", "label", "layers", "runs", "to do", "time"], rows),
        *lines,
    )
