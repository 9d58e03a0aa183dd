"""`probekit train-discovery`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from probekit.cli import options
from probekit.cli.terminal import Terminal, print_result
from probekit.discovery.model import BUNDLED_MODEL, DiscoveryConfig, DiscoveryRecipe

_DEFAULTS = DiscoveryRecipe()


def train_discovery(
    out: Annotated[Path, Option(help="The model's directory.")] = Path("discovery-model"),
    initial: Annotated[
        str, Option(help="Start from bundled, random, or a model's or relational run's directory.")
    ] = "bundled",
    prior: Annotated[str, Option(help="A built-in prior, or module:attribute.")] = _DEFAULTS.prior,
    steps: Annotated[int, Option(help="The number of updates.")] = _DEFAULTS.steps,
    seconds: Annotated[
        float | None, Option(help="Fit the schedule into this time if the steps take longer.")
    ] = None,
    batch_size: Annotated[
        int, Option(help="Tables per step, counted at 400 rows and 15 variables.")
    ] = _DEFAULTS.batch_size,
    learning_rate: Annotated[float, Option(help="The peak.")] = _DEFAULTS.learning_rate,
    rounds: Annotated[int, Option(help="The network's depth.")] = DiscoveryConfig().rounds,
    max_variables: Annotated[int, Option(help="Skip wider tables.")] = _DEFAULTS.max_variables,
    validation_tables: Annotated[
        int, Option(help="Scored at the start and after each quarter.")
    ] = _DEFAULTS.validation_tables,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Train the model behind discover further, or a new one.

    Run it again to resume.

    Example: probekit train-discovery --seconds 3600 --out my-model
    """
    recipe = DiscoveryRecipe(
        prior=prior,
        steps=steps,
        seconds=seconds,
        batch_size=batch_size,
        learning_rate=learning_rate,
        max_variables=max_variables,
        validation_tables=validation_tables,
        seed=seed,
    )
    with Terminal() as terminal:
        from probekit.discovery.training import loop

        curve = loop.train_discovery(
            DiscoveryConfig(rounds=rounds, recipe=recipe),
            out,
            initial={"bundled": BUNDLED_MODEL, "random": None}.get(initial, Path(initial)),
            device=device,
            workers=workers,
            reporter=terminal,
        )
    last_row = curve.astype(object).where(curve.notna(), None).iloc[-1].to_dict()
    print_result(as_json, {"model": out} | last_row, f"Use it with probekit discover --run {out}")
