"""`probekit probe`."""

import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from probekit.cli import options
from probekit.cli.inspect import describe_run
from probekit.cli.sources import SourceOptions
from probekit.cli.terminal import Terminal, make_table, print_result
from probekit.errors import ProbekitError
from probekit.metrics.target_scores import METRIC_TITLES
from probekit.models.metadata import parse_layers
from probekit.priors.targets import GRAPH_TARGETS, TARGETS
from probekit.probes.options import Attention
from probekit.training.presets import get_preset, make_job
from probekit.training.runs import ProbeJob, Result

_PRESET = "Default: the preset's."


@options.expand_groups
def probe(
    *,
    layer: Annotated[
        str | None, Option(help="A layer, or several, such as 0-12. Default: 4.")
    ] = None,
    hook_point: Annotated[
        str | None, Option(help='In place of a layer: 3.mlp, or "*.mlp".')
    ] = None,
    probe: Annotated[
        str | None,
        Option(
            help="standard, evolving, no-decoder, linear, relational or module:Class. "
            "Default: standard for a graph, and else linear."
        ),
    ] = None,
    option: Annotated[list[str] | None, Option(help="NAME=VALUE: any other setting.")] = None,
    target: Annotated[
        str, Option(help=f"One or more of {', '.join(TARGETS)} and module:attribute.")
    ] = "edges",
    source_options: SourceOptions,
    preset: Annotated[str, Option(help="quick, cpu, gpu, paper or discover.")] = "cpu",
    steps: Annotated[int | None, Option(help=_PRESET)] = None,
    batch_size: Annotated[int | None, Option(help=_PRESET)] = None,
    learning_rate: Annotated[float | None, Option(help=_PRESET)] = None,
    depth: Annotated[str | None, Option(help="Decoder layers: a number, or `layer`.")] = None,
    attention: Annotated[Attention | None, Option(help=_PRESET)] = None,
    tokens: Annotated[int | None, Option(help="Tokens per variable.")] = None,
    max_variables: Annotated[int | None, Option(help="Default: 20.")] = None,
    balance_edges: Annotated[bool | None, Option(help="Weight true edges by sparsity.")] = None,
    initial_run: Annotated[
        Path | None, Option(help="Start from this run's weights, such as small-standard.")
    ] = None,
    seed: options.Seed = 0,
    out: Annotated[Path | None, Option(help="The run directory. Default: in probes/.")] = None,
    tensorboard: options.TensorBoard = False,
    as_json: options.Json = False,
) -> None:
    """Train a probe to decode causal graphs or another target, and score it on the test split.

    It starts on a cache and goes on with streamed tables. Run it again to resume.

    Example: probekit probe --layer 6 --probe standard
    """
    changes = options.drop_none(
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        depth=depth,
        attention=attention,
        tokens=tokens,
        max_variables=max_variables,
        balance_edges=balance_edges,
        initial_run=initial_run,
        seed=seed,
    )
    changes |= options.parse_assignments(option, "option")
    if reserved := sorted(changes.keys() & {"probe", "layer", "preset", "target"}):
        raise ProbekitError(f"`option` cannot set {reserved[0]}. Use `{reserved[0]}`.")
    if layer and hook_point:
        raise ProbekitError("`layer` and `hook_point` both select the input. Leave out one.")
    layers = parse_layers(layer or "4")
    probes = {
        name: probe or ("standard" if name in GRAPH_TARGETS else "linear")
        for name in map(str.strip, target.split(","))
    }

    def make_jobs(inputs: Sequence[int | str]) -> list[ProbeJob]:
        return [
            make_job(probe_name, each, preset=preset, target=name, **changes)
            for name, probe_name in probes.items()
            for each in inputs
        ]

    jobs, settings = make_jobs(layers), get_preset(preset)  # invalid settings fail before loading
    cache = source_options.select_cache(settings)

    with Terminal() as terminal:
        from probekit.training.jobs import train_probes

        source = source_options.open(cache, settings, seed, jobs[0].recipe.batch_size)
        directories = train_probes(
            source,
            make_jobs(source.expand_hook_points(hook_point)) if hook_point else jobs,
            out=out,
            device=source_options.device,
            precision=source_options.precision,
            workers=source_options.workers,
            tensorboard=tensorboard,
            reporter=terminal,
        )
    if os.environ.get("RANK", "0") == "0":
        _print_runs(directories, as_json)


def _print_runs(directories: list[Path], as_json: bool) -> None:
    if len(directories) == 1:
        print_result(as_json, *describe_run(directories[0]))
        return
    results = {directory: Result.read(directory) for directory in directories}
    renderables: list[Any] = []
    for target, group in groupby(results.items(), lambda item: item[1].target):
        runs = dict(group)
        first = next(iter(runs.values()))
        metrics = [name for name in first.test.overall.get_estimates() if name in METRIC_TITLES]
        rows = (
            [result.hook_point or str(result.layer)]
            + [result.test.overall.get_estimates()[name].text() for name in metrics]
            + [str(directory)]
            for directory, result in runs.items()
        )
        renderables += [
            f"Test scores of {first.probe} on {first.encoder} for {target}, with 95% intervals",
            make_table(["layer", *(METRIC_TITLES[name] for name in metrics), "run"], rows),
        ]
    print_result(as_json, {"runs": [describe_run(each)[0] for each in directories]}, *renderables)
