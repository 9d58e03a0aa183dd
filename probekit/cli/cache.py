"""`probekit cache`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from probekit.activations.manifest import Storage
from probekit.cli import options
from probekit.cli.discover import Decimal, HeaderRow, Sheet
from probekit.cli.inspect import describe_cache
from probekit.cli.terminal import Terminal, print_result
from probekit.errors import ProbekitError
from probekit.models.metadata import Label, parse_layers
from probekit.priors.registry import resolve_prior


def cache(
    layers: options.Layers = None,
    hook_points: Annotated[
        str | None, Option(help='Names or globs, such as "3.mlp,*.output".')
    ] = None,
    prior: options.PriorSpec = None,
    edit: options.Edits = None,
    encoder: options.EncoderSpec = None,
    train: Annotated[int | None, Option(help="Training tables. Default: up to 1,024.")] = None,
    val: Annotated[int | None, Option(help="Validation tables. Default: up to 50.")] = None,
    test: Annotated[int | None, Option(help="Test tables. Default: up to 100.")] = None,
    seed: options.Seed = 0,
    out: Annotated[
        Path | None, Option(help="The cache directory. Default: in activations/.")
    ] = None,
    label: Annotated[Label, Option(help="The label that the encoder is given.")] = "constant",
    data: Annotated[Path | None, Option(help="Your own tables: a file or a directory.")] = None,
    truth: options.Truth = None,
    intervention_column: options.InterventionColumn = None,
    header_row: HeaderRow = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    storage: Annotated[Storage, Option(help="int8 takes half the disk of float16.")] = "float16",
    precision: options.PrecisionChoice = "auto",
    shard: options.Shard = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Store an encoder's activations in HDF5 shards.

    Run it again to resume, repair or extend the cache.

    Example: probekit cache --layers 0-12 --encoder mini
    """
    selected_layers = None if layers is None else parse_layers(layers)
    if prior and data:
        raise ProbekitError("`prior` and `data` both give the tables. Leave out one.")
    part = options.parse_shard(shard)
    user_tables = options.read_data(
        data, truth, intervention_column, header_row=header_row, sheet=sheet, decimal=decimal
    )

    with Terminal() as terminal:
        from probekit.activations.writer import build_cache
        from probekit.models.registry import load_encoder

        built_cache = build_cache(
            load_encoder(encoder, precision=precision, device=device),
            selected_layers,
            out=out,
            hook_points=hook_points,
            edits=edit or (),
            prior=resolve_prior(prior or "paper", seed=seed),
            data=user_tables,
            train=train,
            val=val,
            test=test,
            label=label,
            storage=storage,
            shard=part,
            reporter=terminal,
        )
    print_result(as_json, *describe_cache(built_cache.directory))
