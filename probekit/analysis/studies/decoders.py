"""Does the decoder matter? The paper's Figure 6."""

from collections.abc import Iterator
from itertools import cycle

import pandas as pd
from matplotlib.figure import Figure

from probekit.analysis import paper, plots
from probekit.analysis.claims import Claim, compare_rows, estimate_gain, select_controls
from probekit.analysis.config import MAIN_PROBES, PRETRAINED, RunSpec, StudyConfig
from probekit.analysis.definition import StudyDefinition
from probekit.analysis.results import Results, estimate_mean
from probekit.analysis.tables import format_mean, format_scores


def list_decoder_runs(design: StudyConfig, probe: str) -> Iterator[RunSpec]:
    yield design.make_spec(probe)
    yield from design.make_control_specs(probe)
    if probe == "standard":  # evolving is as deep as its layer, and is compared at equal depth
        yield design.make_spec(probe, depth=design.layer)
    if probe in MAIN_PROBES:
        yield design.make_spec(probe, target="shuffled")


def select_variants(results: Results, **filters: object) -> pd.DataFrame:
    """Return rows with a column `variant`: the probe, and its depth if that is not its default."""
    rows = results.select("decoders", **filters)
    default_depths = {spec.probe: spec.depth for spec in reversed(results.design.grid["decoders"])}
    is_default = rows["depth"].isna() | (rows["depth"] == rows["probe"].map(default_depths))
    with_depth = rows["probe"] + f", depth {results.design.layer}"
    return rows.assign(variant=rows["probe"].where(is_default, with_depth))


def list_decoder_claims(results: Results) -> Iterator[Claim]:
    variants = dict(iter(select_variants(results).groupby("variant")))
    equal_depth = f"standard, depth {results.design.layer}"
    for better, worse in (
        (equal_depth if equal_depth in variants else "standard", "evolving"),
        ("standard", "no-decoder"),
        ("evolving", "no-decoder"),
        ("standard", "linear"),
    ):
        if better in variants and worse in variants:
            text, measure = f"{better} beats {worse}", "Difference in AP"
            yield compare_rows(results, text, measure, variants[better], variants[worse])


def make_decoders_table(results: Results) -> pd.DataFrame:
    records, mixed = [], select_variants(results)
    for variant, rows in select_variants(results, rows=None).groupby("variant", sort=False):
        controls = select_controls(results, "decoders", probe=variant)
        control, gain = estimate_gain(mixed[mixed["variant"] == variant], controls)
        shuffled = results.select("decoders", probe=variant, target="shuffled")
        records.append(
            {"probe": variant}
            | format_scores(rows)
            | {"bits per pair": format_mean(rows["code_length"])}
            | {"best control": control, "AP over it": gain.text()}
            | {"shuffled AUROC": estimate_mean(shuffled, "auroc").text()}
        )
    return pd.DataFrame(records)


def plot_decoders(results: Results) -> Figure:
    title = f"Probes on equal budgets at layer {results.design.layer}"
    figure, (bars, sizes) = plots.create_panels(results, title, [7, 5], sharey=True)
    rows = select_variants(results, weights=None)
    plots.draw_bars(bars, rows, "variant", "weights", plots.WEIGHT_COLORS, paper.AP_BY_PROBE)
    plots.draw_correlation(bars, results)
    groups = select_variants(results).groupby("variant", sort=False)
    for (variant, rows), color in zip(groups, cycle(plots.SERIES_COLORS)):
        plots.draw_size_curve(sizes, rows, label=variant, color=color, band=0.1)
    sizes.set(title=PRETRAINED, ylim=(0, 1))
    plots.add_legend(bars, 3)
    plots.add_legend(sizes, 3)
    plots.add_paper_note(figure)
    return figure


STUDY = StudyDefinition(
    order=30,
    caption="Scores on the same tables and steps. Shuffled graphs must give AUROC 0.5.",
    make_table=make_decoders_table,
    figures={"decoders": plot_decoders},
    probes=("standard", "evolving", "no-decoder", "linear"),
    list_runs=list_decoder_runs,
    list_claims=list_decoder_claims,
    baselines=("correlation",),
)
