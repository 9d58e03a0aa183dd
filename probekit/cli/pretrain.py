"""`probekit pretrain`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from probekit.activations.manifest import PriorName
from probekit.cli import options
from probekit.cli.terminal import Terminal, print_result
from probekit.models.metadata import parse_layers
from probekit.training.pretraining_config import ObjectiveName, PretrainingConfig

_MINI = "Default: that of mini."


def pretrain(
    out: Annotated[Path, Option(help="The directory for model.ckpt.")] = Path("pretrained"),
    objective: Annotated[
        ObjectiveName, Option(help="Predict test rows' labels, hidden cells, or both.")
    ] = "label",
    prior: Annotated[PriorName, Option(help="wide adds tables of the wide prior.")] = "paper",
    masked_layers: Annotated[
        str | None, Option(help="The layers that predict hidden cells. Default: the last.")
    ] = None,
    steps: Annotated[int | None, Option(help=_MINI)] = None,
    width: Annotated[int | None, Option(help=_MINI)] = None,
    layers: Annotated[int | None, Option(help=_MINI)] = None,
    heads: Annotated[int | None, Option(help=_MINI)] = None,
    batch_size: Annotated[int | None, Option(help=_MINI)] = None,
    learning_rate: Annotated[float | None, Option(help=_MINI)] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    as_json: options.Json = False,
) -> None:
    """Pretrain a small TabPFN v2 network on prediction alone.

    The defaults are the recipe of mini. Run it again to resume.

    Example: probekit pretrain --objective joint --steps 500 --layers 4 --out my-encoder
    """
    config = PretrainingConfig(
        objective=objective,
        prior=prior,
        masked_layers=parse_layers(masked_layers) if masked_layers else (),
        **options.drop_none(steps=steps, width=width, layers=layers, heads=heads),
        **options.drop_none(batch_size=batch_size, learning_rate=learning_rate, seed=seed),
    )
    with Terminal() as terminal:
        from probekit.training.pretrain import pretrain

        path = pretrain(config, out, device=device, workers=workers, reporter=terminal)
    print_result(
        as_json, {"checkpoint": path} | config.model_dump(), f"Use it with --encoder {path}"
    )
