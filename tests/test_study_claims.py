"""Interval estimates and verdicts, on synthetic scores."""

import numpy as np
import pandas as pd
import pytest

from probekit import open_study
from probekit.analysis.claims import Claim, make_claims_table
from probekit.analysis.results import COLUMNS, Results, describe_run, estimate_difference
from probekit.metrics.bootstrap import Estimate


def make_rows(scores):
    seeds, tables = np.indices(scores.shape).reshape(2, -1)
    return pd.DataFrame({"seed": seeds, "table": tables, "ap": scores.ravel()})


def test_pairing_detects_a_gain_below_the_variance_between_tables():
    rng = np.random.default_rng(0)
    base = rng.random(50) + rng.normal(0, 0.005, (3, 50))
    better, worse = make_rows(base + 0.02), make_rows(base)
    paired, unpaired = (estimate_difference(better, worse, paired=p) for p in (True, False))
    assert unpaired.low < 0 < paired.low
    assert paired.mean == pytest.approx(0.02)


def test_one_outlying_seed_decides_nothing():
    base = np.tile(np.random.default_rng(0).random(50), (3, 1))
    shifted = base + np.array([[0.2], [-0.01], [-0.01]])
    assert estimate_difference(make_rows(shifted), make_rows(base)).low < 0


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.1, 0.2, "supported"),
        (-0.2, -0.1, "contradicted"),
        (-1, 1, "undecided"),
        (None, None, "undecided"),
    ],
)
def test_verdicts(low, high, verdict):
    assert Claim("", "", Estimate(low=low, high=high)).verdict == verdict


def judge_information(encoder, *, untrained=0.3, correlation=0.3, val_gain=0.0, **options):
    """Layer 1 is the best on validation and scores 0.5; layer 2 scores 0.6 on test tables."""
    design = open_study("layers", encoder, layers=[1, 2], **options).design
    noise, frames = 0.1 * np.random.default_rng(0).random((1, 30)), []
    for spec in design.grid["layers"]:
        ap = {"pretrained": 0.4 + 0.1 * spec.layer, "untrained": untrained}.get(spec.weights, 0.1)
        for seed in range(design.seeds):
            rows = make_rows(ap + noise).assign(**describe_run(spec, seed), study="layers")
            frames.append(rows.assign(val_ap=1 / spec.layer, val_gain=val_gain))
    frames.append(make_rows(correlation + noise).assign(study="baselines", probe="correlation"))
    frame = pd.concat(frames, ignore_index=True).reindex(columns=COLUMNS)
    claims = make_claims_table(Results(design, frame, pd.DataFrame(), pd.DataFrame()))
    return claims[claims["claim"] == "The embeddings hold causal information"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["supported", "supported"]),
        ({"untrained": 0.55}, ["contradicted", "supported"]),
        ({"correlation": 0.55}, ["supported", "contradicted"]),
        ({"seeds": 2}, ["no verdict: fewer than 3 seeds"] * 2),
        ({"preset": "quick"}, ["no verdict: runs too short"] * 2),
        ({"val_gain": 0.2}, ["no verdict: still learning"] * 2),
    ],
)
def test_information_claim_faces_the_best_control_and_correlation(tiny, options, expected):
    claims = judge_information(tiny, **options)
    assert claims["verdict"].tolist() == expected * 2  # for standard and linear
    assert "best control (untrained" in claims["measure"].iloc[0]
    assert claims["measure"].str.contains("on layer 1 ").all()
