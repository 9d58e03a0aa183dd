"""Do the encoder's weights matter? The paper's Figure 3, right."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from probekit.analysis import paper, plots
from probekit.analysis.claims import Claim, compare_rows, list_comparison_layer_claims
from probekit.analysis.config import MIXED, PRETRAINED, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results
from probekit.analysis.tables import format_mean, format_scores

_PRE_ENCODER = "pre-encoder"


def list_encoder_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    yield (pretrained := design.make_spec(probe))
    yield from (design.make_spec(probe, weights=weights) for weights in design.degraded_weights)
    yield from design.make_control_specs(probe)
    if design.supports_layer(probe, 0):
        yield design.make_spec(probe, 0, depth=pretrained.depth)


def select_variants(results: Results, rows: str | None = MIXED) -> pd.DataFrame:
    """Return the study's rows, with a column `variant`: the weights, or pre-encoder for layer 0."""
    frame = results.select("encoders", weights=None, rows=rows)
    return frame.assign(variant=frame["weights"].where(frame["layer"] > 0, _PRE_ENCODER))


def list_encoder_claims(results: Results) -> Iterator[Claim]:
    for probe, rows in select_variants(results).groupby("probe", sort=False):
        yield from list_comparison_layer_claims(results, "encoders", probe)
        variants = dict(iter(rows.groupby("variant", sort=False)))
        pretrained = variants.pop(PRETRAINED)
        measure = f"Difference in AP of {probe} on layer {results.design.layer}"
        for name, other in variants.items():
            yield compare_rows(
                results, f"Pretrained weights beat {name}", measure, pretrained, other
            )


def make_encoders_table(results: Results) -> pd.DataFrame:
    groups = select_variants(results, rows=None).groupby(["probe", "variant"], sort=False)
    return pd.DataFrame(
        {"probe": probe, "weights": variant, "accuracy": format_mean(rows["accuracy"])}
        | format_scores(rows)
        | {"bits per pair": format_mean(rows["code_length"])}
        for (probe, variant), rows in groups
    )


def plot_encoders(results: Results) -> Figure:
    design, rows = results.design, select_variants(results)
    title = f"Encoder weights at layer {design.layer}"
    figure, (bars, scatter) = plots.create_panels(results, title, [8, 4.2], sharey=True)
    colors = dict(zip(design.get_probes("encoders"), plots.SERIES_COLORS, strict=False))
    # The paper has one set of worse weights, of unstated accuracy. It is drawn at the middle one.
    middle = design.degraded_weights[len(design.degraded_weights) // 2 :][:1]
    paper_values = paper.AP_BY_WEIGHTS | dict.fromkeys(middle, paper.AP_BY_WEIGHTS["worse"])
    is_paper_probe = next(iter(colors)) == "standard"
    plots.draw_bars(
        bars, rows, "variant", "probe", colors, paper_values if is_paper_probe else None
    )
    if is_paper_probe:
        plots.add_paper_note(figure)
    plots.draw_correlation(bars, results)
    trained = rows[rows["variant"].isin([PRETRAINED, *design.degraded_weights])]
    for probe, color in colors.items():
        plots.draw_means(scatter, trained[trained["probe"] == probe], "accuracy", color=color)
    scatter.set(xlabel="held-out classification accuracy", title="pretrained and worse weights")
    scatter.xaxis.set_major_locator(MaxNLocator(5))
    bars.set(ylim=(0, 1))
    plots.add_legend(bars, 4)
    return figure


STUDY = StudyDefinition(
    order=20,
    caption="Scores on each set of weights, beside its accuracy on held-out classification tasks.",
    make_table=make_encoders_table,
    figures={"encoders": plot_encoders},
    list_runs=list_encoder_runs,
    list_claims=list_encoder_claims,
    baselines=("correlation",),
    measures_accuracy=True,
)
