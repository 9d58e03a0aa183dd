"""Write an autoencoder's figure and tables to one self-contained page."""

import base64
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from probekit.metrics.bootstrap import Estimate
from probekit.sae.records import REPORT_FILE, SAEConfig, SAEResult, read_results
from probekit.storage import write_text


def rank_quantities(result: SAEResult) -> list[str]:
    """Return the quantities by descending test correlation of their best feature."""
    return sorted(result.matches, key=lambda name: -(result.matches[name].correlation.mean or 0))


def draw_matches(figure: Figure, results: Sequence[tuple[SAEConfig, SAEResult]]) -> Figure:
    """Draw each quantity's best feature beside the best channel and the control's best feature."""
    (config, result), *controls = results
    names = rank_quantities(result)
    series = {
        "best feature": {n: match.correlation for n, match in result.matches.items()},
        "best input channel": {n: match.channel_correlation for n, match in result.matches.items()},
    }
    for control_config, control in controls:
        label = f"best feature of {control_config.provenance.encoder.name}".replace("$", r"\$")
        series[label] = {name: match.correlation for name, match in control.matches.items()}
    figure.set(size_inches=(8, 1.5 + 0.32 * len(names)), layout_engine="constrained")
    figure.suptitle(config.title, parse_math=False)
    axes = figure.subplots()
    for index, (label, estimates) in enumerate(series.items()):
        rows = [list(estimates.get(name, Estimate()).model_dump().values()) for name in names]
        mean, low, high = np.array(rows, dtype=float).reshape(-1, 3).T
        positions, color = np.arange(len(names)) + 0.22 * (index - 1), ("C0", "C7", "C1")[index]
        axes.hlines(positions, low, high, color=color, linewidth=1)
        axes.plot(mean, positions, "osD"[index], color=color, markersize=4, label=label)
    axes.axvline(0, color="black", linewidth=0.6)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="correlation on test cells, with 95% interval", ylim=(len(names) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def write_report(directory: Path) -> None:
    results, image = read_results(directory), BytesIO()
    draw_matches(Figure(), results).savefig(image, format="png", dpi=130)
    templates = Environment(loader=PackageLoader("probekit.sae", "."), autoescape=True)
    page = templates.get_template("report.html.jinja").render(
        results=results,
        quantities=rank_quantities(results[0][1]),
        image=base64.b64encode(image.getvalue()).decode(),
    )
    write_text(directory / REPORT_FILE, page)
