"""Claims, each judged by the interval of a difference in AP or AUROC."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pandas as pd

from probekit.analysis.config import CONTROLS, StudyConfig
from probekit.analysis.definition import get_definition
from probekit.analysis.results import Results, estimate_difference
from probekit.metrics.bootstrap import Estimate

MIN_SEEDS = 3
MIN_TRAINING_TABLES = 2000  # steps × batch size
MAX_FINAL_GAIN = 0.05  # in validation AP, over the last quarter of the steps


@dataclass(frozen=True)
class Claim:
    """It holds if `difference` exceeds `threshold`. A claim with a `limitation` has no verdict."""

    text: str
    measure: str
    difference: Estimate
    threshold: float = 0.0
    limitation: str = ""

    @property
    def verdict(self) -> str:
        low, high = self.difference.low, self.difference.high
        if self.limitation:
            return f"no verdict: {self.limitation}"
        if low is None or high is None or low <= self.threshold <= high:
            return "undecided"
        return "supported" if low > self.threshold else "contradicted"


def find_limitation(design: StudyConfig, *sides: pd.DataFrame) -> str:
    """Return why these rows of results cannot decide a claim, or an empty string."""
    recipe = design.training["standard"].recipe
    if not sides or any(rows.empty for rows in sides):
        return "not run"
    if recipe.steps * recipe.batch_size < MIN_TRAINING_TABLES:
        return "runs too short"
    if design.seeds < MIN_SEEDS:
        return f"fewer than {MIN_SEEDS} seeds"
    if any(rows["val_gain"].mean() > MAX_FINAL_GAIN for rows in sides):
        return "still learning"
    return ""


def compare_rows(
    results: Results,
    text: str,
    measure: str,
    first: pd.DataFrame,
    second: pd.DataFrame,
    *,
    metric: str = "ap",
    paired: bool = True,
    threshold: float = 0.0,
) -> Claim:
    """Return the claim that `first` exceeds `second` by more than `threshold` in `metric`."""
    difference = estimate_difference(first, second, metric, paired=paired)
    limitation = find_limitation(results.design, first, second)
    return Claim(text, measure, difference, threshold, limitation)


def select_controls(results: Results, study: str, **filters: object) -> dict[str, pd.DataFrame]:
    """Return the rows of each control run, by a name that has its weights and its layer."""
    rows = results.select(study, **{"weights": list(CONTROLS)} | filters).dropna(subset="weights")
    return {
        weights if weights == "raw" else f"{weights}, layer {layer:g}": group
        for (weights, layer), group in rows.groupby(["weights", "layer"], sort=False)
    }


def estimate_gain(
    rows: pd.DataFrame, controls: Mapping[str, pd.DataFrame], metric: str = "ap"
) -> tuple[str, Estimate]:
    """Return the best control's name, and the smallest paired gain of `rows` over any control.

    Each bound is the lowest over all controls, so no control is selected by its test score: the
    interval lies above zero only if the gain over every control does.
    """
    gains = {name: estimate_difference(rows, other, metric) for name, other in controls.items()}
    means = {name: gain.mean for name, gain in gains.items() if gain.mean is not None}
    if not means:
        return "none", Estimate()
    bounds = pd.DataFrame([gains[name].model_dump() for name in means]).dropna(axis=1).min()
    return min(means, key=means.__getitem__), Estimate(**bounds)


def list_information_claims(
    results: Results, rows: pd.DataFrame, controls: Mapping[str, pd.DataFrame], subject: str
) -> Iterator[Claim]:
    """Test `rows`, which `subject` describes, against its best control and against correlation."""
    text = "The embeddings hold causal information"
    name, gain = estimate_gain(rows, controls)
    limitation = find_limitation(results.design, rows, *controls.values())
    if not limitation and (missing := set(CONTROLS) - set(results.design.controls)):
        limitation = f"no {min(missing)} control"
    if controls:
        yield Claim(text, f"AP of {subject} minus its best control ({name})", gain, 0, limitation)
    correlation = results.select("baselines", probe="correlation")
    measure = f"AP of {subject} minus absolute correlation"
    yield compare_rows(results, text, measure, rows, correlation)


def list_comparison_layer_claims(results: Results, study: str, probe: str) -> Iterator[Claim]:
    """Return `list_information_claims` for `probe` at the comparison layer."""
    layer = results.design.layer
    return list_information_claims(
        results,
        results.select(study, probe=probe, layer=layer),
        select_controls(results, study, probe=probe),
        f"{probe} on layer {layer}",
    )


def make_claims_table(results: Results) -> pd.DataFrame:
    """Return the claims of all studies. Of two with the same measure, only the first is kept."""
    records = [
        (claim.text, claim.measure, claim.difference.text(), claim.verdict)
        for definition in map(get_definition, results.design.studies)
        if definition.list_claims
        for claim in definition.list_claims(results)
    ]
    table = pd.DataFrame(records, columns=["claim", "measure", "difference", "verdict"])
    return table.drop_duplicates(["claim", "measure"], ignore_index=True)
