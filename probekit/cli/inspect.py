"""`probekit inspect`, which imports no torch."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from probekit.activations.manifest import Manifest
from probekit.cli import options
from probekit.cli.terminal import make_score_table, make_table, print_result
from probekit.errors import ProbekitError
from probekit.models.metadata import format_layers
from probekit.progress import format_bytes, format_seconds
from probekit.sae.records import REPORT_FILE, SAEConfig, SAEResult, read_results
from probekit.training.runs import Result, RunConfig, read_weights, resolve_run_directory


def inspect(
    directory: Annotated[Path, Argument(help="A cache, run or autoencoder, or small-standard.")],
    verify: Annotated[
        bool, Option("--verify", help="Read every shard or the weights, and fail if any is bad.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Describe a cache, a run or a sparse autoencoder.

    Example: probekit inspect activations/my-cache --verify
    """
    directory = resolve_run_directory(directory)
    if Manifest.exists(directory):
        content, *text = describe_cache(directory, verify=verify)
        print_result(as_json, content, *text)
        if verify and content["faults"]:
            raise Exit(1)
    elif RunConfig.exists(directory):
        if verify and Result.exists(directory):
            read_weights(directory, Result.read(directory).weights_digest)
        print_result(as_json, *describe_run(directory))
    elif SAEConfig.exists(directory):
        if verify and SAEResult.exists(directory):
            read_weights(directory, SAEResult.read(directory).weights_digest)
        print_result(as_json, *describe_sae(directory))
    else:
        candidates = [
            str(f) for f in sorted(directory.glob("*")) if Manifest.exists(f) or RunConfig.exists(f)
        ]
        hint = f"Choose one of {', '.join(candidates)}" if candidates else "Check the path"
        raise ProbekitError(f"{directory} is neither a cache nor a run. {hint}.")


def describe_cache(directory: Path, *, verify: bool = False) -> tuple[Any, ...]:
    """Return the content for --json, followed by the lines of text."""
    from probekit.activations.shards import verify_shards

    manifest = Manifest.read(directory)
    provenance, counts = manifest.provenance, manifest.counts
    shards = list(verify_shards(directory, manifest, manifest.keys, verify=verify))
    faults = {shard.name: fault.fault for shard, fault in shards if fault}
    size = sum(path.stat().st_size for path in directory.glob("*.h5"))
    contents = ",".join(filter(None, [format_layers(manifest.layers), *manifest.hook_points]))
    lines = [
        f"Cache    {directory}",
        f"Encoder  {provenance.describe_encoder()}, width {provenance.encoder.width}, "
        f"label {provenance.label}",
        f"Layers   {contents}, computed in {manifest.precision.compute} "
        f"and stored as {provenance.storage}",
        f"Tables   {counts.train:,} train, {counts.val:,} val and {counts.test:,} test, from "
        + provenance.describe_tables(),
        f"Shards   {len(shards) - len(faults)} of {len(shards)} "
        f"{'verified' if verify else 'complete'}, {format_bytes(size)}",
        *[f"         {name} {fault}" for name, fault in faults.items()][: None if verify else 5],
    ]
    if faults:
        lines.append("Run the same `probekit cache` command to write the rest.")
    content = {
        "kind": "cache",
        "folder": directory,
        "encoder": provenance.encoder.name,
        "bytes": size,
    }
    return content | {"faults": faults} | manifest.model_dump(), *lines


def describe_run(directory: Path) -> tuple[Any, ...]:
    run = RunConfig.read(directory)
    encoder = run.provenance.encoder.name
    content = {"kind": "run", "folder": directory, "encoder": encoder} | run.model_dump()
    location = run.job.hook_point or f"layer {run.job.layer}"
    lines = [
        f"Run      {directory}",
        f"Probe    {run.job.probe} on {location} of {run.provenance.describe_encoder()}",
        f"Target   {run.job.target}",
    ]
    if not Result.exists(directory):
        return content | {"finished": False}, *lines, "Unfinished. Repeat its command to resume it."
    result = Result.read(directory)
    return (
        content | {"finished": True} | result.model_dump(),
        *lines,
        f"Training {result.parameters:,} parameters, {result.steps:,} steps in "
        f"{format_seconds(result.seconds)}, best at step {result.best_step:,}",
        f"Tables   {result.cached_tables:,} cached and {result.live_tables:,} live",
        "\nTest scores with 95% intervals",
        make_score_table(result.test),
    )


def describe_sae(directory: Path) -> tuple[Any, ...]:
    config = SAEConfig.read(directory)
    content = {"kind": "sae", "folder": directory} | config.model_dump()
    lines = [f"SAE      {directory}", f"         {config.title}"]
    if not SAEResult.exists(directory):
        return content | {"finished": False}, *lines, "Unfinished. Repeat its command to resume it."
    results = read_results(directory)
    names = [each.provenance.encoder.name for each, _ in results]
    scores, *controls = (
        {"encoder": name} | result.model_dump()
        for name, (_, result) in zip(names, results, strict=True)
    )
    columns = [result.format_metrics() for _, result in results]
    return (
        content | scores | {"finished": True, "control": controls[0] if controls else None},
        *lines,
        f"Report   {directory / REPORT_FILE}",
        make_table(["", *names], ([title, *(c[title] for c in columns)] for title in columns[0])),
    )
