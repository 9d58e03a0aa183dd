"""Draw a study's figures, and write them and its tables to one self-contained page."""

import base64
from collections.abc import Callable, Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from probekit.analysis import claims
from probekit.analysis.curves import plot_learning_curves
from probekit.analysis.definition import load_definitions
from probekit.analysis.results import Results, load_results
from probekit.storage import write_atomically, write_text

REPORT_FILE = "report.html"


def _save_figures(
    results: Results, plots: Mapping[str, Callable[[Results], Figure | None]], directory: Path
) -> dict[str, str]:
    """Save each figure as PNG and PDF, and return the PNG in base64 by the figure's title."""
    images = {}
    for name, plot in plots.items():
        if (figure := plot(results)) is None:
            continue
        stem = directory / "figures" / name
        for extension, metadata in ("png", None), ("pdf", {"CreationDate": None}):
            with write_atomically(stem.with_suffix(f".{extension}")) as temporary_path:
                figure.savefig(temporary_path, format=extension, dpi=130, metadata=metadata)
            figure.set_layout_engine("none")  # the PDF reuses the layout, which is slow to solve
        content = stem.with_suffix(".png").read_bytes()
        images[figure.get_suptitle()] = base64.b64encode(content).decode()
    return images


def write_report(directory: str | Path) -> Path:
    """Write `figures/` and the report from study.json and the CSV files, and return its path.

    Raises:
        ProbekitError: `directory` is not a finished study.
    """
    directory, results = Path(directory), load_results(directory)
    design = results.design
    sections = [
        {
            "name": name,
            "images": _save_figures(results, definition.figures, directory),
            "caption": definition.caption,
            "encoder": design.encoder_title
            if definition.compares_encoders
            else design.encoder.name,
            "table": definition.make_table(results),
        }
        for name, definition in load_definitions().items()
        if name in design.studies or (definition.is_covered and definition.is_covered(design))
    ]
    templates = Environment(loader=PackageLoader("probekit.analysis", "."), autoescape=True)
    page = templates.get_template("report.html.jinja").render(
        design=design,
        training=design.training["standard"],
        claims=claims.make_claims_table(results),
        limits=claims,
        sections=sections,
        curves=_save_figures(results, {"learning_curves": plot_learning_curves}, directory),
    )
    write_text(path := directory / REPORT_FILE, page)
    return path
