"""`probekit degrade`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from probekit.cli import options
from probekit.cli.terminal import Terminal, print_result
from probekit.errors import ProbekitError
from probekit.storage import check_path_absent


def degrade(
    encoder: options.EncoderSpec = None,
    accuracy: Annotated[
        float | None,
        Option(help="The target accuracy. Default: midway between initial and chance accuracy."),
    ] = None,
    out: Annotated[Path, Option(help="The output checkpoint.")] = Path("worse.ckpt"),
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Fine-tune an encoder until its held-out classification accuracy drops to a target.

    Example: probekit degrade --encoder mini --accuracy 0.55 --out worse.ckpt
    """
    check_path_absent(out)
    with Terminal() as terminal:
        from probekit.devices import select_device
        from probekit.models.registry import open_network
        from probekit.models.tabpfn.checkpoints import save_network
        from probekit.training.degrade import accuracy_range
        from probekit.training.degrade import degrade as degrade_network

        network = open_network(encoder).to(select_device(device))
        chance_accuracy, initial_accuracy = accuracy_range(network)
        target_accuracy = (chance_accuracy + initial_accuracy) / 2 if accuracy is None else accuracy
        if not chance_accuracy < target_accuracy < initial_accuracy:
            raise ProbekitError(
                f"`accuracy` is {target_accuracy:.3f}; expected a value between chance accuracy "
                f"({chance_accuracy:.3f}) and the encoder's ({initial_accuracy:.3f}). "
                "The encoder must be pretrained."
            )
        (degraded,) = degrade_network(network, [target_accuracy], seed=seed, reporter=terminal)
        save_network(degraded.network, out)
    print_result(
        as_json,
        {
            "checkpoint": out,
            "before": initial_accuracy,
            "accuracy": degraded.accuracy,
            "steps": degraded.steps,
        },
        f"Accuracy dropped from {initial_accuracy:.3f} to {degraded.accuracy:.3f} "
        f"in {degraded.steps} steps. Use it with --encoder {out}",
    )
