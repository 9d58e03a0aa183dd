"""The `probekit` command. Each subcommand imports what it needs only when it runs."""

import io
import os
import re
import sys
from collections.abc import Callable
from inspect import signature
from typing import Annotated

import typer

from probekit import __version__
from probekit.cli.cache import cache
from probekit.cli.degrade import degrade
from probekit.cli.demo import demo
from probekit.cli.discover import discover
from probekit.cli.evaluate import evaluate
from probekit.cli.inspect import inspect
from probekit.cli.intervene import intervene
from probekit.cli.pretrain import pretrain
from probekit.cli.probe import probe
from probekit.cli.sae import sae
from probekit.cli.setup_avici import setup_avici
from probekit.cli.simulate import simulate
from probekit.cli.study import report, study
from probekit.cli.train_discovery import train_discovery
from probekit.errors import ProbekitError
from probekit.progress import PROGRESS_BAR

app = typer.Typer(
    help="Decode causal graphs from the layers of tabular foundation models.\n\n"
    "Example: probekit demo",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: tuple[Callable[..., None], ...] = (
    demo,
    discover,
    cache,
    probe,
    sae,
    evaluate,
    study,
    intervene,
    report,
    inspect,
    simulate,
    pretrain,
    train_discovery,
    degrade,
    setup_avici,
)
for command in COMMANDS:
    app.command()(command)


@app.callback(invoke_without_command=True)
def print_version(
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    if version:
        print(f"probekit {__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    PROGRESS_BAR.is_disabled = True  # commands draw their own
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="probekit")
    except ProbekitError as error:
        _exit_with_error(_replace_parameters(str(error), arguments[0]))
    except MemoryError:
        _exit_with_error("Out of memory. Use smaller tables or batches, or fewer layers.")
    except OSError as error:
        if error.errno:  # HDF5's own message has several lines
            error = OSError(error.errno, os.strerror(error.errno), error.filename)
        _exit_with_error(f"{error}. Check the path, its permissions and the free disk space.")


def _replace_parameters(message: str, command_name: str) -> str:
    """Rewrite `name` and `name=value` as options, where the command has such an option."""
    functions = {each.__name__.replace("_", "-"): each for each in COMMANDS}
    parameters = signature(functions[command_name]).parameters

    def format_option(match: re.Match[str]) -> str:
        if match[1] not in parameters:
            return match[0]
        option = "--" + match[1].replace("_", "-")
        return option if match[2] in (None, "True") else f"{option} {match[2]}"

    return re.sub(r"`(\w+)(?:=([^`]+))?`", format_option, message)


def _exit_with_error(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
