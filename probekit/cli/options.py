"""Options that several commands share."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from probekit.data.tables import Table
from probekit.errors import ProbekitError
from probekit.storage import validate_shard

Workers = Annotated[
    int | None, Option(min=0, help="Processes that draw and read tables. Default: 0 on a CPU.")
]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seed of the random draws.")]
EncoderSpec = Annotated[
    str | None,
    Option(
        help="tabpfn-v2, tabpfn-v2-regressor, tabpfn-v2.5, tabpfn-v2.6, tabpfn-v3, tabpfn-v3.5, "
        "tabicl, small, mini, a checkpoint's path, module:function, random:E, untrained:E or "
        "raw. Default: PROBEKIT_ENCODER, or else tabpfn-v2."
    ),
]
PrecisionChoice = Annotated[
    Literal["auto", "float32", "tf32", "float16", "bfloat16"],
    Option(help="auto takes a reduced format that the device has and the encoder is accurate in."),
]
Truth = Annotated[Path | None, Option(help="CSV of the true edges, headed cause,effect.")]
InterventionColumn = Annotated[
    str | None, Option(help="The column that names each row's targets. Default: intervention.")
]
MovedEncoder = Annotated[
    str | None, Option(help="The run's checkpoint, if it has moved, or its module:function.")
]
OwnProbe = Annotated[str | None, Option(help="module:Class, to import your own probe.")]
Shard = Annotated[str | None, Option(help="I/N: do part I of N, counted from 0.")]
PriorSpec = Annotated[
    str | None, Option(help="paper, wide, realistic, or module:attribute for your own.")
]
Edits = Annotated[
    list[str] | None,
    Option(help="Edit the encoder: zero:POINT, mean:POINT, resample:POINT or skip:LAYER."),
]
TensorBoard = Annotated[bool, Option("--tensorboard", help="Log curves to RUN/tensorboard.")]
Layers = Annotated[str | None, Option(help="Such as 6, 0-12 or 0,4-6. Default: all.")]
TaskCount = Annotated[
    int | None, Option(help="Prediction tasks to intervene on. Default: the preset's.")
]


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` one option for each field of its dataclass parameters."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name, group in groups.items():
            names = values.keys() & signature(group).parameters
            values[name] = group(**{field: values.pop(field) for field in names})
        command(**values)

    keywords = [parameter.replace(kind=Parameter.KEYWORD_ONLY) for parameter in parameters]
    run_command.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return run_command


def read_data(
    data: Path | None, truth: Path | None, intervention_column: str | None, **reader_options: Any
) -> list[Table] | None:
    """Return the tables in `data`, if any. The other arguments are those of `read_tables`."""
    given = drop_none(truth=truth, intervention_column=intervention_column, **reader_options)
    if data is None:
        if given:
            raise ProbekitError(f"`{next(iter(given))}` describes `data`, which is missing.")
        return None
    from probekit.io.datasets import read_tables

    return read_tables(data, **given)


def parse_shard(text: str | None) -> tuple[int, int]:
    """Return this process's part. The processes that torchrun started divide part I/N further."""
    match = re.fullmatch(r"(\d+)/(\d+)", text or "0/1")
    if match is None:
        raise ProbekitError(f"Cannot read --shard {text}. Write it as I/N, such as 0/4.")
    index, count = int(match[1]), int(match[2])
    validate_shard((index, count))
    if "LOCAL_RANK" not in os.environ:
        return index, count
    world_size = int(os.environ["WORLD_SIZE"])
    return index * world_size + int(os.environ["RANK"]), count * world_size


def drop_none(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def parse_assignments(assignments: list[str] | None, parameter: str) -> dict[str, Any]:
    """Parse the NAME=VALUE texts of the option `parameter`. A value is JSON, or else a string."""
    settings = {}
    for assignment in assignments or ():
        name, separator, text = assignment.partition("=")
        if not (name and separator):
            raise ProbekitError(
                f"Cannot read {assignment!r} in `{parameter}`; expected NAME=VALUE."
            )
        try:
            settings[name] = json.loads(text)
        except ValueError:
            settings[name] = text
    return settings
