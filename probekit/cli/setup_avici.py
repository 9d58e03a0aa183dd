"""`probekit setup-avici`."""

from typing import Annotated

from typer import Option

from probekit.cli import options
from probekit.cli.terminal import Terminal, print_result


def setup_avici(
    python: Annotated[str, Option(help="AVICI needs Python 3.10 or 3.11.")] = "python3.11",
    as_json: options.Json = False,
) -> None:
    """Install the AVICI baseline in an environment of its own.

    Example: probekit setup-avici --python python3.11
    """
    from probekit.baselines import avici

    directory = avici.get_environment_directory()
    with Terminal() as terminal:
        terminal.note(f"Installing AVICI in {directory}.")
        avici.create_environment(python)
    print_result(as_json, {"folder": directory}, "Use it with `probekit evaluate avici`.")
