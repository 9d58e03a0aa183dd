"""`probekit sae`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from probekit.cli import options
from probekit.cli.inspect import describe_sae
from probekit.cli.sources import SourceOptions
from probekit.cli.terminal import Terminal, print_result
from probekit.sae.records import SAETraining
from probekit.training.presets import get_preset


@options.expand_groups
def sae(
    *,
    hook_point: Annotated[str, Option(help='Names or globs, such as 6.output or "*.mlp".')],
    dictionary_size: Annotated[
        list[int] | None, Option(help="Features. Repeat it to sweep. Default: 8 times the width.")
    ] = None,
    k: Annotated[
        list[int] | None, Option(help="Active features per cell. Repeat it to sweep. Default: 16.")
    ] = None,
    control: Annotated[
        Literal["random", "untrained", "none"], Option(help="The network to compare with.")
    ] = "random",
    source_options: SourceOptions,
    steps: Annotated[int | None, Option(help="Default: 2,000.")] = None,
    batch_size: Annotated[int | None, Option(help="Tables per step. Default: 8.")] = None,
    learning_rate: Annotated[float | None, Option(help="Default: 0.005.")] = None,
    seed: options.Seed = 0,
    out: Annotated[Path | None, Option(help="The output directory. Default: in saes/.")] = None,
    tensorboard: options.TensorBoard = False,
    as_json: options.Json = False,
) -> None:
    """Train top-k sparse autoencoders, and score their features against causal quantities.

    It starts on a cache and goes on with streamed tables. Run it again to resume.

    Example: probekit sae --hook-point 6.output --encoder mini --stream
    """
    settings = options.drop_none(
        steps=steps, batch_size=batch_size, learning_rate=learning_rate, seed=seed
    )
    training, preset = SAETraining(**settings), get_preset("cpu")
    cache = source_options.select_cache(preset)

    with Terminal() as terminal:
        from probekit.sae.training import train_saes

        directories = train_saes(
            source_options.open(cache, preset, seed, training.batch_size),
            hook_point,
            control=control,
            out=out,
            device=source_options.device,
            workers=source_options.workers,
            tensorboard=tensorboard,
            reporter=terminal,
            **settings | options.drop_none(dictionary_size=dictionary_size, k=k),
        )
    descriptions = [describe_sae(directory) for directory in directories]
    renderables: list[Any] = [part for _, *parts in descriptions for part in parts]
    print_result(as_json, {"saes": [content for content, *_ in descriptions]}, *renderables)
