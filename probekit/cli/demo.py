"""`probekit demo`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from probekit.cli import options
from probekit.cli.terminal import Terminal, make_table, print_result
from probekit.data.tables import Bools
from probekit.training.runs import BUNDLED_RUN


def demo(
    out: Annotated[Path, Option(help="The directory for its runs and figure.")] = Path(
        "probekit-demo"
    ),
    steps: Annotated[int, Option(help="Training steps of each probe.")] = 150,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Probe every layer of the encoder small and decode a graph, in minutes and with no network.

    Example: probekit demo
    """
    with Terminal() as terminal:
        from probekit.analysis.demo import ENCODER, run_demo

        result = run_demo(out, steps=steps, device=device, reporter=terminal)
        result.plot().savefig(figure_path := out / "demo.png", dpi=130)
    best, control, names = result.best, result.control, np.array(result.table.columns)
    layer_scores = [each.test.overall.ap.mean or 0 for each in result.layers]
    control_score = control.test.overall.ap.mean or 0
    scores = [*enumerate(layer_scores), (control.encoder, control_score)]
    truth, predicted = np.asarray(result.table.adjacency), result.probabilities >= result.threshold

    def format_effects(edges: Bools) -> str:
        return " ".join(names[edges]) or "-"

    print_result(
        as_json,
        {
            "ap_by_layer": layer_scores,
            "best_layer": best.layer,
            "control": control.encoder,
            "control_ap": control_score,
            "true_graph": truth.astype(int).tolist(),
            "probabilities": result.probabilities.tolist(),
            "threshold": result.threshold,
            "figure": figure_path,
        },
        f"\nTest AP of a linear probe on each layer of {ENCODER}, and on the best of 3 controls",
        make_table(
            ["layer", "AP"],
            ([str(name), f"{ap:.3f} {'#' * round(ap * 40)}"] for name, ap in scores),
        ),
        f"\nOne test table, decoded by the bundled run {BUNDLED_RUN}",
        make_table(
            ["cause", "true effects", "predicted effects"],
            zip(names, map(format_effects, truth), map(format_effects, predicted), strict=True),
        ),
        f"\nBoth are drawn in {figure_path}. {ENCODER} is not TabPFN v2.",
    )
